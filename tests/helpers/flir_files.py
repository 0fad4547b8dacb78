"""Small simulated camera files, with the byte layouts of real ones."""

import struct
from datetime import timedelta

import cv2
import numpy as np
from PIL import Image

PLANCK_R1, PLANCK_R2, PLANCK_B, PLANCK_O = 15000.0, 0.03, 1400.0, -1000
MAX_COUNT = 60000
SEGMENT_BYTES = 6000  # Smaller than a camera's, so that each file has several segments.


def make_scene(seed=0):
    """Return 80x60 textured temperatures, with a block of 70 C at x 30-40, y 20-26."""
    random = np.random.default_rng(seed)
    celsius = cv2.resize(random.uniform(15, 45, (15, 20)), (80, 60), interpolation=cv2.INTER_CUBIC)
    celsius[20:26, 30:40] = random.normal(70, 0.1, (6, 10))  # A constant block would be clipping.
    return celsius


def render_false_color(celsius, size=(400, 300)):
    levels = np.clip((cv2.resize(celsius, size) - 15) * 255 / 45, 0, 255).astype(np.uint8)
    image = cv2.applyColorMap(levels, cv2.COLORMAP_JET)
    return cv2.putText(image, "70.0 C", (5, 25), cv2.FONT_HERSHEY_SIMPLEX, 0.8, (255,) * 3, 2)


def compute_counts(celsius):
    return PLANCK_R1 / (PLANCK_R2 * (np.exp(PLANCK_B / (celsius + 273.15)) - 1)) - PLANCK_O


def encode_fff(
    celsius,
    *,
    emissivity=1.0,
    reflected_celsius=20.0,
    clip_celsius=-273.15,
    captured_at=None,
    visible=None,
    directory_order=">",
    record_order="<",
    use_png=False,
):
    """Encode a frame that reads as `celsius` with these settings, at a distance of zero."""
    counts = emissivity * compute_counts(celsius)
    counts += (1 - emissivity) * compute_counts(reflected_celsius)
    counts = counts.round().clip(0, MAX_COUNT).astype(np.uint16)
    frame = struct.pack(f"{record_order}3H26x", 2, *celsius.shape[::-1])
    if use_png:
        frame += cv2.imencode(".png", counts.byteswap())[1].tobytes()
    else:
        frame += counts.astype(f"{record_order}u2").tobytes()

    camera = bytearray(920)
    fields = [
        (0, "H", 2),
        (32, "6f", emissivity, 0, reflected_celsius + 273.15, 293.15, 293.15, 1),
        (88, "3f", PLANCK_R1, PLANCK_B, 1),
        (152, "f", clip_celsius + 273.15),
        (212, "9s", b"Simulated"),
        (776, "ifHH", PLANCK_O, PLANCK_R2, 0, MAX_COUNT),
    ]
    if captured_at:
        minutes_west = -captured_at.utcoffset() // timedelta(minutes=1)
        milliseconds = captured_at.microsecond // 1000
        fields.append((900, "IIh", int(captured_at.timestamp()), milliseconds, minutes_west))
    for offset, layout, *values in fields:
        struct.pack_into(record_order + layout, camera, offset, *values)

    records = {32: bytes(camera), 1: frame}
    if visible is not None:
        records[14] = bytes(32) + cv2.imencode(".jpg", visible)[1].tobytes()
    data = b"FFF\0" + bytes(16) + struct.pack(f"{directory_order}3I32x", 100, 64, len(records))
    offset = len(data) + 32 * len(records)
    for record_type, record in records.items():
        data += struct.pack(f"{directory_order}H10xII12x", record_type, offset, len(record))
        offset += len(record)
    return data + b"".join(records.values())


def write_jpeg(path, image, segments=(), trailer=b""):
    """Write a JPEG with (application number, payload) segments, and bytes after its end."""
    jpeg = cv2.imencode(".jpg", image)[1].tobytes()
    encoded_segments = b"".join(
        struct.pack(">HH", 0xFFE0 + number, len(payload) + 2) + payload
        for number, payload in segments
    )
    path.write_bytes(jpeg[:2] + encoded_segments + jpeg[2:] + trailer)
    return path


def encode_exif(tags):
    exif = Image.Exif()
    exif.update(tags)
    return exif.tobytes()


def write_flir(path, celsius, preview=None, exif_tags=None, **settings):
    """Write a FLIR radiometric JPEG. `settings` are passed to `encode_fff`."""
    data = encode_fff(celsius, **settings)
    chunks = [data[start : start + SEGMENT_BYTES] for start in range(0, len(data), SEGMENT_BYTES)]
    segments = [(1, encode_exif(exif_tags))] if exif_tags else []
    for index, chunk in enumerate(chunks):
        segments.append((1, b"FLIR\0\1" + bytes([index, len(chunks) - 1]) + chunk))
    return write_jpeg(path, render_false_color(celsius) if preview is None else preview, segments)


def write_seq(path, frames, capture_times=None):
    """Write a FLIR SEQ recording of Celsius `frames`."""
    path.write_bytes(
        b"".join(
            encode_fff(celsius, captured_at=captured_at, directory_order="<")
            for celsius, captured_at in zip(
                frames, capture_times or [None] * len(frames), strict=True
            )
        )
    )
    return path


def write_dji_rjpeg(path, image):
    """Write a JPEG of `image` with the segments of a DJI R-JPEG."""
    return write_jpeg(path, image, [(3, bytes(2 * 160 * 120)), (4, bytes(256))])


def write_irg(path, celsius, visible):
    """Write an InfiRay IRG file with an emissivity of 0.95."""
    photo = cv2.imencode(".jpg", visible)[1].tobytes()
    header = struct.pack(
        "<2sHIHH10xI4xI", b"\xca\xac", 128, celsius.size, *celsius.shape, len(photo), 9500
    )
    sixteenths = np.rint((celsius + 273.15) * 16).astype("<u2")
    path.write_bytes(
        header.ljust(126, b"\0") + b"\xac\xca" + bytes(celsius.size) + sixteenths.tobytes() + photo
    )
    return path
