"""Class names and display colors of the electrolyzer plate classes."""

from plate_det2.images.visualizer import Color

SEVERITIES = ("F1", "F2", "F3")  # In increasing order.

PLATE_COLORS: dict[str, Color] = {
    "F1": (60, 230, 255),
    "F2": (20, 150, 255),
    "F3": (80, 70, 255),
    "In": (255, 200, 60),
    "Out": (120, 230, 90),
}
