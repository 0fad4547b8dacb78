"""The training curves and the model card of a finished run."""

import json
from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from plate_det2.checkpoint.metadata import ModelMetadata
from plate_det2.report.html import write_page

# Panel title -> history key -> legend label.
PANELS = {
    "Loss": {"training_loss": "training", "loss": "validation"},
    "Validation AP (%)": {
        "AP": "box AP",
        "AP50": "box AP50",
        "mask_AP": "mask AP",
        "mask_AP50": "mask AP50",
    },
}


def draw_curves(path: Path, history: Sequence[dict[str, float]]) -> None:
    """Plot the loss and AP of `history`, which has one row per validation, to the image `path`."""
    figure = Figure(figsize=(10, 3.8), layout="tight")
    steps = [row["step"] for row in history]
    for axes, (title, curves) in zip(figure.subplots(1, 2), PANELS.items(), strict=True):
        for key, label in curves.items():
            if key in history[0]:
                axes.plot(steps, [row[key] for row in history], marker=".", label=label)
        axes.set(title=title, xlabel="Step", ylim=(0, None))
        axes.grid(alpha=0.3)
        axes.legend()
    figure.savefig(path, dpi=100)


def write_model_card(path: Path, metadata: ModelMetadata) -> None:
    """Write a trained model's card, as Markdown with Hugging Face front matter."""
    class_names_json = json.dumps(metadata.class_names, ensure_ascii=False)
    write_page(path, "model_card.md", metadata=metadata, class_names_json=class_names_json)
