"""Size limits. A larger input is rejected before it is decoded."""

from plate_det2.errors import InputError

MAX_PIXELS = 100_000_000
MAX_CSV_BYTES = 50_000_000
PIXEL_LIMIT_MESSAGE = f"it is larger than the limit of {MAX_PIXELS // 10**6} megapixels"


def check_pixel_count(width: int, height: int) -> None:
    """Raise InputError if an image of this size has more than `MAX_PIXELS` pixels."""
    if width * height > MAX_PIXELS:
        raise InputError(f"at {width}x{height}, {PIXEL_LIMIT_MESSAGE}")
