"""Where each simulated fault shows, for heat maps to learn from."""

from collections.abc import Collection, Mapping

import cv2
import numpy as np

from kit.datasets.studies import Box
from kit.imaging.preprocess import Region
from kit.simulation.chest import Lungs
from kit.simulation.framing import Field

_LEAST_SIDE = 0.12  # Of the film. What lies outside the film is marked at its edge.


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
