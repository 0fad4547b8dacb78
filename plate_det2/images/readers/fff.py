"""FLIR's FFF container, which is the payload of a radiometric JPEG and each frame of a SEQ file.

The layout follows https://exiftool.org/TagNames/FLIR.html. flyr computes the temperatures, but its
parser is not used: it reads only a big-endian directory at the offset that handheld cameras use.
"""

import io
import mmap
import struct
from dataclasses import replace
from datetime import datetime, timedelta, timezone

import flyr
import numpy as np
from PIL import Image

from plate_det2.errors import InputError
from plate_det2.images.camera import ABSOLUTE_ZERO, CameraSettings
from plate_det2.images.image import ThermalImage, check_plausible_temperatures
from plate_det2.images.readers.exif import apply_exif_orientation
from plate_det2.images.readers.standard import convert_to_array, open_pillow_image
from plate_det2.images.saturation import find_plateau
from plate_det2.utils.size_limits import check_pixel_count

FFF_SIGNATURE = b"FFF\0"
RAW_DATA_RECORD, VISIBLE_IMAGE_RECORD, CAMERA_INFO_RECORD = 1, 14, 32

_HEADER_BYTES = 64
_DIRECTORY_ENTRY_BYTES = 32
_IMAGE_HEADER_BYTES = 32
# The offsets of the float32 fields of the camera record, by flyr's names.
_FLOAT_OFFSETS = {
    "emissivity": 0x20,
    "object_distance": 0x24,
    "reflected_apparent_temperature": 0x28,
    "atmospheric_temperature": 0x2C,
    "ir_window_temperature": 0x30,
    "ir_window_transmission": 0x34,
    "relative_humidity": 0x3C,
    "planck_r1": 0x58,
    "planck_b": 0x5C,
    "planck_f": 0x60,
    "atmospheric_trans_alpha1": 0x70,
    "atmospheric_trans_alpha2": 0x74,
    "atmospheric_trans_beta1": 0x78,
    "atmospheric_trans_beta2": 0x7C,
    "atmospheric_trans_x": 0x80,
    "max_clip_kelvin": 0x98,
    "planck_r2": 0x30C,
}
_MODEL_OFFSET, _PLANCK_O_OFFSET, _MAX_COUNT_OFFSET, _TIME_OFFSET = 0xD4, 0x308, 0x312, 0x384

Records = dict[int, bytes]  # By record type.


def parse_directory(data: bytes | mmap.mmap, start: int = 0) -> dict[int, slice]:
    """Return the byte range in `data` of each record of the container at offset `start`."""
    header = data[start : start + _HEADER_BYTES]
    if len(header) == _HEADER_BYTES and header.startswith(FFF_SIGNATURE):
        for byte_order in "><":  # Only the version number, 1xx, reveals the byte order.
            version, offset, entry_count = struct.unpack_from(f"{byte_order}3I", header, 0x14)
            end = start + offset + entry_count * _DIRECTORY_ENTRY_BYTES
            if 100 <= version < 200 and end <= len(data):
                entries = struct.iter_unpack(f"{byte_order}H10xII12x", data[start + offset : end])
                return {
                    record_type: slice(start + record_offset, start + record_offset + length)
                    for record_type, record_offset, length in entries
                    if record_type
                }
    raise InputError("its FLIR header is damaged")


def read_records(data: bytes) -> Records:
    """Split a container into its records. A truncated record is shorter."""
    return {record_type: data[span] for record_type, span in parse_directory(data).items()}


def get_frame_size(records: Records) -> tuple[int, int]:
    """Return the stored width and height of the thermal frame."""
    record = _get_record(records, RAW_DATA_RECORD)
    width, height = struct.unpack_from(f"{_get_byte_order(record)}2xHH", record)
    check_pixel_count(width, height)
    return width, height


def decode_frame(records: Records, orientation: int = 1) -> ThermalImage:
    """Compute the temperatures of a frame from its counts and the camera's settings."""
    counts = apply_exif_orientation(_decode_counts(records), orientation)
    record = _get_record(records, CAMERA_INFO_RECORD)
    parameters = _parse_parameters(record)
    # A cold sky can be below the calibrated range, which gives NaN.
    with np.errstate(invalid="ignore", divide="ignore"):
        celsius = flyr.FlyrThermogram(counts, parameters).celsius
    check_plausible_temperatures(celsius, "the camera's calibration")
    image = ThermalImage.from_celsius(celsius)
    model = record[_MODEL_OFFSET : _MODEL_OFFSET + 32].partition(b"\0")[0]
    camera = CameraSettings(
        model=model.decode("ascii", "replace") or None,
        reflected_celsius=round(parameters["reflected_apparent_temperature"] + ABSOLUTE_ZERO, 2),
        atmospheric_celsius=round(parameters["atmospheric_temperature"] + ABSOLUTE_ZERO, 2),
        distance_meters=round(parameters["object_distance"], 2),
        relative_humidity=round(parameters["relative_humidity"], 3),
        planck_b=parameters["planck_b"],
        planck_f=parameters["planck_f"],
    )
    return replace(
        image,
        captured_at=_parse_capture_time(record),
        emissivity=round(parameters["emissivity"], 3),
        saturated=find_plateau(counts) | (counts >= _compute_max_count(parameters)),
        camera=camera,
    )


