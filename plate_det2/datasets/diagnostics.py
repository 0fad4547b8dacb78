"""The record of the files and annotations that loading omitted or modified."""

from collections import defaultdict
from enum import Enum


class IssueType(Enum):
    """A type of event during loading. The value is its title in the summary."""

    MISSING_IMAGE = "Label entries skipped because the image is missing"
    UNUSABLE_FILE = "Unusable files skipped"
    UNREADABLE_FILE = "Other files and directories that cannot be read"
    INVALID_ANNOTATION = "Invalid annotations skipped"
    UNVERIFIED_NEGATIVE = "Images skipped because they may have objects that were not read"
    UNLABELED = "Images with no label file skipped (import --unlabelled-as-negative keeps them)"
    UNLABELED_NEGATIVE = "Images with no label file used as negative examples"
    IMAGE_COPY = "Images with no label file skipped as copies or exports of a labelled image"
    UNREVIEWED = "Pre-labels skipped because they are neither edited nor flagged 'reviewed'"
    NO_AREA = "Points, lines and polygons with under three vertices skipped"
    IGNORED_CLASS = "Annotations of class __ignore__ or _background_ skipped"
    CROWD = "Crowd regions (iscrowd) that are not trained on"
    BRUSH_MASK = "CVAT masks with iscrowd=1 used as single objects"
    DUPLICATE_ANNOTATION = "Duplicate annotations skipped"
    SUPERSEDED = "Labels superseded by another label file"
    IGNORED_FILE = "Files not used as images or labels"
    CLIPPED = "Annotations clipped to the image"
    RESCALED = "Images whose annotations were rescaled from another declared size"
    MAPPED_TO_MATRIX = "FLIR images whose annotations were mapped to the thermal matrix"
    UNDECODED_RADIOMETRY = "Radiometric files used as 8-bit images, without their temperatures"
    CLASS_MERGED = "Annotations merged with another spelling of their class"
    DEFAULT_CLASS = "VIA files without region attributes, whose class is named 'object'"
    BOX_AS_MASK = "Boxes used as masks, because the majority of objects have a mask"
    RETAINED = "Images retained from the previous import"


class Diagnostics:
    """The details of loading events, indexed by `IssueType`."""

    def __init__(self) -> None:
        self._details: dict[IssueType, list[str]] = defaultdict(list)

    def add(self, issue_type: IssueType, detail: object) -> None:
        """Record one event. `str(detail)` names the affected file."""
        self._details[issue_type].append(str(detail))

    def __getitem__(self, issue_type: IssueType) -> list[str]:
        return self._details.get(issue_type, [])

    @property
    def unusable_files(self) -> list[str]:
        """The files that could not be read, and the label entries whose image is missing."""
        return self[IssueType.MISSING_IMAGE] + self[IssueType.UNUSABLE_FILE]

    @property
    def has_errors(self) -> bool:
        """Whether a file was unusable or unreadable, or an annotation was invalid."""
        issue_types = (IssueType.UNREADABLE_FILE, IssueType.INVALID_ANNOTATION)
        return bool(self.unusable_files) or any(self[issue_type] for issue_type in issue_types)

    def format_summary(self, max_examples: int | None = 3) -> list[str]:
        """Return one `format_list` paragraph per issue type that occurred."""
        return [
            format_list(issue_type.value, self[issue_type], max_examples)
            for issue_type in IssueType
            if self[issue_type]
        ]


def format_list(title: str, details: list[str], max_examples: int | None = 3) -> str:
    """Format "title: count", then up to `max_examples` distinct details, or all for None."""
    examples = list(dict.fromkeys(details))
    if max_examples is not None and len(examples) > max_examples:
        examples[max_examples:] = [f"and {len(examples) - max_examples} more"]
    return "\n  ".join([f"{title}: {len(details)}", *examples])
