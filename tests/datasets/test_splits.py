from collections import Counter

import cv2
import numpy as np
import pytest

from plate_det2.datasets import load_dataset
from plate_det2.datasets.diagnostics import IssueType
from plate_det2.datasets.importer import ImportOptions, import_dataset
from plate_det2.datasets.splits import parse_ratio
from plate_det2.datasets.validation import scan_images
from plate_det2.errors import InputError
from tests.helpers.datasets import (
    get_splits_by_name,
    import_and_load,
    make_texture,
    write_labeled_images,
    write_labelme,
    write_test_image,
)


def import_splits(directory, output_name="out", **options):
    return get_splits_by_name(import_and_load(directory, output_name, **options))


def get_duplicate_groups(directory):
    image_stats = scan_images(load_dataset(directory))
    return {path.name: stats.duplicate_group for path, stats in image_stats.items()}


@pytest.mark.parametrize(
    ("ratio", "image_count", "expected_sizes"),
    [("10:1:1", 60, [50, 5, 5]), ("64:16:20", 50, [32, 8, 10]), ("0.8:0.2", 10, [8, 2, 0])],
)
def test_split_sizes_follow_ratio(tmp_path, ratio, image_count, expected_sizes):
    write_labeled_images(tmp_path / "in", range(image_count))
    sizes = Counter(import_splits(tmp_path, ratio=parse_ratio(ratio)).values())
    assert [sizes[split] for split in ("train", "val", "test")] == expected_sizes


@pytest.mark.parametrize("text", ["10", "a:b:c", "0:1:1", "1:-1:1", "1:nan:1", "1:1:1:1"])
def test_parse_ratio_rejects_invalid_text(text):
    with pytest.raises(InputError, match="train:val:test"):
        parse_ratio(text)


def test_seed_determines_splits_for_import_and_load(tmp_path):
    write_labeled_images(tmp_path / "in", range(30))
    splits = import_splits(tmp_path)
    assert splits == get_splits_by_name(load_dataset(tmp_path / "in"))
    assert splits != import_splits(tmp_path, "other", seed=1)


@pytest.mark.parametrize("seed", range(4))
def test_splits_distribute_rare_classes_to_train_first(tmp_path, seed):
    write_labeled_images(tmp_path, range(30))
    write_labeled_images(tmp_path, range(30, 33), "F3")
    write_labeled_images(tmp_path, [33], "once")
    splits = get_splits_by_name(load_dataset(tmp_path, seed))
    assert {splits[f"{index}.png"] for index in range(30, 33)} == {"train", "val", "test"}
    assert splits["33.png"] == "train"


def test_group_by_keeps_groups_in_one_split(tmp_path):
    for day in range(6):
        write_labeled_images(tmp_path / f"in/day{day}", range(10 * day, 10 * day + 4))
    splits = import_splits(tmp_path, group_by=r"day(\d+)")
    day_splits = {(int(name[:-4]) // 10, split) for name, split in splits.items()}
    assert len(day_splits) == 6 and len(set(splits.values())) == 3
    for pattern, cause in (("night", "matches nothing"), ("(", "not a regular")):
        with pytest.raises(InputError, match=cause):
            import_splits(tmp_path, "other", group_by=pattern)


def test_splits_keep_copies_together(tmp_path):
    noise = np.random.default_rng(0).normal(0, 2, (48, 64))
    for seed in range(15):
        texture = make_texture(seed)
        copies = {
            "a.png": texture,
            "b.png": texture,
            "c.jpg": texture,
            "d.png": (texture + 9 + noise).astype(np.uint8),
            "e.png": cv2.resize(texture, (128, 96)),
        }
        for name, pixels in copies.items():
            write_labelme(write_test_image(tmp_path / f"in/{seed}_{name}", pixels))
    splits = import_splits(tmp_path, ratio=(1, 1, 1))
    assert len({(name.split("_")[0], split) for name, split in splits.items()}) == 15
    assert set(Counter(splits.values()).values()) == {25}


def test_scan_images_groups_shifted_retakes(tmp_path):
    for seed in range(8):
        coarse = cv2.resize(make_texture(seed), (16, 12))
        pixels = cv2.resize(coarse, (320, 240), interpolation=cv2.INTER_NEAREST)
        write_labelme(write_test_image(tmp_path / f"{seed}a.png", pixels[:-3, :-4]))
        write_labelme(write_test_image(tmp_path / f"{seed}b.png", pixels[3:, 4:]))
    groups = get_duplicate_groups(tmp_path)
    assert len({(name[0], group) for name, group in groups.items()}) == 8
    assert len(set(groups.values())) == 8


def test_splits_keep_roboflow_augmentations_together(tmp_path):
    for index in range(24):
        write_labelme(write_test_image(tmp_path / f"in/{index // 3}_jpg.rf.{index}.png"))
    splits = import_splits(tmp_path, ratio=(1, 1, 1))
    assert len({(name[0], split) for name, split in splits.items()}) == 8


@pytest.mark.parametrize("rise", [20, 35])
def test_scan_images_separates_fixed_camera_frames_but_not_copies(tmp_path, rise):
    rng = np.random.default_rng(0)
    for index in range(36):
        frame = make_texture(0, (256, 192)) + rng.normal(0, 1.5, (192, 256))
        frame[80:110, 7 * index : 7 * index + 3] += rise
        write_labelme(write_test_image(tmp_path / f"{index}.png", frame.astype(np.uint8)))
    write_labelme(write_test_image(tmp_path / "copy.jpg", frame.astype(np.uint8)))
    groups = get_duplicate_groups(tmp_path)
    assert len(set(groups.values())) == 36 and groups["copy.jpg"] == groups["35.png"]


def test_import_keeps_source_splits_unless_ratio_is_given(tmp_path):
    write_labeled_images(tmp_path / "in/Train", range(2))
    write_labeled_images(tmp_path / "in/validation", range(2, 12))
    assert Counter(import_splits(tmp_path).values()) == {"train": 2, "val": 10}
    assert Counter(import_splits(tmp_path, "new", ratio=(10, 1, 1)).values())["train"] == 10


def test_update_keeps_existing_splits(tmp_path):
    write_labeled_images(tmp_path / "in", range(24))
    initial_splits = import_splits(tmp_path)
    write_labeled_images(tmp_path / "in", range(24, 48))
    write_labeled_images(tmp_path / "in", [3], "corrected")
    for suffix in ("png", "json"):
        (tmp_path / f"in/5.{suffix}").unlink()
    with pytest.raises(InputError, match="--update"):
        import_splits(tmp_path)

    options = ImportOptions(update=True, seed=7)
    dataset, _ = import_dataset(tmp_path / "in", tmp_path / "out", options)
    assert len(dataset.diagnostics[IssueType.RETAINED]) == 1
    updated = load_dataset(tmp_path / "out")
    updated_splits = get_splits_by_name(updated)
    assert initial_splits.items() <= updated_splits.items()
    assert Counter(updated_splits.values()) == {"train": 40, "val": 4, "test": 4}
    assert updated.class_names == ["F1", "corrected"] and not updated.diagnostics.format_summary()


def test_update_never_overwrites_same_name_image(tmp_path):
    write_labeled_images(tmp_path / "in", [0])
    import_and_load(tmp_path)
    write_test_image(tmp_path / "in/0.png", make_texture(1))
    assert len({image.path.read_bytes() for image in import_and_load(tmp_path, update=True)}) == 2
