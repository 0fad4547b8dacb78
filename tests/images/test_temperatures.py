from datetime import datetime

import numpy as np
import pytest
import tifffile
from PIL import Image, PngImagePlugin

from plate_det2.errors import InputError
from plate_det2.images import (
    ImageKind,
    TemperatureScale,
    ThermalImage,
    as_image,
    read_image,
    write_image,
)

CELSIUS = np.random.default_rng(0).normal(30, 2, (24, 32)).astype(np.float32)
COUNTS = np.rint((CELSIUS + 273.15) / 0.04).astype(np.uint16)
COUNT_SCALE = TemperatureScale(gain=0.04, offset=-273.15)
CELSIUS_SCALE = TemperatureScale(unit="celsius")
JOINT_MASK = np.pad(np.ones((2, 3), bool), ((10, 12), (10, 19)))
GDAL_NODATA_TAG = 42113


def make_peak(height):
    y, x = np.mgrid[-12:12, -16:16] + 0.5
    return height * np.exp(-(x**2 + y**2) / 60)


@pytest.mark.parametrize(("unit", "value"), [("°C", 25), ("Kelvin", 298.15), ("f", 77)])
def test_scale_converts_unit_to_celsius(unit, value):
    image = as_image(np.full((2, 2), value, np.float32), TemperatureScale(unit=unit))
    np.testing.assert_allclose(image.celsius, 25, atol=1e-4)


def test_scale_applies_only_to_counts():
    image = as_image(COUNTS, COUNT_SCALE)
    np.testing.assert_allclose(image.celsius, COUNTS * 0.04 - 273.15, atol=1e-4)
    assert as_image(image, COUNT_SCALE) is image
    assert as_image(COUNTS.astype(np.uint8), COUNT_SCALE).celsius is None
    assert as_image(COUNTS).celsius is None


@pytest.mark.parametrize("options", [("c", 1, 0), (None, 1, None), ("rankine", None, None)])
def test_scale_from_options_rejects_invalid_combinations(options):
    with pytest.raises(InputError, match="--unit"):
        TemperatureScale.from_options(*options)


@pytest.mark.parametrize(
    ("values", "scale", "message"),
    [
        (COUNTS * 4, {"unit": "kelvin"}, r"unit=kelvin\) gives a median of 300\d\d C.*maximum"),
        (COUNTS, {"gain": 0.4, "offset": -273.15}, "gain=0.4, offset=-273.15.*maximum"),
        (COUNTS, {"gain": 0.04, "offset": -2731.5}, "offset=-2731.5.*absolute zero"),
        (CELSIUS, {"unit": "kelvin"}, "unit=kelvin.*minimum"),
    ],
)
def test_implausible_temperatures_are_rejected(tmp_path, values, scale, message):
    write_image(tmp_path / "a.tiff", values)
    with pytest.raises(InputError, match=f"a.tiff.*{message}"):
        read_image(tmp_path / "a.tiff", TemperatureScale(**scale))


@pytest.mark.parametrize("median", [-60, 1300])
def test_cold_sky_and_furnace_are_plausible(median):
    image = as_image(CELSIUS - 30 + median, CELSIUS_SCALE)
    assert np.median(image.celsius) == pytest.approx(median, abs=1)


@pytest.mark.parametrize(
    ("dtype", "no_data"),
    [
        ("u2", 0),
        ("u2", 65535),
        ("i2", -32768),
        ("i4", -9999),
        ("f4", -10000),
        ("f4", -3.4028235e38),
    ],
)
@pytest.mark.parametrize("compression", [None, "lzw"])
def test_tiff_no_data_value_is_missing(tmp_path, dtype, no_data, compression):
    values = COUNTS.astype(dtype)
    values[JOINT_MASK] = no_data
    tags = [(GDAL_NODATA_TAG, "s", 0, str(no_data))]
    tifffile.imwrite(tmp_path / "a.tif", values, extratags=tags, compression=compression)
    image = read_image(tmp_path / "a.tif", COUNT_SCALE)
    np.testing.assert_allclose(image.celsius, np.where(JOINT_MASK, np.nan, CELSIUS), atol=0.03)
    assert not image.saturated.any()


