"""FLIR SEQ recordings, which are concatenated FFF containers, and single FFF files.

Frame 1 of `run.seq` has the virtual path `run.seq/run_000001.fff`. No such file can exist, because
its parent is a file, and its stem gives each frame's outputs a name that sorts in frame order.
"""

import mmap
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path

from plate_det2.errors import InputError
from plate_det2.images.image import ThermalImage
from plate_det2.images.readers import fff
from plate_det2.images.readers.base import Header, ImageReader

# The signature, the name of the writing program, and the version 1xx in either byte order.
_FRAME_START = re.compile(rb"FFF\0.{16}(?:\0\0\0[\x64-\xc7]|[\x64-\xc7]\0\0\0)", re.DOTALL)
_FRAME_NAME = re.compile(r".*_(\d{6,})\.fff", re.DOTALL)
# A longer gap between two frames is a frame with a damaged header, not padding.
_MAX_PADDING_BYTES = 4096


class FlirSequenceReader(ImageReader):
    """Reads a frame by its virtual path, or a file that has a single frame."""

    def probe(self, path: Path, signature: bytes) -> bool:
        """Match the FFF signature."""
        return signature.startswith(fff.FFF_SIGNATURE)

    def read_header(self, path: Path) -> Header:
        """Read the size of the frame."""
        return Header(fff.get_frame_size(fff.read_records(_read_frame_bytes(path))))

    def read(self, path: Path) -> ThermalImage:
        """Compute the temperatures of the frame."""
        return fff.decode_frame(fff.read_records(_read_frame_bytes(path)))


def get_source_file(path: Path) -> Path:
    """Return the recording if `path` is the virtual path of a frame, and otherwise `path`."""
    return path.parent if _FRAME_NAME.fullmatch(path.name) and path.parent.is_file() else path


def list_frames(path: Path) -> list[Path]:
    """Return the virtual paths of a recording's frames, or `[path]` for any other file."""
    with suppress(OSError):  # Reading `path` reports the error.
        if path.is_file() and _has_fff_signature(path):
            frame_count = len(_get_frame_offsets(path))
            if frame_count > 1:
                return [path / f"{path.stem}_{index + 1:06d}.fff" for index in range(frame_count)]
    return [path]


def _has_fff_signature(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(fff.FFF_SIGNATURE)) == fff.FFF_SIGNATURE


@contextmanager
def _map_file(path: Path) -> Iterator[mmap.mmap]:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        yield data


def _get_frame_offsets(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return _index_frames(path.absolute(), status.st_size, status.st_mtime_ns)


@lru_cache(maxsize=16)
def _index_frames(path: Path, byte_count: int, modified_ns: int) -> tuple[int, ...]:
    """Return the offset of each frame, damaged ones included. `modified_ns` is a cache key."""
    offsets = [0]
    with _map_file(path) as data:
        while True:
            end = _find_frame_end(data, offsets[-1])
            # Only an irregular frame is searched, as the next one may start inside it.
            match = _FRAME_START.match(data, end) if end else None
            match = match or _FRAME_START.search(data, offsets[-1] + 1)
            next_start = match.start() if match else byte_count
            if end and (
                next_start - end > _MAX_PADDING_BYTES
                or (next_start > end and data[end : end + 4] == fff.FFF_SIGNATURE)
            ):
                offsets.append(end)
            if match is None:
                return tuple(offsets)
            offsets.append(next_start)


def _find_frame_end(data: mmap.mmap, start: int) -> int | None:
    """Return the offset after a frame's last record, or None if the frame is damaged."""
    try:
        end = max((span.stop for span in fff.parse_directory(data, start).values()), default=0)
    except InputError:
        return None
    return end if start < end <= len(data) else None


def _read_frame_bytes(path: Path) -> bytes:
    source_file = get_source_file(path)
    offsets = _get_frame_offsets(source_file)
    if source_file != path:
        frame_number = int(path.stem.rpartition("_")[2])
    elif len(offsets) == 1:
        frame_number = 1
    else:
        raise InputError(
            f"it is a recording of {len(offsets)} frames. `predict`, `inspect` and `cut` read each "
            "frame, and `plate_det2.images.find_images` lists them"
        )
    if not 1 <= frame_number <= len(offsets):
        raise InputError(f"expected a frame number from 1 to {len(offsets)}, got {frame_number}")
    start, stop = (*offsets, None)[frame_number - 1 : frame_number + 1]
    with _map_file(source_file) as data:
        return data[start:stop]
