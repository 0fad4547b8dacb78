from itertools import islice

import numpy as np
import pytest
import torch
from detectron2.data.transforms import RandomFlip
from hypothesis import given
from hypothesis import strategies as st

from plate_det2.checkpoint.metadata import ModelMetadata, StoredConfig
from plate_det2.data import RandomJitter, build_train_sampler
from plate_det2.data.build import build_train_loader
from plate_det2.data.dataset_mapper import DetectionDataset, SampleKey
from plate_det2.datasets import AnnotatedDataset, Annotation, ImageRecord, encode_mask
from plate_det2.errors import InputError
from plate_det2.images import IntensityNormalizer, read_image, write_image
from plate_det2.structures.resize import ResizeSpec

BOX = (40, 20, 70, 44)
POLYGON = [[40, 20, 70, 20, 70, 44, 40, 44]]
RESIZE_SPEC = ResizeSpec(short_side=48, long_side=120, pose="standing")


@pytest.fixture(scope="module")
def hot_patch(tmp_path_factory):
    """16-bit counts: a ramp of single counts, with a hot rectangle."""
    pixels = np.tile(7000 + np.arange(160, dtype=np.uint16), (64, 1))
    pixels[20:44, 40:70] = 12000
    write_image(path := tmp_path_factory.mktemp("images") / "patch.png", pixels)
    return path


def build_samples(path, segmentation=None, augmentations=(), negative_count=0):
    images = [ImageRecord(path, 160, 64, [Annotation("F1", BOX, segmentation)])]
    images += [ImageRecord(path, 160, 64)] * negative_count
    dataset = AnnotatedDataset(["F1"], {"train": images})
    metadata = ModelMetadata(
        config=StoredConfig(style="yacs", values={}),
        class_names=["F1"],
        normalizer=IntensityNormalizer.fit([dataset.read(images[0])]),
        framing=RESIZE_SPEC,
        has_masks=segmentation is not None,
    )
    return DetectionDataset(dataset, images, metadata, "RGB", RESIZE_SPEC, augmentations)


def build_loader(samples, **options):
    defaults = {"total_batch_size": 2, "start_iter": 0, "seed": 0, "repeat_threshold": 0}
    defaults |= {"num_workers": 0, "device": torch.device("cpu"), "is_padded": False}
    return build_train_loader(samples, **defaults | options)


@given(
    st.integers(0, 10**6),
    st.sampled_from(["box", "polygon", "rle"]),
    st.sampled_from([(), (48, 80)]),
    st.booleans(),
)
def test_annotations_follow_augmented_pixels(hot_patch, seed, kind, crop_size, reshape):
    mask = np.zeros((64, 160), bool)
    mask[20:44, 40:70] = True
    segmentation = {"box": None, "polygon": POLYGON, "rle": encode_mask(mask)}[kind]
    jitter = RandomJitter(
        1.3, 0.05, 30 if segmentation else 0, crop_size, 1.4 if reshape else 1, reshape
    )
    sample = build_samples(hot_patch, segmentation, [RandomFlip(), jitter])[SampleKey(0, (seed,))]
    rows, columns = np.nonzero(sample["image"][0].numpy() > 150)
    boxes = sample["instances"].gt_boxes.tensor
    if len(rows) > 350:
        bounds = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
        assert boxes[0].tolist() == pytest.approx(bounds, abs=3.5 if segmentation else 1.2)
    elif not len(rows):
        assert len(boxes) == 0


def test_jitter_rotation_and_aspect_stay_in_range(hot_patch):
    samples = build_samples(hot_patch, None, [RandomJitter(window=(40, 40), aspect=1.1, turn=True)])
    boxes = [samples[SampleKey(0, (seed,))]["instances"].gt_boxes.tensor for seed in range(60)]
    sides = [(x2 - x1, y2 - y1) for item in boxes for x1, y1, x2, y2 in item.tolist()]
    log_aspects = np.log([w / h for w, h in sides if w * h == pytest.approx(22.5 * 18, rel=1e-3)])
    assert 0.25 < (log_aspects > 0).mean() < 0.75
    stretches = np.abs(np.abs(log_aspects) - np.log(30 / 24))
    assert np.log(1.05) < stretches.max() <= np.log(1.1)


def test_augmentation_preserves_16_bit_precision(hot_patch):
    image = build_samples(hot_patch, None, [RandomJitter(1.1)])[SampleKey(0, (0,))]["image"]
    steps = np.diff(image[0, 70:100, 24].numpy())
    assert ((steps > 0) & (steps < 0.2)).all()


def test_loader_keeps_negatives_and_bounds_cache(hot_patch):
    samples = build_samples(hot_patch, negative_count=3)
    samples.cache_bytes = 30_000  # room for one of the four
    batch = next(build_loader(samples, total_batch_size=4))
    assert sorted(len(item["instances"]) for item in batch) == [0, 0, 0, 1]
    assert len(samples._cache) == 1


@pytest.mark.filterwarnings("ignore:.*(pin_memory|fork)")
@pytest.mark.parametrize("repeat_threshold", [0, 0.9])
def test_loader_is_independent_of_workers_and_start_iter(hot_patch, repeat_threshold, monkeypatch):
    monkeypatch.setattr("plate_det2.data.build.CORES_PER_CPU_WORKER", 1)
    samples = build_samples(hot_patch, None, [RandomJitter(1.3)], negative_count=4)
    from_start = build_loader(samples, repeat_threshold=repeat_threshold)
    expected = [next(from_start) for _ in range(4)][3]
    late = build_loader(samples, repeat_threshold=repeat_threshold, start_iter=3, num_workers=1)
    assert all(a["image"].equal(b["image"]) for a, b in zip(next(late), expected, strict=True))


def test_loader_names_unreadable_image(hot_patch, tmp_path):
    samples = build_samples(hot_patch)
    samples.images[0].path = tmp_path / "gone.png"
    with pytest.raises(InputError, match=r"gone\.png"):
        next(build_loader(samples))


def test_loader_groups_batches_by_aspect_ratio(hot_patch, tmp_path):
    write_image(tmp_path / "tall.png", read_image(hot_patch).pixels.T.copy())
    samples = build_samples(hot_patch, negative_count=2)
    samples.images += [ImageRecord(tmp_path / "tall.png", 64, 160)] * 3
    samples.resize_spec = RESIZE_SPEC.model_copy(update={"pose": None})

    def count_mixed_batches(is_grouped):
        batches = islice(build_loader(samples, aspect_ratio_grouping=is_grouped), 12)
        return sum(first["image"].shape != second["image"].shape for first, second in batches)

    assert count_mixed_batches(True) == 0 < count_mixed_batches(False)


@pytest.mark.parametrize("sqrt", [True, False])
def test_train_sampler_repeats_rare_class(sqrt):
    dataset = [{"annotations": [{"category_id": 0}]}, *[{"annotations": []}] * 3]
    indices = np.array(list(islice(build_train_sampler(dataset, 1.0, sqrt), 4000)))
    negative_factor = (4 / 3) ** (0.5 if sqrt else 1)
    rare_factor = 2 if sqrt else 4
    assert np.mean(indices == 0) == pytest.approx(
        rare_factor / (rare_factor + 3 * negative_factor), abs=0.03
    )
