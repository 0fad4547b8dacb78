"""A small simulated daylight scene of poles against a clear sky, with a known mask for each."""

import cv2
import numpy as np

from plate_det2.structures.detections import Detections

POLE_CELSIUS, SKY_CELSIUS = 20, -25
POLE_CENTERS = (25, 65, 105)


def make_scene(pole_rises=(0, 0, 0), scale=1):
    """Return (120, 160) Celsius times `scale`, and the detections of its 10 pixel wide poles."""
    celsius = np.full((120, 160), SKY_CELSIUS, np.float32)
    celsius[105:] = POLE_CELSIUS - 2
    celsius[12, :] = -5  # A conductor narrower than a pixel, and a clamp on it.
    celsius[11:14, 139:143] = POLE_CELSIUS
    masks = np.zeros((len(pole_rises), 120, 160), bool)
    for mask, x, rise in zip(masks, POLE_CENTERS, pole_rises, strict=False):
        celsius[100:105, x - 5 : x + 5] = POLE_CELSIUS
        mask[20:100, x - 5 : x + 5] = True
        celsius[mask] = POLE_CELSIUS + rise
    celsius = cv2.GaussianBlur(celsius.repeat(scale, 0).repeat(scale, 1), (0, 0), 0.6 * scale)
    celsius += np.random.default_rng(0).normal(0, 0.03, celsius.shape).astype(np.float32)
    boxes = np.array([[x - 5, 20, x + 5, 100] for x in POLE_CENTERS[: len(masks)]], np.float32)
    scores, labels = np.full(len(masks), 0.9, np.float32), np.array(["breaker"] * len(masks))
    masks = masks.repeat(scale, 1).repeat(scale, 2)
    return celsius, Detections(boxes * scale, scores, labels, scores[:, None], masks)


def add_joint(celsius, x, y, rise, width=3):
    """Add a Gaussian of full width `width` at half maximum, in place. Returns `celsius`."""
    ys, xs = np.indices(celsius.shape)
    celsius += rise * 0.5 ** (((xs - x) ** 2 + (ys - y) ** 2) / (width / 2) ** 2)
    return celsius


def add_sun(celsius, x, y):
    """Add a source that the sensor clips at 237 C, in place. Returns `celsius`."""
    return np.minimum(add_joint(celsius, x, y, 900), 237, out=celsius)
