import tomllib
from dataclasses import replace

import numpy as np
import pytest

from plate_det2 import InputError
from plate_det2.images import ThermalImage, as_image
from plate_det2.inspection import Limits, assess_devices, assess_image
from plate_det2.inspection.equipment.limits import EquipmentLimits
from plate_det2.inspection.limits import load_limits
from tests.helpers.synthetic_substation import POLE_CENTERS, add_joint, add_sun, make_scene


def get_severities(celsius, detections, ambient=None):
    image = ThermalImage.from_celsius(celsius)
    return [row.severity for row in assess_devices(image, detections=detections, ambient=ambient)]


def test_device_row_describes_its_joint_and_keeps_the_detection():
    celsius, detections = make_scene()
    celsius[70, 65] = 300
    image = replace(ThermalImage.from_celsius(add_joint(celsius, 25, 50, 40)), emissivity=0.95)
    assessment = assess_image(image, detections)
    hot, *healthy = assessment.devices
    assert (hot.label, hot.score, hot.x1, hot.emissivity) == ("breaker", 0.9, 20, 0.95)
    assert (hot.peak_x, hot.peak_y, hot.severity) == (25, 50, "repair at once")
    actual = hot.peak_celsius, hot.reference_celsius, hot.rise_kelvin, hot.rise_over_like_kelvin
    assert actual == pytest.approx((60, 20, 40, 40), abs=0.2)
    assert [(round(row.peak_celsius), row.severity) for row in healthy] == [(20, "normal")] * 2
    assert assessment.hot_spots == []


def test_second_joint_on_a_device_gets_a_row_that_names_the_device():
    celsius, detections = make_scene()
    add_joint(add_joint(celsius, 25, 30, 40), 25, 80, 12)
    (spot,) = assess_image(ThermalImage.from_celsius(celsius), detections).hot_spots
    assert (spot.peak_y, spot.device, spot.found_by) == (80, "breaker", "rules")


@pytest.mark.parametrize("ambient", [None, 10])
def test_normal_differences_between_devices_are_not_graded(ambient):
    assert get_severities(*make_scene((0, 3, 1)), ambient) == ["normal"] * 3


def test_whole_warm_poles_are_measured_against_the_healthy_phase():
    celsius, detections = make_scene((8, 8, 0))
    *warm, healthy = assess_devices(ThermalImage.from_celsius(celsius), detections)
    assert [(row.reference, round(row.rise_kelvin)) for row in warm] == [("similar devices", 8)] * 2
    assert abs(warm[0].reference_x - POLE_CENTERS[2]) < 5
    assert (warm[0].severity, healthy.severity) == ("repair when possible", "normal")


def test_sections_are_compared_with_the_same_section_of_similar_devices():
    celsius, detections = make_scene()
    celsius[20:47][detections.masks.any(axis=0)[20:47]] += 6
    assert get_severities(celsius, detections) == ["normal"] * 3
    celsius[73:100][detections.masks[1, 73:100]] += 6
    assert get_severities(celsius, detections) == ["normal", "repair when possible", "normal"]


@pytest.mark.parametrize(("rise", "expected"), [(0, "normal"), (10, "repair when possible")])
def test_near_pole_is_compared_with_a_distant_one(rise, expected):
    celsius, detections = make_scene((rise, -8))
    detections.masks[1, :70], detections.boxes[1, 1] = False, 70
    assert get_severities(celsius, detections) == [expected, "normal"]


def test_thin_section_is_not_a_reference():
    celsius, detections = make_scene((0, 0))
    detections.masks[1, :47, :63] = detections.masks[1, :47, 67:] = False
    celsius[20:47, 60:70] -= 12
    assert get_severities(celsius, detections) == ["normal"] * 2


def test_devices_of_different_classes_are_not_compared():
    celsius, detections = make_scene((8, 0))
    detections = replace(detections, labels=np.array(["breaker", "arrester"]))
    assert get_severities(celsius, detections) == ["normal"] * 2


