"""One film → a copy with faults, and its labels."""

from collections.abc import Collection
from typing import NamedTuple

import cv2
import numpy as np

from kit.datasets.studies import Box
from kit.imaging.preprocess import resize
from kit.systems.quality.simulation import exposure, shadows
from kit.systems.quality.simulation.chest import Chest
from kit.systems.quality.simulation.framing import choose_field, fault_boxes, framing_labels
from kit.systems.quality.simulation.posture import pose

# How often each is asked for. Deep cuts bring the milder ones with them.
RATES = {
    "scapula_overlap": 0.15,
    "clavicle_misalignment": 0.18,
    "clavicle_height": 0.2,
    "sternoclavicular_asymmetry": 0.18,
    "apex_unclear": 0.14,
    "apex_cut_off": 0.13,
    "little_headroom": 0.1,
    "diaphragm_cut_off": 0.12,
    "costophrenic_cut_off": 0.13,
    "ribcage_asymmetry": 0.14,
    "lung_asymmetry": 0.15,
    "foreign_object": 0.25,
    "motion_blur": 0.18,
}
FAULTS = tuple(RATES)

_SOUND_SHARE, _MIRRORED_SHARE = 0.12, 0.25
_DEVICE_SHARE, _RAISED_CHIN_SHARE = 0.12, 0.1
_AT_THE_APICES = {"clavicle_misalignment", "sternoclavicular_asymmetry", "apex_unclear"}
_EVEN_LUNGS = 0.55  # With a lower balance, the film may have an asymmetry of its own.


class Copy(NamedTuple):
    pixels: np.ndarray
    labels: dict[str, float]  # 1, 0, or NaN for unknown.
    amounts: dict[str, float]  # Of each warp.
    boxes: tuple[Box, ...]


def draw_faults(random: np.random.Generator) -> set[str]:
    if random.random() < _SOUND_SHARE:
        return set()
    faults = {fault for fault, rate in RATES.items() if random.random() < rate}
    if "ribcage_asymmetry" in faults:
        faults.discard("lung_asymmetry")  # One could undo the other.
    return faults - _AT_THE_APICES if "apex_cut_off" in faults else faults


def add_faults(
    chest: Chest, faults: Collection[str], random: np.random.Generator, bedside: bool = False
) -> Copy:
    """A sound copy takes the same steps as a faulty one."""
    chest = chest.mirrored if random.random() < _MIRRORED_SHARE else chest
    # Most bedside films have the scapulae over the lungs already.
    unknown = {"scapula_overlap"} if bedside else set()
    faults = set(faults) - unknown
    posed, lungs, amounts = pose(chest, faults, random)
    field = choose_field(lungs, chest.frame, faults, random)
    pixels, tissue = posed.astype(np.float32), float(np.quantile(posed[::4, ::4], 0.97))
    cast = {}
    for fault, draw in (("scapula_overlap", shadows.scapulae), ("apex_unclear", shadows.chin)):
        if fault in faults:
            cast[fault] = draw(lungs, random)
            pixels = _shaded(pixels, cast[fault], tissue)
    if "apex_unclear" not in faults and random.random() < _RAISED_CHIN_SHARE:
        pixels = _shaded(pixels, shadows.chin(lungs, random, lowered=False), tissue)
    if random.random() < _DEVICE_SHARE:
        pixels = _shaded(pixels, shadows.device(lungs, random))
    if "foreign_object" in faults:
        shadow = shadows.foreign_object(lungs, pixels, field.exposed(pixels.shape), random)
        if shadow.any():
            cast["foreign_object"], pixels = shadow, _shaded(pixels, shadow)
        else:
            faults.remove("foreign_object")
    if "motion_blur" in faults:
        pixels = exposure.motion_blur(pixels, chest.scale, random)
    developed = exposure.develop(pixels, chest.scale, random)
    film = field.crop(developed, shade=random.choice((0, 0, 20, 245)))

    labels = {fault: float(fault in faults) for fault in FAULTS} | framing_labels(lungs, field)
    if "clavicle_height" in faults:
        unknown.add("clavicle_misalignment")
    if "ribcage_asymmetry" in faults:
        unknown.add("lung_asymmetry")
    if chest.lungs.balance < _EVEN_LUNGS:
        unknown |= {"lung_asymmetry", "ribcage_asymmetry"}
    labels |= dict.fromkeys(unknown - faults, np.nan)
    present = [fault for fault in FAULTS if labels[fault] == 1]
    return Copy(film, labels, amounts, fault_boxes(present, lungs, field, amounts, cast))


def vary(pixels: np.ndarray, side: int, random: np.random.Generator) -> np.ndarray:
    """A copy that keeps a labelled film's own faults, at `side` px on the short side.

    It is turned by up to 2°, and loses up to 3% at each edge but the top, where earrings hang.
    """
    zoom = side / min(pixels.shape)
    pixels = resize(pixels, *(round(length * zoom) for length in pixels.shape[::-1]))
    height, width = pixels.shape
    turn = cv2.getRotationMatrix2D((width / 2, 0), random.uniform(-2, 2), 1)
    pixels = cv2.warpAffine(
        pixels, turn, (width, height), None, cv2.INTER_CUBIC, cv2.BORDER_REFLECT
    )
    left, right, bottom = (random.uniform(0, 0.03, 3) * side).astype(int)
    pixels = pixels[: height - bottom, left : width - right]
    pixels = pixels[:, ::-1] if random.random() < _MIRRORED_SHARE else pixels
    return exposure.develop(pixels.astype(np.float32), side / 256, random)


def _shaded(pixels: np.ndarray, shadow: np.ndarray, white: float = 255) -> np.ndarray:
    return pixels + (white - pixels).clip(min=0) * shadow