def decode_visible_image(records: Records) -> np.ndarray | None:
    """Decode the visible-light photo as (H, W, 3) BGR, or return None if there is none."""
    payload = records.get(VISIBLE_IMAGE_RECORD, b"")[_IMAGE_HEADER_BYTES:]
    if not payload.startswith((b"\xff\xd8", b"\x89PNG")):
        return None
    with open_pillow_image(io.BytesIO(payload)) as file:
        photo = file.convert("RGB")
        if file.format == "PNG":  # Its three channels are Y, Cb and Cr.
            photo = Image.frombytes("YCbCr", photo.size, photo.tobytes())
        return convert_to_array(photo)


def _get_record(records: Records, record_type: int) -> bytes:
    is_raw_data = record_type == RAW_DATA_RECORD
    record = records.get(record_type, b"")
    if len(record) < (_IMAGE_HEADER_BYTES if is_raw_data else _MAX_COUNT_OFFSET + 2):
        name = "thermal data" if is_raw_data else "calibration"
        raise InputError(f"its FLIR {name} record is missing or truncated")
    return record


def _get_byte_order(record: bytes) -> str:
    """Return the struct prefix for a record, which starts with a small 16-bit number."""
    return ">" if record[0] == 0 and record[1] != 0 else "<"


def _decode_counts(records: Records) -> np.ndarray:
    width, height = get_frame_size(records)
    record = records[RAW_DATA_RECORD]
    payload = record[_IMAGE_HEADER_BYTES:]
    if payload.startswith(b"\x89PNG"):
        with open_pillow_image(io.BytesIO(payload)) as file:
            if file.size != (width, height):
                raise InputError(f"its thermal data has size {file.size}, not {(width, height)}")
            return np.array(file, np.uint16).byteswap()  # FLIR writes little-endian PNG samples.
    if payload.startswith(b"\xff\xd8\xff"):
        raise InputError(
            "its thermal data is compressed with JPEG-LS, as in a FLIR CSQ file, which is not "
            "supported. Export it as SEQ, TIFF or CSV with FLIR's software"
        )
    if len(payload) < 2 * width * height:
        raise InputError(f"its thermal data has {len(payload)} of {2 * width * height} bytes")
    counts = np.frombuffer(payload, f"{_get_byte_order(record)}u2", width * height)
    return counts.reshape(height, width)


def _parse_parameters(record: bytes) -> dict[str, float]:
    byte_order = _get_byte_order(record)
    parameters = {
        name: struct.unpack_from(f"{byte_order}f", record, offset)[0]
        for name, offset in _FLOAT_OFFSETS.items()
    }
    for name in parameters:
        if name.endswith("_temperature"):  # Cameras set these in steps of 0.01 K.
            parameters[name] = round(parameters[name], 2)
    if parameters["relative_humidity"] > 2:  # Some cameras store a percentage.
        parameters["relative_humidity"] /= 100
    parameters["planck_o"] = struct.unpack_from(f"{byte_order}i", record, _PLANCK_O_OFFSET)[0]
    parameters["max_count"] = struct.unpack_from(f"{byte_order}H", record, _MAX_COUNT_OFFSET)[0]
    return parameters


def _compute_max_count(parameters: dict[str, float]) -> float:
    """Return the lower of the sensor's highest count and the count at the end of its range."""
    max_count = parameters["max_count"] or np.iinfo(np.uint16).max
    if (clip_kelvin := parameters["max_clip_kelvin"]) <= -ABSOLUTE_ZERO:  # Not recorded.
        return max_count
    signal = 1 / (np.exp(parameters["planck_b"] / clip_kelvin) - parameters["planck_f"])
    clip_count = signal * parameters["planck_r1"] / parameters["planck_r2"] - parameters["planck_o"]
    return min(max_count, clip_count)


def _parse_capture_time(record: bytes) -> datetime | None:
    layout = struct.Struct(f"{_get_byte_order(record)}IIh")
    if len(record) < _TIME_OFFSET + layout.size:
        return None
    utc_seconds, milliseconds, minutes_west = layout.unpack_from(record, _TIME_OFFSET)
    if not utc_seconds or abs(minutes_west) >= 24 * 60:
        return None
    captured_at = datetime.fromtimestamp(utc_seconds, timezone(timedelta(minutes=-minutes_west)))
    return captured_at + timedelta(milliseconds=milliseconds & 0xFFFF)
