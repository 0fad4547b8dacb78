"""Validation of the keys in stored files, so that no stored value is replaced by a default."""

from collections.abc import Collection, Iterable

from plate_det2.errors import InputError


def reject_unknown_keys(keys: Iterable[str], known_keys: Collection[str], source: str) -> None:
    """Raise an InputError that names `source` and each of `keys` that is not in `known_keys`."""
    if unknown_keys := [key for key in keys if key not in known_keys]:
        raise InputError(
            f"{source} has keys that this version does not know: {', '.join(unknown_keys)}. "
            "Upgrade plate-det2 if a newer version wrote it."
        )
