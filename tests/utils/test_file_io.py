import pytest

from plate_det2.utils.file_io import NameAllocator, atomic_write


def test_name_allocator_ignores_case_and_unicode_composition():
    allocator = NameAllocator(["é.png", "é-2.png"])
    actual = [allocator.allocate(name) for name in ("É.png", "e\u0301.png", "é.jpg")]
    assert actual == ["É-3.png", "e\u0301-4.png", "é.jpg"]


def test_atomic_write_preserves_file_on_failure(tmp_path):
    (path := tmp_path / "a.txt").write_text("original")
    with pytest.raises(OSError, match="disk full"), atomic_write(path) as temp_path:
        temp_path.write_text("partial")
        raise OSError("disk full")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["original"]
