"""Build the YOLO baselines, and adapt them to the `BatchPredictor` protocol."""

from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
import yaml
from ultralytics import YOLO
from ultralytics.nn.tasks import yaml_model_load

from benchmarks.yolo_data import to_bgr
from plate_det2.images import IntensityNormalizer, ThermalImage
from plate_det2.structures.detections import Detections

RESNET_SUFFIX = "-resnet18"
# Maps the backbone layers that YOLO's neck reads to [channels, output index] of a ResNet-18.
NECK_INPUTS = {4: [128, 6], 6: [256, 7], 10: [512, 8]}


def build_yolo(name: str, with_masks: bool, directory: Path) -> YOLO:
    """Build a YOLO with random weights or, with `RESNET_SUFFIX`, an ImageNet backbone."""
    config_name = name.removesuffix(RESNET_SUFFIX) + ("-seg" if with_masks else "") + ".yaml"
    if not name.endswith(RESNET_SUFFIX):
        return YOLO(config_name)

    config = yaml_model_load(config_name)
    index_layers = [[0, 1, "Index", NECK_INPUTS.get(index, [512, 8])] for index in range(1, 11)]
    config["backbone"] = [
        [-1, 1, "TorchVision", [512, "resnet18", None, True, 2, True]],
        *index_layers,
    ]
    (directory / config_name).write_text(yaml.safe_dump(config))
    model = YOLO(directory / config_name)
    pretrained: Any = timm.create_model("resnet18.tv_in1k", pretrained=True)
    with torch.no_grad():  # YOLO's input is 0-1, not standardized
        mean, std = (torch.tensor(pretrained.pretrained_cfg[key]) for key in ("mean", "std"))
        pretrained.conv1.weight /= std[:, None, None]
        pretrained.bn1.running_mean += pretrained.conv1.weight.sum((2, 3)) @ mean
    for stage, source in zip(model.model.model[0].m, pretrained.children(), strict=False):
        stage.load_state_dict(source.state_dict())
    model.save(directory / "start.pt")
    return YOLO(directory / "start.pt")


class YoloDetector:
    """A YOLO model as a `BatchPredictor`. `options` are passed to `YOLO.predict`."""

    def __init__(self, model: YOLO, normalizer: IntensityNormalizer, **options: Any) -> None:
        self.model, self.normalizer = model, normalizer
        self.options = {"conf": 0.001, "max_det": 100, "retina_masks": True, "verbose": False}
        self.options |= options

    def batch(self, images: list[ThermalImage], all_candidates: bool) -> list[Detections]:
        """Return the raw detections of each image."""
        return [self.detect(to_bgr(image, self.normalizer)) for image in images]

    def detect(self, pixels: np.ndarray) -> Detections:
        """Return the raw detections of an (H, W, 3) uint8 BGR image."""
        (result,) = self.model.predict(pixels, **self.options)
        boxes = result.boxes.numpy()
        labels = np.array([result.names[int(index)] for index in boxes.cls], dtype=str)
        masks = np.zeros((0, *pixels.shape[:2]), bool) if self.model.task == "segment" else None
        if result.masks is not None:
            masks = result.masks.data.numpy().astype(bool)
        return Detections(boxes.xyxy, boxes.conf, labels, boxes.conf[:, None], masks)
