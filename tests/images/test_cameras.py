import struct
from datetime import datetime, timedelta, timezone

import flyr
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from plate_det2.errors import InputError
from plate_det2.images import (
    ImageKind,
    IntensityNormalizer,
    ThermalImage,
    UnreadableImage,
    find_images,
    iter_images,
    read_image,
    read_image_size,
    read_visible_image,
    write_image,
)
from tests.helpers.flir_files import (
    compute_counts,
    encode_exif,
    encode_fff,
    make_scene,
    render_false_color,
    write_dji_rjpeg,
    write_flir,
    write_irg,
    write_jpeg,
    write_seq,
)

CAPTURED_AT = datetime(2024, 5, 6, 7, 8, 9, 250_000, timezone(timedelta(hours=-5)))
PHOTO = np.full((48, 64, 3), (200, 100, 20), np.uint8)
EXIF_MAKE, EXIF_ORIENTATION, EXIF_DATE_TIME = 271, 274, 306


@pytest.fixture
def camera_directory(external_data_directory):
    return external_data_directory / "data/cameras"


@pytest.mark.parametrize(
    "layout",
    [{}, {"use_png": True}, {"directory_order": "<"}, {"record_order": ">"}],
    ids=["handheld", "png", "dji-xt2", "big-endian"],
)
def test_flir_jpeg_gives_temperatures_and_settings(tmp_path, layout):
    path = write_flir(
        tmp_path / "a.RJPG", make_scene(), emissivity=0.9, reflected_celsius=5, **layout
    )
    image = read_image(path)
    assert read_image_size(path) == image.size == (80, 60)
    np.testing.assert_allclose(image.celsius, make_scene(), atol=0.02)
    assert not image.saturated.any()
    assert image.emissivity == 0.9
    assert (image.camera.reflected_celsius, image.camera.model) == (5, "Simulated")


@pytest.mark.parametrize(("peak_celsius", "settings"), [(900, {}), (165, {"clip_celsius": 160})])
def test_flir_jpeg_marks_pixels_beyond_camera_range(tmp_path, peak_celsius, settings):
    celsius = make_scene()
    celsius[5, 5], celsius[9, 9] = peak_celsius, 155
    image = read_image(write_flir(tmp_path / "a.jpg", celsius, **settings))
    assert np.argwhere(image.saturated).tolist() == [[5, 5]]


@pytest.mark.parametrize(
    ("exif_time", "expected"),
    [
        (None, CAPTURED_AT),
        ("2024:05:06 07:08:09", CAPTURED_AT),
        ("2024:05:06 08:08:09", datetime(2024, 5, 6, 8, 8, 9)),
    ],
)
def test_flir_capture_time_has_offset_unless_exif_contradicts_it(tmp_path, exif_time, expected):
    exif_tags = exif_time and {EXIF_DATE_TIME: exif_time}
    path = write_flir(
        tmp_path / "a.jpg", make_scene(), exif_tags=exif_tags, captured_at=CAPTURED_AT
    )
    assert read_image(path).captured_at.isoformat() == expected.isoformat()


def test_flir_orientation_applies_to_frame_and_photo(tmp_path):
    path = write_flir(
        tmp_path / "a.jpg", make_scene(), exif_tags={EXIF_ORIENTATION: 6}, visible=PHOTO
    )
    np.testing.assert_allclose(read_image(path).celsius, np.rot90(make_scene(), -1), atol=0.02)
    photo = read_visible_image(path)
    assert photo.shape == (64, 48, 3)
    np.testing.assert_allclose(photo[0, 0], PHOTO[0, 0], atol=3)


def test_read_visible_image_returns_none_without_photo(tmp_path):
    assert read_visible_image(write_flir(tmp_path / "a.jpg", make_scene())) is None
    assert read_visible_image(write_jpeg(tmp_path / "b.jpg", PHOTO)) is None


def test_flir_jpeg_with_missing_segment_is_rejected(tmp_path):
    path = write_flir(tmp_path / "a.jpg", make_scene())
    path.write_bytes(path.read_bytes().replace(b"FLIR\0\1\1", b"XXXX\0\1\1"))
    with pytest.raises(InputError, match=r"a\.jpg.*segments \[0\], expected 0 to 1"):
        read_image(path)


