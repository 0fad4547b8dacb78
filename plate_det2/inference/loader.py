"""The factory for every kind of detector."""

from pathlib import Path

from plate_det2.inference.detector import Detector
from plate_det2.inference.protocols import ObjectDetector

RULES = "rules"


def load_detector(
    model: str | Path, grey_range: float | None = None, device: str | None = None
) -> ObjectDetector:
    """Load a trained model, or create the rule-based detector.

    Args:
        model: A path, a zoo name, a Hugging Face address, or "rules".
        grey_range: For "rules", the kelvin from black to white in 8-bit images, if it is known.
        device: For a .safetensors model. By default, a GPU if there is one.
    """
    if str(model) != RULES:
        return Detector.load(model, device)
    # The inspection package takes a quarter of a second to import, which a model does not need.
    from plate_det2.inspection.limits import PlateLimits
    from plate_det2.inspection.plates.rules import RulesDetector

    return RulesDetector(PlateLimits(grey_range=grey_range))
