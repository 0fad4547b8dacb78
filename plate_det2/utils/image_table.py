"""A CSV table that maps image files to values, such as a manifest or an ambient table."""

from pathlib import Path, PurePath

from plate_det2.errors import InputError
from plate_det2.utils.file_io import normalize_name
from plate_det2.utils.parsing import read_csv_table


class ImageTable:
    """A table with the columns "image" and `column`.

    A row identifies its image by the file name, the stem or any trailing part of the path.
    """

    def __init__(self, path: Path, column: str) -> None:
        self._values: dict[tuple[str, ...], str] = {}
        for line_number, row in read_csv_table(path, ("image", column)):
            image_name, value = row["image"], row[column]
            if not value:
                continue
            if not image_name:
                raise InputError(f"{path}, line {line_number}: {column} {value!r} has no image.")
            first_value = self._values.setdefault(_split_path(image_name), value)
            if first_value.casefold() != value.casefold():
                raise InputError(
                    f"{path}, line {line_number}: {image_name} has a second, different {column} "
                    f"({first_value!r} and {value!r})."
                )
        if not self._values:
            raise InputError(f"{path} has no row with a value in the column {column!r}.")

    def values(self) -> set[str]:
        """Return the distinct values of the column."""
        return set(self._values.values())

    def get(self, image_path: Path) -> str | None:
        """Return the value of the row that matches the longest part of `image_path`, if any.

        A frame of a recording without a row of its own gets the value of the recording.
        """
        parts = _split_path(str(image_path.absolute()))
        keys = [parts[start:] for start in range(len(parts))] + [_split_path(image_path.stem)]
        value = next((self._values[key] for key in keys if key in self._values), None)
        if value is None and image_path.parent.is_file():
            return self.get(image_path.parent)
        return value


def _split_path(name: str) -> tuple[str, ...]:
    return PurePath(normalize_name(name).replace("\\", "/")).parts