def test_recompute_temperatures_recovers_true_temperature(tmp_path):
    # A surface with an emissivity of 0.6 under a cold sky, measured as a black body.
    counts = 0.6 * compute_counts(make_scene()) + 0.4 * compute_counts(-10)
    grid = np.linspace(-50, 150, 20_001)
    image = read_image(
        write_flir(tmp_path / "a.jpg", np.interp(counts, compute_counts(grid), grid))
    )
    assert image.celsius.max() < 50
    write_image(tmp_path / "a.tiff", image)
    for source in (image, read_image(tmp_path / "a.tiff")):
        corrected = source.recompute_temperatures(emissivity=0.6, reflected_celsius=-10)
        np.testing.assert_allclose(corrected.celsius, make_scene(), atol=0.03)
        assert (corrected.emissivity, corrected.camera.reflected_celsius) == (0.6, -10)
        restored = corrected.recompute_temperatures(emissivity=1)
        np.testing.assert_allclose(restored.celsius, image.celsius, atol=1e-3)


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"emissivity": 0}, "emissivity <= 1, got 0"),
        ({"emissivity": 95}, "emissivity <= 1, got 95"),
        ({"emissivity": np.nan}, "emissivity <= 1, got nan"),
        ({"reflected_celsius": -300}, "reflected_celsius <= 2000, got -300"),
        ({"emissivity": 0.1, "reflected_celsius": 900}, "no valid temperature"),
    ],
)
def test_recompute_temperatures_rejects_invalid_parameters(tmp_path, parameters, message):
    with pytest.raises(InputError, match=message):
        read_image(write_flir(tmp_path / "a.jpg", make_scene())).recompute_temperatures(
            **parameters
        )


def test_recompute_temperatures_requires_calibration():
    image = ThermalImage.from_celsius(make_scene())
    assert image.recompute_temperatures() is image
    with pytest.raises(InputError, match="no camera calibration"):
        image.recompute_temperatures(emissivity=0.8)


def test_seq_gives_each_frame_with_its_time(tmp_path):
    frames = [make_scene(seed) for seed in range(3)]
    times = [CAPTURED_AT + timedelta(seconds=index / 2) for index in range(3)]
    recording = write_seq(tmp_path / "run.SEQ", frames, times)
    paths = find_images([tmp_path, recording])
    assert [path.stem for path in paths] == ["run_000001", "run_000002", "run_000003"]
    assert find_images(paths[1]) == [paths[1]]
    images = list(iter_images(paths))
    np.testing.assert_allclose([image.celsius for image in images], frames, atol=0.02)
    assert [image.captured_at for image in images] == times
    with pytest.raises(InputError, match="recording of 3 frames"):
        read_image(recording)
    with pytest.raises(InputError, match="from 1 to 3, got 4"):
        read_image(recording / "run_000004.fff")


FRAME_BYTES = len(encode_fff(make_scene()))


@pytest.mark.parametrize(
    ("start", "stop", "replacement", "expected_readable"),
    [
        (3 * FRAME_BYTES - 500, None, b"", [True, True, False]),
        (2 * FRAME_BYTES + 10, None, b"", [True, True, False]),
        (FRAME_BYTES, FRAME_BYTES + 64, bytes(64), [True, False, True]),
        (2 * FRAME_BYTES - 500, 2 * FRAME_BYTES, b"", [True, False, True]),
        (FRAME_BYTES, FRAME_BYTES, bytes(20), [True, True, True]),
    ],
    ids=["truncated", "truncated-header", "damaged-header", "lost-bytes", "padding"],
)
def test_seq_damage_affects_only_its_frame(tmp_path, start, stop, replacement, expected_readable):
    path = write_seq(tmp_path / "run.seq", [make_scene()] * 3)
    data = bytearray(path.read_bytes())
    data[start:stop] = replacement
    path.write_bytes(data)
    results = list(iter_images(find_images(path)))
    assert [not isinstance(result, UnreadableImage) for result in results] == expected_readable


@given(st.integers(0, 1100), st.integers(0, 255))
def test_corrupt_fff_gives_image_or_named_error(tmp_path_factory, index, value):
    data = bytearray(encode_fff(make_scene()))
    data[index] = value
    (path := tmp_path_factory.getbasetemp() / f"{index}-{value}.fff").write_bytes(data)
    for result in iter_images(find_images(path)):
        if isinstance(result, UnreadableImage):
            assert path.name in result.message
        else:
            assert -100 < np.nanmedian(result.celsius) < 2000


