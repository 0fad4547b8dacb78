import math

import pytest

from plate_det2.datasets import load_dataset
from plate_det2.datasets.diagnostics import IssueType
from plate_det2.errors import InputError
from tests.helpers.datasets import (
    BOX,
    get_objects,
    import_and_load,
    load_single_image,
    make_via_export,
    make_via_region,
    write_file,
    write_test_image,
)


def write_via_regions(directory, regions):
    write_test_image(directory / "a.png")
    return write_file(directory / "via_region_data.json", make_via_export(regions))


@pytest.mark.parametrize("layout", ["version 1", "version 2", "project"])
def test_via_reads_exports_and_projects(tmp_path, layout):
    regions = [make_via_region(fault="F1")]
    content = {
        "version 1": make_via_export({"0": regions[0]}),
        "version 2": make_via_export(regions),
        "project": {"_via_settings": {}, "_via_img_metadata": make_via_export(regions)},
    }[layout]
    write_test_image(tmp_path / "a.png")
    write_file(tmp_path / "via.json", content)
    assert get_objects(load_single_image(tmp_path)[0]) == [("F1", BOX)]


def test_via_reads_all_region_shapes(tmp_path):
    shapes = [
        {"name": "polygon", "all_points_x": [8, 24, 24], "all_points_y": [6, 6, 30]},
        {"name": "polyline", "all_points_x": [30, 50, 50, 31], "all_points_y": [5, 5, 25, 6]},
        {"name": "circle", "cx": 20, "cy": 20, "r": 10},
        {"name": "ellipse", "cx": 30, "cy": 20, "rx": 15, "ry": 5, "theta": math.pi / 2},
        {"name": "polyline", "all_points_x": [0, 20, 40], "all_points_y": [40, 45, 40]},
        {"name": "point", "cx": 3, "cy": 4},
    ]
    regions = [{"shape_attributes": shape, "region_attributes": {"t": "F1"}} for shape in shapes]
    write_via_regions(tmp_path, regions)
    image, diagnostics = load_single_image(tmp_path)
    expected = [BOX, (30, 5, 50, 25), (10, 10, 30, 30), (25, 5, 35, 35)]
    assert [box for _, box in get_objects(image)] == expected
    assert image.annotations[0].segmentation == [[8, 6, 24, 6, 24, 30]]
    assert len(diagnostics[IssueType.NO_AREA]) == 2 and not diagnostics.has_errors


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [
        ({"fault": "F2", "note": ""}, "F2"),
        ({"fault": {"F1": False, "F2": True}}, "F2"),
        ({"name": "left", "Class": "F2"}, "F2"),
        ({"id": 3}, "3"),
        ({}, "object"),
    ],
)
def test_via_selects_class_attribute(tmp_path, attributes, expected):
    write_via_regions(tmp_path, [make_via_region(**attributes)])
    assert load_dataset(tmp_path).class_names == [expected]


@pytest.mark.parametrize("value", ["", {"F1": True, "F2": True}])
def test_via_reports_region_without_single_class(tmp_path, value):
    write_via_regions(tmp_path, [make_via_region(fault="F1"), make_via_region(fault=value)])
    image, diagnostics = load_single_image(tmp_path)
    assert len(image.annotations) == 1
    assert "region 2: expected one class" in diagnostics[IssueType.INVALID_ANNOTATION][0]


def test_via_ambiguous_class_attribute_requires_option(tmp_path):
    write_via_regions(tmp_path / "in", [make_via_region(name="left", type="F2")])
    with pytest.raises(InputError, match=r"'name', 'type'.*--class-attribute"):
        import_and_load(tmp_path)
    with pytest.raises(InputError, match="--class-attribute is 'kind'"):
        import_and_load(tmp_path, class_attribute="kind")
    assert import_and_load(tmp_path, class_attribute="type").class_names == ["F2"]
