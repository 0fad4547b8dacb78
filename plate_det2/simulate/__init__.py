"""Simulated infrared images with exact labels, for trying the project without data."""

from plate_det2.simulate.cells.dataset import simulate_cells
from plate_det2.simulate.substation.dataset import simulate_substation
from plate_det2.simulate.tankhouse.frames import simulate_frames

__all__ = ["simulate_cells", "simulate_frames", "simulate_substation"]
