"""What lies over the lungs: shoulder blades, a chin, objects and devices.

Each function gives the share of the rays that its shadow stops, pixel by pixel.
"""

import cv2
import numpy as np

from kit.systems.quality.simulation.chest import Lungs
from kit.systems.quality.simulation.objects import DEVICES, REMOVABLE, Drawing, Random

_SUBPIXEL_BITS = 4
_TRIES = 8
_LEAST_SEEN = 0.1  # Grey levels, over the square of the chest's width: about a snap's worth.


def scapulae(lungs: Lungs, random: Random) -> np.ndarray:
    """One or both, with the inner border well inside the lung."""
    shadow, width = np.zeros(lungs.mask.shape, np.float32), lungs.width
    for side in ([0], [1], [0, 1], [0, 1])[random.integers(4)]:
        inwards, wall = 1 - 2 * side, lungs.walls[side, 0]
        reach, drop = random.uniform(0.2, 0.3), random.uniform(0.42, 0.56)
        outline = np.array(
            [(-0.04, 0.1), (reach, 0.08), (reach + 0.01, 0.2), (reach - 0.04, drop - 0.1),
             (reach - 0.11, drop), (reach - 0.17, drop - 0.04), (-0.04, 0.22)]
        ) + random.normal(0, 0.01, (7, 2))  # fmt: skip
        points = outline * (inwards * width, width) + (wall, lungs.top)
        plate = cv2.fillPoly(np.zeros(shadow.shape, np.uint8), [points.astype(int)], 170)
        cv2.polylines(plate, [points[1:6].astype(int)], False, 255, max(1, round(width / 90)))
        shadow += _soften(plate / np.float32(255), width / 120) * random.uniform(0.25, 0.45)
    return shadow * _soften((lungs.mask > 0).astype(np.float32), width / 40)


def chin(lungs: Lungs, random: Random, lowered: bool = True) -> np.ndarray:
    """A head over one apex or both; or, if it is not lowered, well above them."""
    width, head = lungs.width, np.zeros(lungs.mask.shape, np.uint8)
    across, down = width * random.uniform(0.2, 0.29), width * random.uniform(0.3, 0.4)
    x = lungs.middle + width * random.uniform(-0.12, 0.12)
    y = lungs.top + width * random.uniform(*(0.05, 0.22) if lowered else (-0.25, -0.08)) - down
    shape = ((x, y), (2 * across, 2 * down), random.uniform(-20, 20))
    cv2.ellipse(head, shape, 225, -1)
    cv2.ellipse(head, shape, 255, max(1, round(width / 20)))  # The jaw.
    softness = width * random.uniform(0.006, 0.025)
    return _soften(head / np.float32(255), softness) * random.uniform(0.45, 0.9)


def foreign_object(
    lungs: Lungs, pixels: np.ndarray, exposed: np.ndarray, random: Random
) -> np.ndarray:
    """One that shows in the `exposed` part of `pixels`; all 0 if no try gives one."""
    for _ in range(_TRIES):
        shadow = _drawn(REMOVABLE[random.integers(len(REMOVABLE))], lungs, random) * exposed
        if np.vdot(shadow, 255 - pixels) > _LEAST_SEEN * lungs.width**2:
            return shadow
    return np.zeros_like(pixels)


def device(lungs: Lungs, random: Random) -> np.ndarray:
    return _drawn(DEVICES[random.integers(len(DEVICES))], lungs, random)


def _drawn(drawing: Drawing, lungs: Lungs, random: Random) -> np.ndarray:
    origin, canvas = np.array([lungs.middle, lungs.top]), np.zeros(lungs.mask.shape, np.uint8)
    place = 4 * random.choice(np.argwhere(lungs.mask[::4, ::4] > 0))[::-1]
    for points, thickness in drawing((place - origin) / lungs.width, random):
        exact = (points * lungs.width + origin) * 2**_SUBPIXEL_BITS
        pen = max(1, int(thickness * lungs.width))
        cv2.polylines(canvas, [exact.astype(int)], False, 255, pen, cv2.LINE_AA, _SUBPIXEL_BITS)
    return _soften(canvas / np.float32(255), lungs.width / 400) * random.uniform(0.35, 1.0)


def _soften(shadow: np.ndarray, spread: float) -> np.ndarray:
    return cv2.GaussianBlur(shadow, (0, 0), spread)
