import numpy as np
import pytest

from plate_det2.errors import InputError
from plate_det2.images import IntensityNormalizer, ThermalImage, as_image, inpaint_dead_pixels


def make_frame(seed=0, rise=20.0):
    celsius = np.random.default_rng(seed).normal(40, 1, (60, 90)).astype(np.float32)
    celsius[10:50, 20:26] += rise
    return celsius


def to_count_image(celsius):
    return as_image(np.rint(celsius * 10 + 6500).astype(np.uint16))


@pytest.fixture(scope="module")
def normalizer():
    fitted = IntensityNormalizer.fit(
        ThermalImage.from_celsius(make_frame(seed)) for seed in range(5)
    )
    return IntensityNormalizer.model_validate_json(fitted.model_dump_json())


def test_normalizer_is_invariant_to_offset(normalizer):
    baseline, warm = (
        normalizer.apply(ThermalImage.from_celsius(make_frame(9) + offset)) for offset in (0, 15)
    )
    np.testing.assert_allclose(baseline, warm, atol=0.01)


def test_normalizer_is_monotonic_in_fault_rise(normalizer):
    levels = [
        normalizer.apply(ThermalImage.from_celsius(make_frame(9, rise)))
        for rise in (5, 10, 20, 40, 400)
    ]
    faults = [array[10:50, 20:26].mean() for array in levels]
    assert (np.diff(faults) > 30).all() and faults[-1] < 600
    assert faults[2] - faults[1] == pytest.approx(2 * (faults[1] - faults[0]), rel=0.02)
    np.testing.assert_allclose(levels[0][:, 40:], levels[-1][:, 40:], atol=0.5)


def test_normalizer_adds_contrast_channels_for_uneven_contrasts(normalizer):
    images = [ThermalImage.from_celsius(make_frame(9) * gain) for gain in (0.05, 0.2, 0.5, 2)]
    uneven = IntensityNormalizer.fit(images)
    assert uneven.has_contrast_channels and not normalizer.has_contrast_channels
    low_contrast, high_contrast = (uneven.apply(images[index]) for index in (0, 2))
    assert np.ptp(high_contrast[..., 0]) == pytest.approx(
        10 * np.ptp(low_contrast[..., 0]), rel=0.01
    )
    np.testing.assert_allclose(
        low_contrast[..., 1:], high_contrast[..., 1:], atol=0.5
    )  # Outliers are compressed.
    flat = uneven.apply(ThermalImage.from_celsius(np.full((60, 90), 35)))
    assert flat.dtype == np.float32 and np.ptp(flat, axis=(0, 1)).max() < 1


def test_normalizer_preserves_count_precision():
    image = to_count_image(make_frame(rise=60))
    normalizer = IntensityNormalizer.fit([image])
    levels = normalizer.apply(image)
    assert levels.dtype == np.float32 and np.ptp(levels) > 240
    assert len(np.unique(levels)) == len(np.unique(image.pixels))
    np.testing.assert_allclose(normalizer.apply(as_image(image.pixels + 900)), levels, atol=0.01)


def test_normalizer_is_robust_to_dead_pixels(normalizer):
    damaged = make_frame()
    damaged[3, 3], damaged[0, 0], damaged[8, 70] = 6000, -273, np.inf
    damaged[50:, 60:] = np.nan
    image = ThermalImage.from_celsius(damaged)
    assert IntensityNormalizer.fit([image]).gain == pytest.approx(normalizer.gain, rel=0.1)
    levels = normalizer.apply(image)
    assert levels.min() > -50 and levels.max() < 300


def test_normalizer_preserves_constant_frame(normalizer):
    flat = ThermalImage.from_celsius(np.full((60, 90), 35))
    for candidate in (normalizer, IntensityNormalizer.fit([flat])):
        assert np.ptp(candidate.apply(flat)) == 0


def test_normalizer_passes_8_bit_input_and_rejects_other_kinds():
    gray = as_image(make_frame().astype(np.uint8))
    color = as_image(np.dstack([gray.pixels, gray.pixels, 255 - gray.pixels]))
    assert IntensityNormalizer.fit([gray]).apply(gray) is gray.pixels
    assert IntensityNormalizer.fit([gray, color]).apply(gray).shape == (60, 90, 3)
    for trained, actual in ((gray, color), (color, gray), (to_count_image(make_frame()), color)):
        with pytest.raises(InputError, match=f"was trained on {trained.kind.description}"):
            IntensityNormalizer.fit([trained]).apply(actual)


def test_gray_normalizer_accepts_temperatures_only_with_grey_range():
    gray = as_image(np.rint((make_frame() - 20) * 255 / 60).astype(np.uint8))
    warmer = ThermalImage.from_celsius(make_frame() + 12)
    np.testing.assert_allclose(
        IntensityNormalizer.fit([gray], 60).apply(warmer), gray.pixels, atol=1.1
    )
    with pytest.raises(InputError, match="holds temperatures"):
        IntensityNormalizer.fit([gray]).apply(warmer)
    with pytest.raises(InputError, match="State their unit"):
        IntensityNormalizer.fit([gray], 60).apply(to_count_image(make_frame()))


@pytest.mark.parametrize(
    "values", [make_frame() + 273, (make_frame() - 40) * 100 + 40, make_frame() / 100]
)
def test_normalizer_rejects_out_of_distribution_values(normalizer, values):
    with pytest.raises(InputError, match="far outside"):
        normalizer.apply(ThermalImage.from_celsius(values))


def test_normalizer_fit_rejects_mixed_kinds():
    with pytest.raises(InputError, match="mixed kinds"):
        IntensityNormalizer.fit(
            [to_count_image(make_frame()), as_image(make_frame().astype(np.uint8))]
        )


@pytest.mark.parametrize("adjacent_index", [(30, 61), (31, 61)])
def test_inpaint_dead_pixels_preserves_two_pixel_joint(adjacent_index):
    values = make_frame(rise=0)
    values[30, 60], values[adjacent_index], values[5, 5] = 120, 60, 500
    inpainted = inpaint_dead_pixels(values)
    assert np.argwhere(inpainted != values).tolist() == [[5, 5]]
    assert inpainted[5, 5] == pytest.approx(40, abs=2)
