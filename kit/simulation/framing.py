"""The exposed field. Its faults are measured from the lungs, whatever was asked for."""

from collections.abc import Collection
from typing import NamedTuple

import cv2
import numpy as np

from kit.simulation.chest import Lungs

FRAMING_FAULTS = ("apex_cut_off", "little_headroom", "diaphragm_cut_off", "costophrenic_cut_off")

CUT_OFF, INSIDE = 0.1, 0.02  # In heights of the lungs.
# From the apices to the edge, in widths of the chest: about 3 and 4.3 cm in an adult.
LITTLE_HEADROOM, ENOUGH_HEADROOM = 0.1, 0.145

_TOP, _BOTTOM = 1, 3


class Field(NamedTuple):
    """A crop, and a collimator that is turned against it and may hide its corners."""

    box: np.ndarray  # Left, top, right and bottom.
    turn: float = 0.0

    def margins(self, points: np.ndarray) -> np.ndarray:
        """How far inside the left, top, right and bottom edges each point is."""
        both = np.array([points, cv2.transform(points[None], self._rotation(self.turn))[0]])
        return np.concatenate([both - self.box[:2], self.box[2:] - both], axis=-1).min(axis=0)

    def crop(self, pixels: np.ndarray, shade: int) -> np.ndarray:
        left, top, right, bottom = self.box.round().astype(int)
        if self.turn:
            corners = np.array([[(left, top), (right, top), (right, bottom), (left, bottom)]])
            corners = cv2.transform(corners.astype(float), self._rotation(-self.turn))
            exposed = cv2.fillPoly(np.zeros_like(pixels), [corners[0].round().astype(int)], 1)
            pixels = np.where(exposed, pixels, np.uint8(shade))
        return pixels[top:bottom, left:right]

    def _rotation(self, degrees: float) -> np.ndarray:
        return cv2.getRotationMatrix2D(((self.box[:2] + self.box[2:]) / 2).tolist(), degrees, 1)


def choose_field(
    lungs: Lungs, frame: np.ndarray, faults: Collection[str], random: np.random.Generator
) -> Field:
    """A field inside `frame`. Edges that have no fault are cropped too, harmlessly."""
    height, width, lowest = lungs.height, lungs.width, lungs.angles[:, 1].max()
    tightest = [
        lungs.walls[0, 0] - 0.03 * width,
        lungs.top - ENOUGH_HEADROOM * width - 1,
        lungs.walls[1, 0] + 0.03 * width,
        lowest + 0.04 * height,
    ]
    room = ((tightest - frame) * (1, 1, -1, -1)).clip(min=0) * (1, 1, -1, -1)
    box = frame + room * random.random(4) * (random.random(4) < 0.6)
    if "apex_cut_off" in faults:
        box[_TOP] = lungs.top + height * (CUT_OFF + 0.25 * random.random() ** 1.5) + 1
    elif "little_headroom" in faults:
        box[_TOP] = lungs.top - random.uniform(0.02, LITTLE_HEADROOM) * width + 1
    if "diaphragm_cut_off" in faults:
        above_dome = lungs.domes[:, 1].max() - random.uniform(0.04, 0.25) * height
        box[_BOTTOM] = min(above_dome, lowest - CUT_OFF * height - 1)
    elif "costophrenic_cut_off" in faults:
        side, depth = random.integers(2), height * (CUT_OFF + 0.1 * random.random()) + 1
        if random.random() < 0.4:
            box[_BOTTOM] = lowest - CUT_OFF * height - 1
        else:
            box[2 * side] = lungs.angles[side, 0] + (-depth if side else depth)
    box = box.clip(np.tile(frame[:2], 2), np.tile(frame[2:], 2))
    return Field(box, random.uniform(-12, 12) if random.random() < 0.3 else 0.0)


def framing_labels(lungs: Lungs, field: Field) -> dict[str, float]:
    """1, 0, or NaN between what is plainly faulty and what is plainly sound."""
    above = field.margins(lungs.apices)[:, _TOP].min()
    below = field.margins(lungs.domes)[:, _BOTTOM].min()
    beside = field.margins(lungs.angles).min()
    return {
        "apex_cut_off": _band(above / lungs.height, -CUT_OFF, INSIDE),
        "little_headroom": _band(above / lungs.width, LITTLE_HEADROOM, ENOUGH_HEADROOM),
        "diaphragm_cut_off": _band(below / lungs.height, -0.03, 0.06),
        "costophrenic_cut_off": _band(beside / lungs.height, -CUT_OFF, INSIDE),
    }


def _band(margin: float, faulty: float, sound: float) -> float:
    return 1.0 if margin <= faulty else 0.0 if margin >= sound else np.nan
