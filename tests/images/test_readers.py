import struct
import zlib

import cv2
import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from plate_det2.errors import InputError
from plate_det2.images import (
    ImageKind,
    as_image,
    read_image,
    read_image_size,
    write_image,
)

RANDOM = np.random.default_rng(0)
GRAY = RANDOM.integers(0, 256, (12, 20), dtype=np.uint8)
BGR = RANDOM.integers(0, 256, (12, 20, 3), dtype=np.uint8)
COUNTS = RANDOM.integers(6743, 7078, (12, 20), dtype=np.uint16)
FLOATS = RANDOM.normal(30, 5, (12, 20)).astype(np.float32)


@pytest.mark.parametrize("mode", ["L", "LA", "RGB", "RGBA", "P"])
@pytest.mark.parametrize("suffix", [".png", ".TIF"])
def test_read_image_gives_same_gray_for_every_mode(tmp_path, mode, suffix):
    Image.fromarray(GRAY).convert(mode).save(path := tmp_path / f"图 (1){suffix}")
    image = read_image(path)
    assert image.kind is ImageKind.GRAY and image.celsius is None
    np.testing.assert_array_equal(image.pixels, GRAY)


@pytest.mark.parametrize(
    ("name", "options"),
    [("a.png", {}), ("a.bmp", {}), ("a.tif", {}), ("a.tif", {"compression": "tiff_lzw"})],
)
def test_read_image_gives_false_color_as_bgr(tmp_path, name, options):
    Image.fromarray(BGR[..., ::-1]).save(tmp_path / name, **options)
    image = read_image(tmp_path / name)
    assert image.kind is ImageKind.COLOR
    np.testing.assert_array_equal(image.pixels, BGR)


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_read_image_applies_color_palette(tmp_path, name):
    source = Image.fromarray(BGR).quantize(16)
    source.save(tmp_path / name, transparency=bytes(range(16)))
    expected = np.array(source.convert("RGB"))[..., ::-1]
    np.testing.assert_array_equal(read_image(tmp_path / name).pixels, expected)


def test_single_colored_pixel_makes_image_color():
    source = np.dstack([GRAY] * 3)
    assert as_image(source).kind is ImageKind.GRAY
    source[3, 3] = (0, 0, 255)
    assert as_image(source).kind is ImageKind.COLOR


@pytest.mark.parametrize(
    ("name", "values", "save"),
    [
        ("a.png", COUNTS, cv2.imwrite),
        ("a.png", COUNTS, lambda path, values: cv2.imwrite(path, np.dstack([values] * 3))),
        ("a.pgm", COUNTS, cv2.imwrite),
        ("a.tiff", COUNTS, cv2.imwrite),
        ("a.tiff", COUNTS, lambda path, values: tifffile.imwrite(path, values, byteorder=">")),
        ("a.tiff", COUNTS.astype(np.int16) - 7000, tifffile.imwrite),
        ("a.tiff", FLOATS, cv2.imwrite),
        ("a.tiff", FLOATS, lambda path, values: tifffile.imwrite(path, values, compression="zlib")),
        ("a.npy", FLOATS.astype(float), np.save),
        ("a.npy", COUNTS, lambda path, values: np.save(path, values[None])),
        ("a.npy", COUNTS, lambda path, values: np.save(path, values[..., None])),
    ],
)
def test_read_image_preserves_counts_without_unit(tmp_path, name, values, save):
    save(path := str(tmp_path / name), values)
    image = read_image(path)
    np.testing.assert_array_equal(image.pixels, values)
    assert image.kind is ImageKind.COUNTS and image.celsius is None
    assert read_image_size(path) == image.size == (20, 12)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize(
    ("name", "options"), [("a.png", {}), ("a.tif", {}), ("a.tif", {"compression": "tiff_lzw"})]
)
def test_read_image_applies_exif_orientation(tmp_path, orientation, name, options):
    source = Image.fromarray(GRAY)
    source.getexif()[274] = orientation
    source.save(tmp_path / name, exif=source.getexif(), **options)
    expected = ImageOps.exif_transpose(source)
    np.testing.assert_array_equal(read_image(tmp_path / name).pixels, expected)
    assert read_image_size(tmp_path / name) == expected.size


