import cv2
import numpy as np
import pytest

from plate_det2.datasets import load_dataset
from plate_det2.errors import InputError
from plate_det2.simulate import simulate_cells
from plate_det2.simulate.cells.dataset import sample_cell_scene
from plate_det2.simulate.cells.faults import Fault, sample_faults
from plate_det2.simulate.cells.parameters import Orientation, sample_design
from plate_det2.simulate.cells.scene import draw_cell


def sample_scenes(count, **options):
    return [
        sample_cell_scene(np.random.default_rng([7, number]), **options) for number in range(count)
    ]


def get_faults(scene):
    return [annotation for annotation in scene.annotations if annotation.plate]


def read_png_files(directory):
    return {path.name: path.read_bytes() for path in directory.rglob("*.png")}


def test_simulate_cells_writes_the_papers_classes_splits_and_size(tmp_path):
    simulate_cells(tmp_path, 25, seed=1)
    dataset = load_dataset(tmp_path)
    assert dataset.simulated
    assert dataset.class_names == ["F1", "F2", "F3", "In", "Out"]
    assert [len(dataset.splits[split]) for split in ("train", "val", "test")] == [16, 4, 5]
    for image in dataset.splits["train"]:
        pixels = dataset.read(image).pixels
        assert (pixels.shape, pixels.dtype) == ((155, 548), np.uint8)
        assert 35 <= image.extra["plates"] <= 60
        for annotation in image.annotations:
            assert (annotation.plate is not None) == annotation.label.startswith("F")


def test_simulate_cells_gray_and_radiometric_differ_only_by_gray_range(tmp_path):
    simulate_cells(tmp_path / "grey", 3)
    simulate_cells(tmp_path / "counts", 3, image_type="radiometric")
    gray, counts = load_dataset(tmp_path / "grey"), load_dataset(tmp_path / "counts")
    pixels = gray.read(gray.splits["train"][0]).pixels
    celsius = counts.read(counts.splits["train"][0]).celsius
    assert 20 < np.median(celsius) < 70
    black_celsius = (celsius - pixels * (gray.grey_range / 255))[(pixels > 0) & (pixels < 255)]
    assert np.ptp(black_celsius) < 0.3


def test_simulate_cells_image_depends_only_on_seed_and_index(tmp_path):
    for name, count, seed in (("few", 4, 1), ("more", 8, 1), ("other", 4, 2)):
        simulate_cells(tmp_path / name, count, seed)
    few, more, other = (read_png_files(tmp_path / name) for name in ("few", "more", "other"))
    assert len(few) == 4
    assert few.items() <= more.items()
    assert not set(other.values()) & set(more.values())


def test_draw_cell_adds_each_rise_at_its_plate():
    blur, checked = 1.2, 0
    for seed in range(40):
        rng = np.random.default_rng(seed)
        design = sample_design(rng)
        faults = sample_faults(rng, design)
        faulty, healthy = (
            draw_cell(np.random.default_rng(seed), design, fault_list, blur)[0]
            for fault_list in (faults, [])
        )
        added = cv2.GaussianBlur(faulty - healthy, (0, 0), blur)
        for fault in faults:
            is_isolated = all(abs(other.plate - fault.plate) != 1 for other in faults)
            actual_rise = added[:, int(design.get_plate_center(fault.plate))].max()
            assert actual_rise > 0.95 * fault.rise
            if is_isolated:
                assert actual_rise == pytest.approx(fault.rise, rel=0.05)
                checked += 1
    assert checked > 30


def test_draw_cell_centers_fault_on_hanger_bar():
    rng = np.random.default_rng(3)
    design = sample_design(rng, anodes=False)
    celsius, (fault, *_) = draw_cell(rng, design, [Fault(9, "F3", 30, design.rows)], 0.5)
    x = np.arange(548) + 0.5
    profile = np.sign(design.bar_kelvin) * np.gradient(np.gradient(-celsius[50:100].mean(axis=0)))
    center = (fault.box[0] + fault.box[2]) / 2
    far = (x > center + 4 * design.pitch) & (x < design.span[1] - design.pitch)
    phase = np.angle(profile[far] @ np.exp(2j * np.pi * (x[far] - center) / design.pitch))
    assert abs(phase) < 0.3


