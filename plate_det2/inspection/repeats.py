"""Detection of a frozen camera, which delivers the same pixels again."""

from datetime import datetime
from typing import NamedTuple

from plate_det2.inspection.pipeline import reject_frame
from plate_det2.inspection.reasons import Reason, ReasonCode
from plate_det2.inspection.results import FrameResult

MAX_REMEMBERED_FRAMES = 10_000


class _Original(NamedTuple):
    id: str
    image: str
    captured_at: datetime | None


class RepeatFilter:
    """Rejects a frame whose pixels equal those of another. Sensor noise makes real frames differ.

    Args:
        has_views: Whether frames belong to the views of a site. Crops do not, so equal crops are
            copies of one file unless their capture times differ.
    """

    def __init__(self, has_views: bool) -> None:
        self._has_views = has_views
        self._originals: dict[str, _Original] = {}

    def check_frame(self, frame: FrameResult) -> FrameResult:
        """Return `frame`, or its rejection if it repeats a frame that was checked before."""
        if frame.failure:
            return frame
        original = self._originals.get(frame.content_digest)
        if original is None or get_time_key(frame) < get_time_key(original):
            self._originals[frame.content_digest] = _Original(
                frame.id, frame.image, frame.captured_at
            )
            if len(self._originals) > MAX_REMEMBERED_FRAMES:
                del self._originals[next(iter(self._originals))]
            return frame
        is_later = frame.captured_at is not None and get_time_key(frame) > get_time_key(original)
        if frame.id == original.id or not (self._has_views or is_later):
            return frame
        message = f"the pixels are identical to those of {original.image}, as from a frozen camera"
        return reject_frame(frame, Reason(ReasonCode.FROZEN_FRAME, message))


def get_time_key(frame: FrameResult | _Original) -> float:
    """Return a sort key by capture time, with the frames that have none last."""
    return frame.captured_at.timestamp() if frame.captured_at else float("inf")
