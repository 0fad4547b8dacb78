"""Estimation of the pitch of a cell's hanger bars.

The cell is divided into strips along its length, and their power spectra are summed. So no
appearance is assumed: warm bars, cold bars, anode bars and one-sided contacts all contribute.
"""

from dataclasses import dataclass, replace
from functools import cache
from itertools import product

import cv2
import numpy as np
from scipy import fft, ndimage

STRIP_COUNT = 16
HARMONICS = np.array([1, 2])
# The minimum fraction of a crop's length that the plates fill. Above 0.5, no harmonic can be
# mistaken for the pitch.
MIN_FILL = 0.55
DEFAULT_PLATE_RANGE = (18, 80)
MIN_PITCH = 2.5
MIN_PEAK_RATIO = 12.0  # The power at the pitch over the median power at nearby periods.
MIN_FUNDAMENTAL_RATIO = 0.06  # Of the power at the pitch to that at half the pitch.
SEGMENT_COUNT = 16  # For fitting the nonlinear part of the phase.
EPSILON = 1e-9


@dataclass(frozen=True)
class BarPattern:
    """The spacing of the bars along a cell.

    Attributes:
        pitch: Pixels from one cathode to the next.
        phase: (length,) the position of each pixel in pitches, which follows uneven spacing.
        has_fundamental: False if the pattern repeats every half pitch.
    """

    pitch: float
    phase: np.ndarray
    has_fundamental: bool = True

    def get_phase(self, x: np.ndarray) -> np.ndarray:
        """Convert positions in pixels to phases in pitches."""
        return np.interp(x, np.arange(len(self.phase)) + 0.5, self.phase)

    def get_position(self, phase: np.ndarray) -> np.ndarray:
        """Convert phases in pitches to positions in pixels."""
        return np.interp(phase, self.phase, np.arange(len(self.phase)) + 0.5)

    def get_slot_phases(self, phase: float) -> np.ndarray:
        """Return every phase in the cell that is a whole number of pitches from `phase`."""
        return phase + np.arange(np.ceil(self.phase[0] - phase), self.phase[-1] - phase)

    def compute_phasor(self, x: np.ndarray, weights: np.ndarray) -> complex:
        """Return the weighted sum of the unit phasors at `x`. Its angle is their mean phase."""
        return complex((weights * np.exp(2j * np.pi * self.get_phase(x))).sum())


def compute_strip_profiles(intensity: np.ndarray) -> np.ndarray:
    """Average an (H, W) cell of either orientation into (STRIP_COUNT, length) float32 profiles."""
    intensity = intensity.astype(np.float32, copy=False)
    height, width = intensity.shape
    if height > width:
        return cv2.resize(intensity, (STRIP_COUNT, height), interpolation=cv2.INTER_AREA).T.copy()
    return cv2.resize(intensity, (width, STRIP_COUNT), interpolation=cv2.INTER_AREA)


def compute_moving_mean(rows: np.ndarray, width: float) -> np.ndarray:
    """Apply a box filter of a fractional `width` along each row."""
    radius = int(width / 2 + 1)
    kernel = np.clip(width / 2 + 0.5 - np.abs(np.arange(-radius, radius + 1)), 0, 1)
    return ndimage.correlate1d(rows, kernel / kernel.sum(), mode="nearest")


def estimate_bar_pattern(strips: np.ndarray, plates: int | None = None) -> BarPattern | None:
    """Return the pattern in `strips`, or None if there is none that is consistent with `plates`."""
    length = strips.shape[1]
    min_periods, max_periods = (0.95 * plates, plates / MIN_FILL) if plates else DEFAULT_PLATE_RANGE
    max_periods = min(max_periods, length / MIN_PITCH)
    if max_periods < min_periods + 1 or not np.ptp(strips) > 0:
        return None
    strips = strips - strips.mean()
    peak = _find_pitch(strips, min_periods / length, max_periods / length)
    if peak is None:
        return None
    pitch, has_fundamental = peak
    return BarPattern(pitch, _estimate_phase(_high_pass(strips, pitch), pitch), has_fundamental)


def refit_bar_pattern(strips: np.ndarray, bars: BarPattern, is_excluded: np.ndarray) -> BarPattern:
    """Estimate the phase without the pixels `is_excluded`, where faults can invert the pattern."""
    high_pass = _high_pass(strips - strips.mean(), bars.pitch) * ~is_excluded
    return replace(bars, phase=_estimate_phase(high_pass, bars.pitch))