@pytest.mark.parametrize("orientation", [Orientation.HORIZONTAL, Orientation.VERTICAL])
def test_sample_cell_scene_numbers_plates_from_inlet(orientation):
    scenes = sample_scenes(30, plates=(64, 64), margins=(82, 82), orientation=orientation)
    axis = int(orientation is Orientation.VERTICAL)
    assert len({scene.extra["inlet"] for scene in scenes}) == 2
    for scene in scenes:
        assert scene.celsius.shape == ((548, 155) if axis else (155, 548))
        (inlet,) = (annotation for annotation in scene.annotations if annotation.label == "In")
        inlet_first = inlet.box[axis] < 274
        assert inlet_first == (scene.extra["inlet"] in ("left", "top"))
        for fault in get_faults(scene):
            center = (fault.box[axis] + fault.box[axis + 2]) / 2
            from_inlet = center if inlet_first else 548 - center
            assert from_inlet == pytest.approx(82 + 6 * (fault.plate - 0.5))
            if fault.label == "F3":
                left, top, right, bottom = map(round, fault.box)
                assert scene.celsius[top:bottom, left:right].max() > np.median(scene.celsius) + 10


def test_crowded_boxes_overlap_between_nms_thresholds():
    overlaps = []
    for scene in sample_scenes(40, crowded=True):
        by_plate = {fault.plate: fault.box for fault in get_faults(scene)}
        for plate, box in by_plate.items():
            if other := by_plate.get(plate + 1):
                assert box[1::2] == other[1::2]
                edges = sorted(box[::2] + other[::2])
                overlaps.append((edges[2] - edges[1]) / (edges[3] - edges[0]))
    assert len(overlaps) > 40
    assert 0.4 < min(overlaps) < max(overlaps) < 0.7


def test_sample_cell_scene_varies_and_keeps_boxes_inside():
    scenes = sample_scenes(120, orientation=Orientation.MIXED)
    assert 8 < sum(not get_faults(scene) for scene in scenes) < 35
    assert {scene.extra["anodes"] for scene in scenes} == {True, False}
    assert {scene.extra["inlet"] for scene in scenes} == {"left", "right", "top", "bottom"}
    for scene in scenes:
        height, width = scene.celsius.shape
        for left, top, right, bottom in (annotation.box for annotation in scene.annotations):
            assert 0 <= left < right <= width and 0 <= top < bottom <= height


@pytest.mark.parametrize("plates", [(10, 10), (80, 80)])
@pytest.mark.parametrize("margins", [(8, 8), (100, 100)])
def test_sample_cell_scene_accepts_range_limits(plates, margins):
    for scene in sample_scenes(8, plates=plates, margins=margins, crowded=True):
        assert np.isfinite(scene.celsius).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"count": 2}, "count"),
        ({"count": 10**9}, "count"),
        ({"seed": -1}, "seed"),
        ({"plates": (60, 35)}, "plate count"),
        ({"margins": (0, 300)}, "margin"),
        ({"orientation": "upright"}, "lying, standing, mixed"),
        ({"image_type": "colour"}, "grey, radiometric"),
    ],
)
def test_simulate_cells_rejects_invalid_options_before_writing(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        simulate_cells(tmp_path / "out", **options)
    assert not list(tmp_path.iterdir())


def test_simulate_cells_preserves_nonempty_directory(tmp_path):
    (tmp_path / "train.json").write_text("mine")
    with pytest.raises(InputError, match="already holds"):
        simulate_cells(tmp_path, 3)
    assert (tmp_path / "train.json").read_text() == "mine"