@pytest.mark.parametrize(("name", "values"), [("a.jpg", GRAY), ("a.png", FLOATS)])
def test_write_image_rejects_lossy_format(tmp_path, name, values):
    with pytest.raises(ValueError, match="without loss"):
        write_image(tmp_path / name, values)


@pytest.mark.parametrize("suffix", [".png", ".jpg", ".tiff", ".npy", ".csv"])
@pytest.mark.parametrize("damage", ["empty", "text", "truncated", "missing"])
def test_read_image_names_damaged_file(tmp_path, suffix, damage):
    path = tmp_path / f"frame{suffix}"
    {".npy": np.save, ".csv": np.savetxt}.get(suffix, cv2.imwrite)(str(path), GRAY)
    content = path.read_bytes()
    path.write_bytes({"text": b"hello", "truncated": content[:-170]}.get(damage, b""))
    if damage == "missing":
        path.unlink()
    with pytest.raises(InputError, match=path.name):
        read_image(path)


@given(st.sampled_from([".png", ".jpg", ".tiff"]), st.data())
def test_corrupt_file_gives_image_or_named_error(tmp_path_factory, suffix, data):
    content = cv2.imencode(suffix, GRAY)[1]
    content[data.draw(st.integers(0, len(content) - 1))] = data.draw(st.integers(0, 255))
    content.tofile(path := tmp_path_factory.getbasetemp() / f"corrupt{suffix}")
    try:
        assert read_image(path).size == read_image_size(path)
    except InputError as error:
        assert path.name in str(error)


def test_read_image_rejects_stacks_and_pickles(tmp_path):
    tifffile.imwrite(tmp_path / "stack.tif", np.stack([COUNTS] * 5))
    np.save(tmp_path / "stack.npy", np.stack([COUNTS] * 5))
    np.save(tmp_path / "pickle.npy", np.array([[{}, {}]] * 2))
    for name, cause in [("stack.tif", "frames"), ("stack.npy", "not one"), ("pickle.npy", "obj")]:
        with pytest.raises(InputError, match=cause):
            read_image(tmp_path / name)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [10_001, 60_000])
def test_oversized_image_is_rejected_from_header(tmp_path, side):
    png = bytearray(cv2.imencode(".png", GRAY)[1])
    struct.pack_into(">II", png, 16, side, side)
    struct.pack_into(">I", png, 29, zlib.crc32(png[12:29]))
    (tmp_path / "a.png").write_bytes(png)
    tifffile.imwrite(tmp_path / "a.tif", GRAY, metadata=None)
    with tifffile.TiffFile(tmp_path / "a.tif", mode="r+b") as tiff:
        for tag in ("ImageWidth", "ImageLength"):
            tiff.pages.first.tags[tag].overwrite(side)
    for name in ("a.png", "a.tif"):
        for read in (read_image, read_image_size):
            with pytest.raises(InputError, match="100 megapixels"):
                read(tmp_path / name)


@pytest.mark.parametrize("compression", [None, "lzw", "zlib", "packbits"])
def test_min_is_white_tiff_polarity_is_independent_of_compression(tmp_path, compression):
    path = tmp_path / "a.tif"
    for values, expected in ((GRAY, 255 - GRAY), (COUNTS, COUNTS)):
        tifffile.imwrite(path, values, photometric="miniswhite", compression=compression)
        np.testing.assert_array_equal(read_image(path).pixels, expected)


@pytest.mark.parametrize(("suffix", "name"), [(".png", "a.tif"), (".tif", "a.jpg"), (".png", "a")])
def test_reader_is_selected_by_content(tmp_path, suffix, name):
    cv2.imencode(suffix, COUNTS)[1].tofile(tmp_path / name)
    np.testing.assert_array_equal(read_image(tmp_path / name).pixels, COUNTS)


def test_read_image_rejects_appended_tiff_pages_and_animated_png(tmp_path):
    for values in (COUNTS, COUNTS + 1):
        tifffile.imwrite(tmp_path / "a.tif", values, append=True)
    Image.fromarray(GRAY).save(
        tmp_path / "a.png", append_images=[Image.fromarray(~GRAY)], save_all=True
    )
    for name in ("a.tif", "a.png"):
        with pytest.raises(InputError, match="several frames"):
            read_image(tmp_path / name)