def test_csq_is_rejected_with_export_advice(tmp_path):
    data = bytearray(encode_fff(make_scene()))
    data[-9600:-9596] = b"\xff\xd8\xff\xf7"
    (tmp_path / "a.csq").write_bytes(data)
    with pytest.raises(InputError, match=r"a\.csq.*JPEG-LS.*Export"):
        read_image(tmp_path / "a.csq")


def test_irg_gives_temperatures_emissivity_and_photo(tmp_path):
    path = write_irg(tmp_path / "a.irg", make_scene(), PHOTO)
    image = read_image(path)
    assert read_image_size(path) == image.size == (80, 60)
    np.testing.assert_allclose(image.celsius, make_scene(), atol=1 / 30)
    assert image.emissivity == 0.95
    np.testing.assert_allclose(read_visible_image(path), PHOTO, atol=3)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("DJI R-JPEG", None),
        ("HIKMICRO", {"trailer": struct.pack("<4s8xII", b"HDRI", 256, 192)}),
        ("Guide", {"segments": [(1, encode_exif({EXIF_MAKE: "Guide Sensmart"}))]}),
        ("InfiRay IJPEG", {"segments": [(2, b"\0\1\0\0IJPEG\0")]}),
    ],
)
def test_undecodable_jpeg_is_usable_only_as_8_bit_image(tmp_path, name, options):
    path, pixels = tmp_path / "a.jpg", render_false_color(make_scene())
    write_jpeg(path, pixels, **options) if options else write_dji_rjpeg(path, pixels)
    image, plain_image = read_image(path), read_image(write_jpeg(tmp_path / "plain.jpg", pixels))
    assert image.kind is ImageKind.COLOR and name in image.undecoded_format
    assert plain_image.undecoded_format is None
    np.testing.assert_array_equal(IntensityNormalizer.fit([image]).apply(image), plain_image.pixels)
    with pytest.raises(InputError, match=rf"a\.jpg has the format {name}.*Export"):
        IntensityNormalizer.fit([ThermalImage.from_celsius(make_scene())]).apply(image)


def test_real_flir_jpegs_match_flir_tools(camera_directory):
    paths = list((camera_directory / "flir").glob("*.jpg"))
    assert len(paths) == 4
    for path in paths:
        image, export = read_image(path), read_image(path.with_suffix(".csv"))
        assert export.celsius is None and image.captured_at
        assert np.median(image.celsius) == pytest.approx(np.median(export.pixels), abs=0.2)
        assert image.celsius.max() == pytest.approx(export.pixels.max(), abs=0.2)


def test_real_flir_jpeg_matches_flyr_for_other_parameters(camera_directory):
    path = camera_directory / "flir-substation/FLIR2586.jpg"
    thermogram, image = flyr.unpack(str(path)), read_image(path)
    np.testing.assert_array_equal(image.celsius, thermogram.celsius.astype(np.float32))
    np.testing.assert_array_equal(read_visible_image(path)[..., ::-1], thermogram.optical)
    expected = thermogram.adjust_metadata(emissivity=0.7, reflected_apparent_temperature=253.15)
    np.testing.assert_allclose(
        image.recompute_temperatures(0.7, -20).celsius, expected.celsius, atol=0.01
    )


def test_real_xt2_and_seq_match_reference_values(camera_directory):
    xt2 = read_image(camera_directory / "dji/DJI_XT2.jpg").celsius
    assert np.percentile(xt2, (0, 50, 100)) == pytest.approx([21.5, 31.6, 82.9], abs=0.1)
    first, second = iter_images(find_images(camera_directory / "flir-sequence"))
    assert np.percentile(first.celsius, (0, 100)) == pytest.approx([18.6, 38.3], abs=0.1)
    assert first.captured_at < second.captured_at


def test_real_files_of_other_cameras(camera_directory):
    assert read_image(camera_directory / "dji/M3T.JPG").undecoded_format == "DJI R-JPEG"
    irg = read_image(camera_directory / "infiray/example.irg")
    assert irg.size == (192, 256) and 20 < irg.celsius.min() < irg.celsius.max() < 60
    fluke = read_image(camera_directory / "fluke/sample1.csv")
    assert fluke.size == (320, 240) and np.median(fluke.celsius) == 26.5
    tiff = read_image(camera_directory / "tiff16/example_radiometric.tiff")
    assert (tiff.pixels.min(), tiff.pixels.max(), tiff.celsius) == (6743, 7077, None)
    assert tiff.captured_at == datetime(2019, 10, 24, 13, 56, 8)
