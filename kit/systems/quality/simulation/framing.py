"""The exposed field, its faults as measured from the lungs, and where each fault shows in it."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import cv2
import numpy as np

from kit.datasets.studies import Box
from kit.imaging.preprocess import Region
from kit.systems.quality.simulation.chest import Lungs

FRAMING_FAULTS = ("apex_cut_off", "little_headroom", "diaphragm_cut_off", "costophrenic_cut_off")

CUT_OFF, INSIDE = 0.1, 0.02  # In heights of the lungs.
# From the apices to the edge, in widths of the chest: about 3 and 4.3 cm in an adult.
LITTLE_HEADROOM, ENOUGH_HEADROOM = 0.1, 0.145

_TOP, _BOTTOM = 1, 3
_LEAST_SIDE = 0.12  # Of the film. What lies outside the film is marked at its edge.


class Field(NamedTuple):
    """A crop, and a collimator that is turned against it and may hide its corners."""

    box: np.ndarray  # Left, top, right and bottom.
    turn: float = 0.0

    def margins(self, points: np.ndarray) -> np.ndarray:
        """How far inside the left, top, right and bottom edges each point is."""
        both = np.array([points, cv2.transform(points[None], self._rotation(self.turn))[0]])
        return np.concatenate([both - self.box[:2], self.box[2:] - both], axis=-1).min(axis=0)

    def exposed(self, shape: tuple[int, ...]) -> np.ndarray:
        """1 where the rays fall, in a film of that shape."""
        left, top, right, bottom = self.box.round().astype(int)
        corners = np.array([[(left, top), (right, top), (right, bottom), (left, bottom)]], float)
        corners = cv2.transform(corners, self._rotation(-self.turn))[0].round().astype(int)
        inside = cv2.fillPoly(np.zeros(shape, np.uint8), [corners], 1)
        inside[:top] = inside[bottom:] = inside[:, :left] = inside[:, right:] = 0
        return inside

    def crop(self, pixels: np.ndarray, shade: int) -> np.ndarray:
        left, top, right, bottom = self.box.round().astype(int)
        return np.where(self.exposed(pixels.shape), pixels, np.uint8(shade))[top:bottom, left:right]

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


def fault_boxes(
    faults: Collection[str],
    lungs: Lungs,
    field: Field,
    amounts: Mapping[str, float],
    shadows: Mapping[str, np.ndarray],
) -> tuple[Box, ...]:
    def at(left: float, top: float, right: float, bottom: float) -> np.ndarray:
        """From widths of the chest, counted from the point between the apices."""
        return np.array([(left, top), (right, bottom)]) * lungs.width + (lungs.middle, lungs.top)

    narrowed = np.sign(amounts["ribcage_asymmetry"])
    cut_angle = lungs.angles[field.margins(lungs.angles).min(axis=1).argmin()]
    places = {
        "clavicle_misalignment": [at(-0.25, 0.05, 0.25, 0.25)],
        "clavicle_height": [at(-0.5, 0, -0.2, 0.2), at(0.2, 0, 0.5, 0.2)],
        "sternoclavicular_asymmetry": [at(-0.15, 0.05, 0.15, 0.25)],
        "apex_cut_off": [at(-0.3, -0.1, -0.08, 0), at(0.08, -0.1, 0.3, 0)],
        "little_headroom": [at(-0.45, -0.2, 0.45, 0)],
        "diaphragm_cut_off": [np.array([lungs.domes.min(axis=0), lungs.domes.max(axis=0)])],
        "costophrenic_cut_off": [np.array([cut_angle, cut_angle])],
        "ribcage_asymmetry": [at(0.25 * narrowed, 0.15, 0.5 * narrowed, 0.65)],
        "lung_asymmetry": [at(-0.3, 0.35, 0.3, 0.7)],
        "motion_blur": [at(-0.45, 0.1, 0.45, 0.7)],
    } | {fault: _outlines(shadow) for fault, shadow in shadows.items()}
    return tuple(Box(fault, _on_film(place, field)) for fault in faults for place in places[fault])


def _outlines(shadow: np.ndarray) -> list[np.ndarray]:
    parts = cv2.findContours((shadow > shadow.max() / 3).view(np.uint8), cv2.RETR_EXTERNAL, 1)[0]
    return [part[:, 0] for part in parts]


def _on_film(points: np.ndarray, field: Field) -> Region:
    shares = (points - field.box[:2]) / (field.box[2:] - field.box[:2])
    start = (shares.min(axis=0) - 0.02).clip(0, 1 - _LEAST_SIDE)
    end = (shares.max(axis=0) + 0.02).clip(start + _LEAST_SIDE, 1)
    return Region(*np.r_[start, end].round(3).tolist())
