#!/usr/bin/env python
"""Draw docs/cell.png: a simulated cell, labelled with the terms of the glossary."""

import tempfile
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from PIL import Image

from plate_det2.datasets import load_dataset
from plate_det2.simulate import simulate_cells

OUTPUT_PATH = Path(__file__).parents[1] / "docs/cell.png"
CAPTIONS = {
    "F1": "F1: mild",
    "F2": "F2",
    "F3": "F3: severe",
    "In": "In: inlet",
    "Out": "Out: outlet",
}
COLOR = "#e66100"

with tempfile.TemporaryDirectory() as directory:
    simulate_cells(Path(directory), count=3, seed=3, plates=(28, 30))
    dataset = load_dataset(Path(directory))
    record = next(iter(dataset))
    pixels = dataset.read(record).pixels

figure = Figure((8, 3.1), layout="constrained")
axes = figure.subplots()
axes.imshow(pixels, cmap="gray")
axes.set(ylim=(record.height + 30, -25))
axes.set_axis_off()


def add_caption(text: str, point: tuple[float, float], text_y: float) -> None:
    """Write `text` above or below the image, with a line to `point`."""
    line = {"arrowstyle": "-", "color": COLOR}
    axes.annotate(text, point, (point[0], text_y), ha="center", va="center", arrowprops=line)


for annotation in record.annotations:
    x0, y0, x1, y1 = annotation.box
    axes.add_patch(Rectangle((x0, y0), x1 - x0, y1 - y0, fill=False, color=COLOR))
    if caption := CAPTIONS.pop(annotation.label, None):
        add_caption(caption, ((x0 + x1) / 2, y0), -15)

# The inlet is on the left, and the box of a fault is one pitch wide.
fault = record.annotations[0]
assert fault.plate is not None
pitch = fault.box[2] - fault.box[0]
first_x = fault.box[0] + pitch / 2 - (fault.plate - 1) * pitch
bar_y, caption_y = 0.8 * record.height, record.height + 17
add_caption("Plate 1", (first_x, bar_y), caption_y)
add_caption("Cathode hanger bar", (first_x + 6 * pitch, bar_y), caption_y)
add_caption("Anode hanger bar", (first_x + 12.5 * pitch, bar_y), caption_y)
add_caption("Busbar", (first_x + 24.5 * pitch, record.height - 10), caption_y)
pitch_xs = first_x + 19 * pitch, first_x + 20 * pitch
axes.plot(pitch_xs, (bar_y, bar_y), "|-", color=COLOR)
add_caption("Pitch", (sum(pitch_xs) / 2, bar_y), caption_y)

figure.savefig(OUTPUT_PATH, dpi=90)
Image.open(OUTPUT_PATH).convert("RGB").quantize(200).save(OUTPUT_PATH, optimize=True)
