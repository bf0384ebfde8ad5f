"""Finds the lungs, so that the simulator's crops and shadows follow the anatomy."""

from functools import cache
from pathlib import Path

import cv2
import numpy as np

from kit.imaging.preprocess import Preprocessing, prepare, to_input
from kit.serving.runner import Runner

GRAPH = Path(__file__).with_name("lungs.tflite")
STEPS = Preprocessing(size=96, clahe_clip=2.0, clahe_tiles=4)

_LEAST_AREA = 0.02


def lung_mask(pixels: np.ndarray) -> np.ndarray:
    """1 on the lung at the image's left, 2 on the other; all 0 unless there are two."""
    (logits,) = _segmenter()(to_input(prepare(pixels, STEPS)[0])).values()
    logits = cv2.resize(logits, pixels.shape[::-1], interpolation=cv2.INTER_LINEAR)
    mask = np.zeros(pixels.shape, np.uint8)
    for side in (1, 2):
        count, parts, facts, _ = cv2.connectedComponentsWithStats(
            (logits.argmax(axis=-1) == side).astype(np.uint8)
        )
        areas = facts[1:count, cv2.CC_STAT_AREA]
        if areas.max(initial=0) < _LEAST_AREA * pixels.size:
            return np.zeros_like(mask)
        mask[parts == 1 + areas.argmax()] = side
    return mask


@cache
def _segmenter() -> Runner:
    return Runner(GRAPH.read_bytes())