@pytest.mark.parametrize("has_masks", [True, False])
def test_equally_hot_joints_on_all_phases_are_faults(has_masks):
    celsius, detections = make_scene()
    for x in POLE_CENTERS:
        add_joint(celsius, x, 40, 100)
    detections = detections if has_masks else replace(detections, masks=None)
    assert get_severities(celsius, detections) == ["repair at once"] * 3


@pytest.mark.parametrize(("rise", "ambient"), [(100, None), (32, 18)])
def test_equally_hot_whole_phases_are_faults(rise, ambient):
    assert get_severities(*make_scene((rise,) * 3), ambient) == ["repair at once"] * 3


def test_heat_behind_a_mask_is_reported_but_not_attributed_to_the_device():
    celsius, detections = make_scene()
    celsius[60:80, 68:90] += 90 - celsius[60:80, 68:90].round()
    assessment = assess_image(ThermalImage.from_celsius(celsius), detections)
    assert [(round(row.peak_celsius), row.severity) for row in assessment.devices] == [
        (20, "normal")
    ] * 3
    (spot,) = assessment.hot_spots
    assert (spot.device, spot.severity) == ("", "repair at once")
    assert spot.reason_codes == "outside_devices"


def test_sun_inside_a_box_is_not_attributed_to_the_device():
    celsius, detections = make_scene()
    detections.boxes[2, 2] = 150
    assert (
        get_severities(add_sun(celsius, 135, 50), replace(detections, masks=None)) == ["normal"] * 3
    )


def test_exception_gets_the_higher_severity_of_its_two_rises():
    celsius, detections = make_scene((0,))
    add_joint(celsius, 25, 50, 12)
    assert get_severities(celsius, detections) == ["repair when possible"]
    assert get_severities(celsius, detections, ambient=10) == ["monitor"]


def test_device_without_temperatures_is_not_assessed():
    celsius, detections = make_scene()
    device = assess_devices(as_image((celsius + 50).astype("uint8")), detections, ambient=20)[0]
    assert (device.severity, device.peak_celsius) == ("not assessed", None)


def test_saturated_device_is_not_normal():
    celsius, detections = make_scene((3, 0))
    image = ThermalImage.from_celsius(celsius.clip(max=22))
    device = assess_devices(image, detections)[0]
    assert (device.saturated, device.severity) == (True, "not assessed")


@pytest.mark.parametrize(
    ("rise", "over_like", "over_ambient"),
    [
        (0.9, "normal", "normal"),
        (1, "investigate", "investigate"),
        (3, "investigate", "investigate"),
        (3.5, "repair when possible", "investigate"),
        (10.5, "repair when possible", "repair when possible"),
        (15, "repair when possible", "repair when possible"),
        (15.1, "repair at once", "repair when possible"),
        (20.5, "repair at once", "monitor"),
        (40, "repair at once", "monitor"),
        (40.1, "repair at once", "repair at once"),
    ],
)
def test_default_bands_are_contiguous(rise, over_like, over_ambient):
    assert EquipmentLimits().over_like.classify_rise(rise) == over_like
    assert EquipmentLimits().over_ambient.classify_rise(rise) == over_ambient


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[plates]\nF2 = 30", "F2"),
        ('[equipment]\nseverities = ["A"]', "not one of the severities"),
        ('[equipment.actions]\nurgent = "Call"', '"urgent" is not one of the severities'),
        (
            '[equipment.over_like]\nnormal_below = 1\nbands = [{severity = "monitor", up_to = 3}]',
            "except the last",
        ),
    ],
)
def test_load_limits_rejects_invalid_limits(tmp_path, text, message):
    (tmp_path / "limits.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        load_limits(tmp_path / "limits.toml")


def test_documented_limits_are_the_defaults(request):
    manual = (request.config.rootpath / "docs/equipment.md").read_text(encoding="utf-8")
    example = manual.split("## Limits")[1].split("```toml")[1].split("```")[0]
    assert Limits.model_validate(tomllib.loads(example)) == Limits()
