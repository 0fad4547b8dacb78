"""The `dataloader` section, with the keys of Detectron2's own."""

from detectron2.config import LazyCall as L
from detectron2.data import (
    build_detection_test_loader,
    build_detection_train_loader,
    get_detection_dataset_dicts,
)
from detectron2.data import transforms as T
from omegaconf import OmegaConf

from plate_det2.data import (
    PlateEvaluator,
    ThermalDatasetMapper,
    build_train_sampler,
    fit_normalizer,
)

dataloader = OmegaConf.create()

dataloader.train = L(build_detection_train_loader)(
    # Healthy images are the negatives.
    dataset=L(get_detection_dataset_dicts)(names="electrolyzer_train", filter_empty=False),
    mapper=L(ThermalDatasetMapper)(
        is_train=True,
        augmentations=[
            L(T.ResizeShortestEdge)(short_edge_length=800, max_size=800),
            L(T.RandomFlip)(),
        ],
        image_format="${model.input_format}",
        use_instance_mask=False,
        normalizer=L(fit_normalizer)(names="${dataloader.train.dataset.names}"),
    ),
    # Images of a class that is in a smaller fraction of the images than this are repeated.
    sampler=L(build_train_sampler)(dataset="${..dataset}", repeat_threshold=0.0),
    total_batch_size=4,
    aspect_ratio_grouping=True,
    num_workers=4,
)

# During training, this dataset selects the best model and its thresholds.
dataloader.test = L(build_detection_test_loader)(
    dataset=L(get_detection_dataset_dicts)(names="electrolyzer_val", filter_empty=False),
    mapper=L(ThermalDatasetMapper)(
        is_train=False,
        augmentations=[L(T.ResizeShortestEdge)(short_edge_length=800, max_size=800)],
        image_format="${model.input_format}",
        normalizer=L(fit_normalizer)(names="${dataloader.train.dataset.names}"),
    ),
    num_workers=4,
)

dataloader.evaluator = L(PlateEvaluator)(dataset_name="${..test.dataset.names}", output_dir=None)
