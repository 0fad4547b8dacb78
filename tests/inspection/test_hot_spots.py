from dataclasses import replace

import numpy as np
import pytest

from plate_det2.images import ThermalImage
from plate_det2.inspection import ReasonCode, assess_image
from plate_det2.inspection.equipment.limits import EquipmentLimits
from plate_det2.simulate.substation.dataset import sample_substation_scene
from tests.helpers.synthetic_substation import POLE_CENTERS, add_joint, add_sun, make_scene


def assess(celsius, **options):
    return assess_image(ThermalImage.from_celsius(celsius), **options)


def find_peaks(celsius, **options):
    return [(spot.peak_x, spot.peak_y) for spot in assess(celsius, **options).hot_spots]


@pytest.mark.parametrize("scale", [1, 2, 4])
def test_edges_and_clamps_against_sky_are_not_hot_spots(scale):
    assert find_peaks(make_scene(scale=scale)[0]) == []


@pytest.mark.parametrize(("scale", "width"), [(1, 2), (1, 6), (4, 2), (4, 6), (4, 20)])
@pytest.mark.parametrize(("x", "y"), [(65, 60), (62, 22), (150, 118)])
def test_joint_is_located_and_measured_against_its_structure(scale, width, x, y):
    celsius = add_joint(make_scene(scale=scale)[0], x * scale, y * scale, 12, width)
    (spot,) = assess(celsius).hot_spots
    assert (spot.peak_x, spot.peak_y) == pytest.approx((x * scale, y * scale), abs=1)
    assert spot.rise_kelvin == pytest.approx(12, rel=0.1)
    assert (spot.label, spot.severity) == ("hot spot", "repair when possible")


def test_joint_in_shade_is_found_beside_hotter_ground():
    celsius = add_joint(make_scene()[0], 65, 60, 10)
    celsius[105:] += 13
    assert find_peaks(celsius) == [(65, 60)]


def test_adjacent_equal_joints_do_not_mask_each_other():
    celsius = make_scene()[0]
    for y in (50, 60, 70):
        add_joint(celsius, 65, y, 15, width=5)
    assert sorted(find_peaks(celsius)) == [(65, 50), (65, 60), (65, 70)]


def test_broad_sunlit_surface_is_not_a_hot_spot():
    assert find_peaks(make_scene((0, 7, 0))[0]) == []


def test_hot_cable_is_one_spot_measured_against_its_surroundings():
    celsius = np.random.default_rng(0).normal(30, 0.1, (120, 120)).astype(np.float32)
    celsius[60:63, 40:70] += np.linspace(55, 40, 30)
    (spot,) = assess(celsius).hot_spots
    assert (spot.peak_x, spot.severity) == (40, "repair at once")
    assert spot.reference_celsius == pytest.approx(30, abs=0.5)


@pytest.mark.parametrize("air_celsius", [0, 20])
@pytest.mark.parametrize(("side", "rise"), [(8, 11), (16, 15), (32, 22), (44, 32)])
def test_whole_hot_clamp_is_found_in_a_close_up(air_celsius, side, rise):
    celsius = np.random.default_rng(0).normal(air_celsius - 3, 0.1, (120, 160)).astype(np.float32)
    celsius[50:, 65:95] += 3
    celsius[50 - side : 50, 80 - side // 2 : 80 + side // 2] += 3 + rise
    (spot,) = assess(celsius).hot_spots
    assert spot.rise_kelvin == pytest.approx(rise, abs=1)


def test_equally_warm_clamps_on_all_phases_are_normal_load():
    celsius = make_scene()[0]
    for x in POLE_CENTERS:
        celsius[22:40, x - 5 : x + 5] += 14
    assert find_peaks(celsius) == []


@pytest.mark.parametrize("rows", [slice(40, 60), slice(10, 110), slice(None)])
def test_hot_region_is_found_whatever_its_size(rows):
    celsius = np.random.default_rng(0).normal(25, 0.1, (120, 160)).astype(np.float32)
    celsius[rows] += 80
    assert [spot.severity for spot in assess(celsius).hot_spots] == ["repair at once"]


@pytest.mark.parametrize("position", [(65, 60), (60, 60), (50, 50), (70, 12), (0, 119), (80, 105)])
@pytest.mark.parametrize("stuck_celsius", [35, 80, 382])
def test_stuck_pixel_is_not_a_hot_spot(position, stuck_celsius):
    celsius = make_scene()[0]
    celsius[position[::-1]] = stuck_celsius
    image = replace(ThermalImage.from_celsius(celsius), saturated=celsius == 382)
    assessment = assess_image(image)
    assert (assessment.hot_spots, assessment.failure_reasons) == ([], [])


def test_two_adjacent_hot_pixels_are_a_hot_spot():
    celsius = make_scene()[0]
    celsius[50, 64:66] = 60
    assert find_peaks(celsius) == [(64, 50)]


def test_over_range_marker_has_the_highest_severity():
    celsius = make_scene()[0]
    celsius[49:52, 64:67] = np.inf
    (spot,) = assess(celsius).hot_spots
    assert (spot.peak_x, spot.peak_y) == (65, 50)
    assert (spot.saturated, spot.severity) == (True, "repair at once")


@pytest.mark.parametrize("position", [(135, 50), (85, 12), (75, 40)])
def test_sun_is_noted_and_hides_no_joint(position):
    assessment = assess(add_sun(add_joint(make_scene()[0], 25, 60, 15), *position))
    assert [(spot.peak_x, spot.peak_y) for spot in assessment.hot_spots] == [(25, 60)]
    assert [reason.code for reason in assessment.remarks] == [ReasonCode.SUN_IN_VIEW]
    assert assessment.failure_reasons == []
    assert assessment.max_celsius == pytest.approx(35, abs=0.2)


@pytest.mark.parametrize("positions", [[(65, 60)], [(65, 20)], [(x, 12) for x in POLE_CENTERS]])
def test_saturated_joint_is_not_taken_for_the_sun(positions):
    celsius = make_scene()[0]
    for position in positions:
        add_sun(celsius, *position)
    assert sorted(find_peaks(celsius)) == positions


def test_saturated_joint_that_heats_its_conductor_is_not_taken_for_the_sun():
    celsius = make_scene()[0]
    celsius[12] += 110 * np.exp(-abs(np.arange(160) - 85) / 15)
    assert find_peaks(add_sun(celsius, 85, 12)) == [(85, 12)]


def test_unclipped_spot_in_the_sky_is_reported_as_possibly_the_sun():
    (spot,) = assess(add_joint(make_scene()[0], 85, 12, 150)).hot_spots
    assert (spot.severity, spot.reason_codes) == ("repair at once", "possible_sun")


def test_min_spot_rise_sets_the_sensitivity():
    celsius = add_joint(make_scene()[0], 65, 60, 2.5)
    assert find_peaks(celsius) == []
    (spot,) = assess(celsius, limits=EquipmentLimits(min_spot_rise=2)).hot_spots
    assert spot.severity == "investigate"


def test_simulated_joints_are_located():
    distances = []
    for index in range(20):
        scene = sample_substation_scene(np.random.default_rng([11, index]))
        peaks = np.array([*find_peaks(scene.celsius), (-99, -99)]) + 0.5
        distances += [
            np.hypot(*(peaks - (joint["x"], joint["y"])).T).min()
            for joint in scene.extra["hot_spots"]
            if joint["rise"] >= 12
        ]
    assert len(distances) >= 4
    assert max(distances) <= 3
