"""The dataset summary that `import` and `check` print."""

from collections import Counter

from rich.console import Console
from rich.table import Table

from plate_det2.datasets.dataset import AnnotatedDataset
from plate_det2.datasets.validation import ImageStatsByPath, count_classes, find_dataset_warnings

_MAX_EXAMPLES = 10


def print_dataset_summary(
    dataset: AnnotatedDataset, image_stats: ImageStatsByPath, list_all: bool
) -> None:
    """Print the counts per split and class, and the warnings. `list_all` names every file."""
    table = Table("", box=None, pad_edge=False)
    for heading in (*dataset.splits, "all"):
        table.add_column(heading, justify="right")

    def add_row(title: str, counts: list[int]) -> None:
        table.add_row(title, *map(str, counts), str(sum(counts)))

    splits, class_counts = dataset.splits.values(), count_classes(dataset).values()
    negative_counts = [sum(not image.annotations for image in images) for images in splits]
    add_row("Images", [len(images) for images in splits])
    add_row("  with no objects", negative_counts)
    add_row("Objects", [counts.total() for counts in class_counts])
    for name in dataset.class_names:
        add_row(f"  {name}", [counts[name] for counts in class_counts])
    Console(markup=False, highlight=False, emoji=False).print(table)

    kind_counts = Counter(stats.kind.description for stats in image_stats.values()).most_common()
    print("\nKind of image:", ", ".join(f"{kind} ({count})" for kind, count in kind_counts))
    print("Annotations:", "masks" if dataset.has_masks else "boxes")
    if dataset.simulated:
        print("The images are simulated.")
    for warning in find_dataset_warnings(dataset, image_stats, None if list_all else _MAX_EXAMPLES):
        print(warning)
