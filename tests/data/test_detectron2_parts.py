"""Our mappers and evaluator, against Detectron2's own."""

import json

import numpy as np
import pytest
import torch
from detectron2.data import DatasetCatalog, DatasetMapper, MetadataCatalog
from detectron2.data.datasets import register_coco_instances
from detectron2.structures import Boxes, BoxMode, Instances

from plate_det2.checkpoint.metadata import ModelMetadata, StoredConfig
from plate_det2.config import YacsAdapter
from plate_det2.data import PlateEvaluator, ThermalDatasetMapper
from plate_det2.data.augmentation import split_fixed_resize
from plate_det2.data.dataset_mapper import DetectionDataset, SampleKey
from plate_det2.datasets import AnnotatedDataset, Annotation, ImageRecord
from plate_det2.errors import InputError
from plate_det2.evaluation.coco_metrics import compute_average_precision
from plate_det2.evaluation.predictions import Prediction
from plate_det2.images import ImageKind, IntensityNormalizer, write_image
from plate_det2.modeling.config import get_default_config
from plate_det2.structures.detections import Detections

BAR_BOX, BAR_POLYGONS = (5, 5, 115, 95), [[5, 5, 15, 5, 115, 95, 105, 95]]
GRID_BOXES = [(x, y, x + 8, y + 8) for x in range(0, 200, 10) for y in range(0, 100, 10)]


@pytest.fixture(autouse=True)
def empty_catalog(monkeypatch):
    for registry in (DatasetCatalog, MetadataCatalog):
        monkeypatch.setattr(registry, "data", {})


def write_bar_record(path, pixels):
    write_image(path, pixels)
    annotation = {"bbox": list(BAR_BOX), "bbox_mode": BoxMode.XYXY_ABS, "category_id": 0}
    annotations = [annotation | {"segmentation": BAR_POLYGONS}]
    return {"file_name": str(path), "width": 120, "height": 100, "annotations": annotations}


def build_config(*overrides):
    cfg = get_default_config()
    cfg.merge_from_list(["MODEL.MASK_ON", True, "INPUT.MIN_SIZE_TRAIN", (64,), *overrides])
    return cfg


@pytest.mark.parametrize(
    ("crop_type", "size"),
    [("relative", [0.5, 0.5]), ("relative", [0.4, 0.4]), ("absolute", [70, 80])],
)
def test_crop_gives_dataset_mappers_result(tmp_path, crop_type, size):
    pixels = np.random.default_rng(0).integers(256, size=(100, 120), dtype=np.uint8)
    record = write_bar_record(path := tmp_path / "bar.png", pixels)
    cfg = build_config(
        "INPUT.CROP.ENABLED", True, "INPUT.CROP.TYPE", crop_type, "INPUT.CROP.SIZE", size
    )
    images = [ImageRecord(path, 120, 100, [Annotation("bar", BAR_BOX, BAR_POLYGONS)])]
    adapter = YacsAdapter(cfg)
    metadata = ModelMetadata(
        config=StoredConfig(style="yacs", values={}),
        class_names=["bar"],
        normalizer=IntensityNormalizer(kind=ImageKind.GRAY),
        framing=adapter.get_resize_spec(),
        has_masks=True,
    )
    samples = DetectionDataset(
        *(AnnotatedDataset(["bar"], {}), images, metadata, "BGR"),
        *split_fixed_resize(adapter.build_augmentations()),
        recompute_boxes=adapter.options.recompute_boxes,
    )
    mappers = [DatasetMapper(cfg, True), ThermalDatasetMapper(cfg, True)]
    for seed in range(30):
        results = [samples[SampleKey(0, (seed,))]]
        for mapper in mappers:
            np.random.seed((seed,))  # noqa: NPY002
            results.append(mapper(record))
        trainer_sample, expected, thermal_sample = results
        for actual in (trainer_sample, thermal_sample):
            assert actual["image"].equal(expected["image"])
            boxes = (sample["instances"].gt_boxes.tensor for sample in (actual, expected))
            torch.testing.assert_close(*boxes)


def test_thermal_mapper_keeps_16_bit_contrast(tmp_path):
    pixels = np.tile(7000 + np.arange(120, dtype=np.uint16), (100, 1))
    record = write_bar_record(tmp_path / "counts.png", pixels)
    with pytest.raises(InputError, match="fit_normalizer"):
        ThermalDatasetMapper(build_config(), True)(record)
    DatasetCatalog.register("counts", lambda: [record])
    MetadataCatalog.get("counts").thing_classes = ["bar"]
    mapper = ThermalDatasetMapper(build_config("DATASETS.TRAIN", ("counts",)), True)
    sample = mapper(record)
    assert len(sample["instances"]) == 1
    assert sample["image"].max() - sample["image"].min() > 200


def test_evaluator_scores_perfect_detections_100(tmp_path):
    """With annotation id 0, 200 objects, and the model's classes in another order."""
    annotations = [
        {
            "id": index,
            "image_id": 1,
            "category_id": 7,
            "bbox": [x, y, 8, 8],
            "area": 64,
            "iscrowd": 0,
        }
        for index, (x, y, _, _) in enumerate(GRID_BOXES)
    ]
    coco = {
        "images": [{"id": 1, "file_name": "a.png", "width": 200, "height": 100}],
        "annotations": annotations,
        "categories": [{"id": 7, "name": "spot"}, {"id": 9, "name": "other"}],
    }
    (path := tmp_path / "grid.json").write_text(json.dumps(coco))
    register_coco_instances("grid", {}, str(path), str(tmp_path))
    records = DatasetCatalog.get("grid")
    instances = Instances((100, 200), pred_boxes=Boxes(torch.tensor(GRID_BOXES)))
    instances.scores, instances.pred_classes = torch.ones(200), torch.ones(200, dtype=torch.int64)
    evaluator = PlateEvaluator("grid", class_names=["other", "Spot"])
    evaluator.reset()
    evaluator.process(records, [{"instances": instances}])
    assert evaluator.evaluate()["bbox"]["AP"] == pytest.approx(100)


def test_average_precision_counts_over_100_detections(tmp_path):
    image = ImageRecord(tmp_path, 200, 100, [Annotation("spot", box) for box in GRID_BOXES])
    boxes, scores = np.array(GRID_BOXES, np.float32), np.ones(200, np.float32)
    detections = Detections(boxes, scores, np.array(["spot"] * 200), scores[:, None])
    metrics = compute_average_precision([Prediction(image, detections)], ["spot"], "bbox")
    assert pytest.approx(100) == metrics.AP