@pytest.mark.parametrize("marker", [-9999, -np.inf, np.nan])
def test_impossible_low_value_is_missing(marker):
    image = as_image(np.where(JOINT_MASK, marker, CELSIUS), CELSIUS_SCALE)
    np.testing.assert_array_equal(np.isnan(image.celsius), JOINT_MASK)


@pytest.mark.parametrize("marker", [np.inf, 9999])
@pytest.mark.parametrize("suffix", [".tiff", ".npy", ".csv"])
def test_over_range_marker_is_saturated_at_frame_maximum(tmp_path, suffix, marker):
    save = {".tiff": tifffile.imwrite, ".npy": np.save, ".csv": np.savetxt}[suffix]
    save(path := tmp_path / f"a{suffix}", np.where(JOINT_MASK, marker, CELSIUS))
    image = read_image(path, CELSIUS_SCALE)
    np.testing.assert_array_equal(image.saturated, JOINT_MASK)
    assert (image.celsius[JOINT_MASK] == CELSIUS[~JOINT_MASK].max()).all()


@pytest.mark.parametrize("step", [1e-4, 0.04, 0.1])
@pytest.mark.parametrize("suffix", [".tiff", ".png"])
def test_plateau_at_maximum_is_saturated(tmp_path, suffix, step):
    celsius = np.rint((CELSIUS + make_peak(80)).clip(max=90) / step) * step
    values = np.rint(celsius * 100).astype(np.uint16) if suffix == ".png" else celsius
    write_image(path := tmp_path / f"a{suffix}", values)
    np.testing.assert_array_equal(read_image(path).saturated, values == values.max())


def test_integer_maximum_is_saturated():
    for dtype in (np.uint16, np.int16):
        counts = COUNTS.astype(dtype)
        counts[3, 4] = np.iinfo(dtype).max
        assert np.argwhere(as_image(counts).saturated).tolist() == [[3, 4]]


@pytest.mark.parametrize(
    "values",
    [make_peak(50), make_peak(50).round(), CELSIUS.round(), np.ones((9, 9)), JOINT_MASK * 40.0],
    ids=["symmetric-peak", "quantized-peak", "quantized-noise", "constant", "two-levels"],
)
def test_unclipped_image_is_not_saturated(values):
    assert not ThermalImage.from_celsius(values).saturated.any()


def test_written_tiff_preserves_metadata(tmp_path):
    captured_at = datetime(2024, 5, 6, 7, 8)
    saturated = JOINT_MASK.copy()
    saturated[0, 0] = saturated[-1, -1] = True
    write_image(
        tmp_path / "a.tiff", ThermalImage(CELSIUS, ImageKind.CELSIUS, captured_at, 0.95, saturated)
    )
    image = read_image(tmp_path / "a.tiff")
    np.testing.assert_array_equal(image.celsius, CELSIUS)
    np.testing.assert_array_equal(image.saturated, saturated)
    assert (image.captured_at, image.emissivity) == (captured_at, 0.95)


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".tif"])
@pytest.mark.parametrize(
    ("exif_tags", "expected"),
    [
        ({}, "2025-01-01T00:00:00"),
        ({36867: "2024:05:06 07:08:09"}, "2024-05-06T07:08:09"),
        ({36867: "2024:05:06 07:08:09", 36881: "+08:00"}, "2024-05-06T07:08:09+08:00"),
        ({36867: "2024:05:06 07:08:09", 37521: "25", 36881: "  :  "}, "2024-05-06T07:08:09.250000"),
        ({36867: "0000:00:00 00:00:00"}, "2025-01-01T00:00:00"),
    ],
)
def test_capture_time_from_exif_and_tiff_tags(tmp_path, suffix, exif_tags, expected):
    exif = Image.Exif()
    exif[306] = "2025:01:01 00:00:00"
    if exif_tags:
        exif[34665] = exif_tags
    Image.new("L", (8, 8)).save(path := tmp_path / f"a{suffix}", exif=exif.tobytes())
    assert read_image(path).captured_at.isoformat() == expected


def test_capture_time_from_png_text(tmp_path):
    info = PngImagePlugin.PngInfo()
    info.add_text("Creation Time", "2024-05-06T07:08:09Z")
    Image.fromarray(COUNTS).save(tmp_path / "a.png", pnginfo=info)
    assert read_image(tmp_path / "a.png").captured_at.isoformat() == "2024-05-06T07:08:09+00:00"