def compute_robust_weights(energy: np.ndarray) -> np.ndarray:
    """Return a weight from 0 to 1 for each local variance in (strips, N) `energy`.

    Faults, walls and pipes have far more energy than bars, and must not dominate.
    """
    rank = int(0.6 * energy.shape[1])
    typical_energy = np.partition(energy, rank, axis=1)[:, rank, None]
    return 1 / (1 + np.minimum(energy / (4 * typical_energy + EPSILON), 1e3) ** 3)


def _high_pass(strips: np.ndarray, pitch: float) -> np.ndarray:
    """Return the robustly weighted variation within one pitch."""
    high_pass = strips - compute_moving_mean(strips, pitch)
    return high_pass * compute_robust_weights(compute_moving_mean(high_pass**2, pitch).clip(0))


def _find_pitch(
    strips: np.ndarray, min_frequency: float, max_frequency: float
) -> tuple[float, bool] | None:
    """Return the strongest period in a range, and `BarPattern.has_fundamental`, or None."""
    length = strips.shape[1]
    high_pass = _high_pass(strips, 1 / min_frequency)
    size = fft.next_fast_len(8 * length)
    power = (np.abs(fft.rfft(high_pass, size)) ** 2).sum(axis=0)
    candidates = np.arange(int(min_frequency * size), int(max_frequency * size) + 1)
    # If anodes look like cathodes, only the second harmonic remains.
    harmonic_power = np.pad(power, (0, size))[2 * candidates]
    best = candidates[(power[candidates] + 0.6 * harmonic_power).argmax()]

    for peak in (best, 2 * best):
        nearby_power = power[int(0.75 * peak) : int(1.25 * peak)]
        if peak < len(power) and power[peak] > MIN_PEAK_RATIO * np.median(nearby_power):
            return float(size / best), bool(
                peak == best
                and power[best] > MIN_FUNDAMENTAL_RATIO * harmonic_power[best - candidates[0]]
            )
    return None


def _estimate_phase(high_pass: np.ndarray, pitch: float) -> np.ndarray:
    """Return a linear phase, corrected by the local phase of the strongest harmonic."""
    length = high_pass.shape[1]
    linear_phase = np.arange(length) / pitch
    carriers = np.exp(-2j * np.pi * HARMONICS[:, None] * linear_phase).astype(np.complex64)
    amplitudes = high_pass @ carriers.T
    strongest = (np.abs(amplitudes) ** 2).sum(axis=0).argmax()
    demodulated = (amplitudes[:, strongest].conj() @ high_pass) * carriers[strongest]

    # Fit the smooth distortion of an uncorrected lens first, since it can exceed half a cycle.
    curves, corrections = _get_phase_curves()
    segments = np.add.reduceat(demodulated, np.arange(SEGMENT_COUNT) * length // SEGMENT_COUNT)
    sums = (corrections * segments).sum(axis=1)  # Too small for BLAS threads.
    best = np.abs(sums).argmax()
    phase_offset = np.polynomial.legendre.legval(np.linspace(-1, 1, length), curves[best])
    phase_offset += np.angle(sums[best])
    demodulated = demodulated * np.exp(-1j * phase_offset)

    parts = np.stack([demodulated.real, demodulated.imag])
    real, imaginary = compute_moving_mean(compute_moving_mean(parts, 6 * pitch), 6 * pitch)
    # Where bars are hidden, the added constant makes the phase follow the smooth curve.
    phase_offset += np.arctan2(imaginary, real + 0.1 * real.mean())
    return np.maximum.accumulate(linear_phase + phase_offset / (2 * np.pi * HARMONICS[strongest]))


@cache
def _get_phase_curves() -> tuple[np.ndarray, np.ndarray]:
    """Return cubic phase curves as Legendre coefficients in radians, and their conjugate phasors.

    A phasor's magnitude falls with the size of its curve, which regularizes the fit.
    """
    curves = np.array(
        [(0, *coefficients) for coefficients in product(np.arange(-5, 6), repeat=3)], float
    )
    positions = (np.arange(SEGMENT_COUNT) + 0.5) * 2 / SEGMENT_COUNT - 1
    carriers = np.exp(-1j * np.polynomial.legendre.legval(positions, curves.T))
    return curves, (carriers * 0.97 ** np.abs(curves).sum(axis=1)[:, None]).astype(np.complex64)
