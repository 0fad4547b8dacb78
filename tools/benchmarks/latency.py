"""Time plate-det2 and YOLO exports in one process, from an image array to final detections."""

import os
import statistics
import tempfile
import time
import timeit
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml
from detectron2.engine import DefaultPredictor
from ultralytics import YOLO

from benchmarks.scoring import evaluate_split
from benchmarks.yolo_data import fit_normalizer, to_bgr, write_dataset
from benchmarks.yolo_models import YoloDetector
from plate_det2 import Detector, model_zoo
from plate_det2.datasets import AnnotatedDataset, load_dataset
from plate_det2.export.onnx import OnnxExport
from plate_det2.export.quantization import write_int8
from plate_det2.images import as_image
from plate_det2.inference.onnx.backend import OnnxBackend
from plate_det2.modeling.weights import load_weights

IMAGE_COUNT, REPEAT_COUNT = 30, 9
YOLO_FORMATS: dict[str, dict[str, Any]] = {
    "onnxruntime": {"format": "onnx"},
    "openvino": {"format": "openvino"},
    "openvino int8": {"format": "openvino", "quantize": 8},
}


@dataclass
class LatencyCase:
    """One export to time. `predict` takes an image, and `forward` runs on a prepared input."""

    model: str
    export: str
    AP: float | None
    predict: Callable[[np.ndarray], Any]
    images: Sequence[np.ndarray]
    forward: Callable[[], Any]


def run_benchmark(
    data: str, plate_det2_runs: dict[str, str], yolo_runs: dict[str, str], evaluated_yolo: str
) -> dict[str, Any]:
    """Return the AP and the median latencies of every export.

    Args:
        data: The dataset directory.
        plate_det2_runs: The run directory of each plate-det2 model, by name.
        yolo_runs: The run directory of each YOLO model, by name.
        evaluated_yolo: The fully trained YOLO model. The others are only timed.
    """
    dataset, cases = load_dataset(data), list[LatencyCase]()
    with tempfile.TemporaryDirectory() as temp_directory:
        for name, directory in plate_det2_runs.items():
            cases += _iter_plate_det2_cases(name, directory, dataset, Path(temp_directory))
        for name, directory in yolo_runs.items():
            cases += _iter_yolo_cases(
                name, Path(directory), dataset, Path(temp_directory), name == evaluated_yolo
            )
        # The models are interleaved, so that a temporary slowdown affects all of them.
        timings = np.array(
            [[_measure_milliseconds(case) for case in cases] for _ in range(REPEAT_COUNT)]
        )
    rows = [
        {
            "model": case.model,
            "export": case.export,
            "AP": case.AP,
            "ms": total_ms,
            "bare_ms": forward_ms,
        }
        for case, (total_ms, forward_ms) in zip(
            cases, np.median(timings, axis=0).tolist(), strict=True
        )
    ]
    return {"rows": [*rows, _measure_stock_detectron2(dataset, cases[-1].images[:4])]}


def _measure_milliseconds(case: LatencyCase) -> tuple[float, float]:
    def measure_mean(call: Callable[[np.ndarray], Any]) -> float:
        time.sleep(0.05)  # until the previous model's threads stop spinning
        for image in case.images[:4]:
            call(image)
        start_time = time.perf_counter()
        for image in case.images:
            call(image)
        return 1000 * (time.perf_counter() - start_time) / len(case.images)

    return measure_mean(case.predict), measure_mean(lambda _: case.forward())


def _iter_plate_det2_cases(
    name: str, directory: str, dataset: AnnotatedDataset, temp_directory: Path
) -> Iterator[LatencyCase]:
    images = [dataset.read(image).pixels for image in dataset.splits["test"][:IMAGE_COUNT]]
    files = {"": temp_directory / f"{name}.onnx", " int8": temp_directory / f"{name}-int8.onnx"}
    export = OnnxExport(directory)
    export.write(files[""])
    write_int8(export, dataset, files[" int8"])
    for suffix, file in files.items():
        for engine in ("onnxruntime", "openvino"):
            detector = Detector.load(file, engine=engine)
            backend = detector.backend
            assert isinstance(backend, OnnxBackend)
            model_input = backend.padding.apply(detector.info.preprocess_image(as_image(images[0])))
            test_ap = evaluate_split(detector, dataset, "test", with_intervals=False)["AP"]
            yield LatencyCase(
                name,
                engine + suffix,
                test_ap,
                detector,
                images,
                partial(backend.trunk, model_input),
            )


def _iter_yolo_cases(
    name: str, directory: Path, dataset: AnnotatedDataset, temp_directory: Path, is_evaluated: bool
) -> Iterator[LatencyCase]:
    normalizer = fit_normalizer(dataset)
    images = [
        to_bgr(dataset.read(image), normalizer) for image in dataset.splits["test"][:IMAGE_COUNT]
    ]
    long_side = yaml.safe_load((directory / "run/args.yaml").read_text())["imgsz"]
    sides = np.array(images[0].shape[:2])
    size = (32 * np.ceil(sides * long_side / sides.max() / 32)).astype(int).tolist()
    calibration = {
        "data": write_dataset(dataset, normalizer, temp_directory / "data"),
        "split": "val",
    }
    for nms in (None, False) if "26" in name else (None,):
        weights = temp_directory / f"{name}-{nms}.pt"
        weights.write_bytes((directory / "run/weights/best.pt").read_bytes())
        for export, options in YOLO_FORMATS.items():
            options = options | (calibration if "quantize" in options else {})
            source = YOLO(weights)
            model = YOLO(source.export(imgsz=size, nms=nms, **options), task=source.task)
            test_ap = None
            if is_evaluated:
                detector = YoloDetector(model, normalizer, imgsz=size)
                test_ap = evaluate_split(detector, dataset, "test", with_intervals=False)["AP"]
            # Its fastest setup: the default threshold, masks at input size, options parsed once.
            model.predict(images[0], imgsz=size, conf=0.25, retina_masks=False, verbose=False)
            predictor = model.predictor
            forward = partial(predictor.model, predictor.preprocess(images[:1]))
            label = export + (", no NMS" if nms is False else "")
            yield LatencyCase(name, label, test_ap, predictor, images, forward)


def _measure_stock_detectron2(
    dataset: AnnotatedDataset, images: Sequence[np.ndarray]
) -> dict[str, Any]:
    """Time a paper's baseline in DefaultPredictor. Its heads are untrained, so it has no AP."""
    torch.set_num_threads(os.cpu_count() or 1)
    name = "power_equipment/mask_rcnn" if dataset.has_masks else "electrolyzer/baseline"
    config = model_zoo.get_config(f"{name}_R_50_FPN.yaml")
    config.merge_from_list(["MODEL.WEIGHTS", "", "TEST.DETECTIONS_PER_IMAGE", 10])
    predictor = DefaultPredictor(config)
    load_weights(predictor.model, "resnet50")
    seconds = [timeit.timeit(partial(predictor, image), number=1) for image in images]
    milliseconds = 1000 * statistics.median(seconds[1:])
    return {"model": "r50-fpn", "export": "torch", "AP": None, "ms": milliseconds, "bare_ms": None}
