"""Division of a cell into slots of one pitch, and their similarity to a typical plate."""

from dataclasses import dataclass

import cv2
import numpy as np

from plate_det2.inspection.plates.pitch import EPSILON, BarPattern, compute_robust_weights

# Across a slot, in pitches. Its edges are excluded, since they are shared with its neighbors.
SAMPLE_OFFSETS = np.linspace(-0.33, 0.33, 8, dtype=np.float32)
MAX_FLAT_AMPLITUDE = 0.45


@dataclass(frozen=True)
class Slots:
    """Every position along the cell, margins included, at which a plate could hang.

    Attributes:
        phases: (N,) the slot centers, in pitches.
        centers: (N,) the slot centers, in pixels along the cell.
        template_similarity: (N,) about 1 for a slot with the typical profile, else about 0.
        contrast: The amplitude of the typical profile, in the image's units.
        levels: (strips, N) the mean of each strip in each slot.
        relative_amplitude: (N,) the variation within a slot over that of the typical profile.
    """

    pitch: float
    phases: np.ndarray
    centers: np.ndarray
    template_similarity: np.ndarray
    contrast: float
    levels: np.ndarray
    relative_amplitude: np.ndarray

    def __len__(self) -> int:
        return len(self.centers)

    @property
    def is_flat(self) -> np.ndarray:
        """(N,) whether a slot has almost no profile, as under an opaque cover."""
        return (self.relative_amplitude < MAX_FLAT_AMPLITUDE) & (self.template_similarity < 0.55)

    def get_index(self, x: np.ndarray) -> np.ndarray:
        """Convert positions in pixels to fractional slot indices."""
        clipped = np.clip(x, self.centers[0], self.centers[-1])
        return np.interp(x, self.centers, np.arange(len(self))) + (x - clipped) / self.pitch


def sample_strips(strips: np.ndarray, x: np.ndarray) -> np.ndarray:
    """Interpolate each strip at the pixel positions `x`, and return (strips, *x.shape)."""
    columns, rows = np.meshgrid(x.ravel() - 0.5, np.arange(len(strips)))
    maps = columns.astype(np.float32), rows.astype(np.float32)
    values = cv2.remap(strips, *maps, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
    return values.reshape(len(strips), *x.shape)


def compute_slots(
    strips: np.ndarray, bars: BarPattern, phase: float, excluded_phases: np.ndarray | None = None
) -> Slots:
    """Return slots centered on `phase`, each compared with the cell's mean slot profile.

    The slots at `excluded_phases` do not contribute to that profile.
    """
    phases = bars.get_slot_phases(phase)
    profiles = sample_strips(strips, bars.get_position(phases[:, None] + SAMPLE_OFFSETS))
    levels = profiles.mean(axis=2)
    profiles -= levels[..., None]
    # A slope mostly comes from a hot neighbor or from the end of the row.
    profiles -= (
        0.6
        * (profiles @ SAMPLE_OFFSETS)[..., None]
        * SAMPLE_OFFSETS
        / (SAMPLE_OFFSETS @ SAMPLE_OFFSETS)
    )
    energy = (profiles**2).mean(axis=2) + EPSILON
    is_included = np.ones(len(phases), bool)
    if excluded_phases is not None and len(excluded_phases):
        is_included = np.abs(phases[:, None] - excluded_phases).min(axis=1) > 0.6
        is_included |= not is_included.any()
    robust_weights = np.zeros_like(energy)
    robust_weights[:, is_included] = compute_robust_weights(energy[:, is_included])
    template = np.einsum("sj,sjk->sk", robust_weights, profiles) / robust_weights.sum(
        axis=1, keepdims=True
    )
    template_energy = (template**2).mean(axis=1, keepdims=True) + EPSILON
    projection = np.einsum("sk,sjk->sj", template, profiles) / (
        len(SAMPLE_OFFSETS) * np.sqrt(template_energy)
    )

    # Weight each strip by its template-to-total energy ratio and its template amplitude.
    energy_ratio = template_energy / np.average(
        energy, axis=1, weights=robust_weights, keepdims=True
    )
    strip_weights = energy_ratio**2 * template_energy**0.25
    sample_weights = robust_weights * strip_weights / strip_weights.sum()
    weight_sum = sample_weights.sum(axis=0) + 0.05
    template_similarity = (
        sample_weights * projection / np.sqrt(energy + 0.3 * template_energy)
    ).sum(axis=0) / weight_sum
    template_similarity /= max(np.quantile(template_similarity[is_included], 0.7), 0.3)
    contrast = abs(float(np.median((sample_weights * projection).sum(axis=0) / weight_sum)))
    relative_amplitude = np.sqrt(
        (strip_weights * energy).sum(axis=0) / (strip_weights * template_energy).sum()
    )
    return Slots(
        bars.pitch,
        phases,
        bars.get_position(phases),
        template_similarity,
        contrast,
        levels,
        relative_amplitude,
    )
