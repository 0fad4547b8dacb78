"""Reading, validating, splitting and writing annotated datasets, without torch."""

from plate_det2.datasets.dataset import SPLITS, AnnotatedDataset, Annotation, ImageRecord
from plate_det2.datasets.formats.coco import write_coco
from plate_det2.datasets.loader import load_dataset
from plate_det2.datasets.prelabels import write_prelabels
from plate_det2.datasets.validation import check_before_training
from plate_det2.structures.segmentation import decode_mask, encode_mask

__all__ = [
    "SPLITS",
    "AnnotatedDataset",
    "Annotation",
    "ImageRecord",
    "check_before_training",
    "decode_mask",
    "encode_mask",
    "load_dataset",
    "write_coco",
    "write_prelabels",
]
