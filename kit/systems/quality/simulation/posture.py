"""Faults of posture, as smooth warps. Every film is warped a little, faulty or not."""

from collections.abc import Collection

import cv2
import numpy as np

from kit.systems.quality.simulation.chest import Chest, Lungs

# The most that is harmless, and the least and the most of the fault: in degrees for the tilt, as a
# share for the ribcage, and otherwise in widths of the chest.
WARPS = {
    "clavicle_height": (2.0, 5.0, 13.0),
    "clavicle_misalignment": (0.008, 0.04, 0.07),
    "sternoclavicular_asymmetry": (0.01, 0.06, 0.10),
    "ribcage_asymmetry": (0.04, 0.28, 0.55),
    "lung_asymmetry": (0.01, 0.075, 0.13),
}

_PLAINLY_TILTED = 5.0
_CLAVICLE_DEPTH = 0.15  # Below the apices. Lengths are in widths of the chest.
_GRID = 48  # Displacements are smooth, so they are worked out on a coarse grid.


def pose(
    chest: Chest, faults: Collection[str], random: np.random.Generator
) -> tuple[np.ndarray, Lungs, dict[str, float]]:
    """The film and its lungs, straightened and then given these faults; and each warp's amount.

    An amount has the sign of its side, and is 1 for the mildest fault.
    """
    sizes = {
        fault: random.choice((-1, 1))
        * (random.uniform(least, most) if fault in faults else random.uniform(0, harmless))
        for fault, (harmless, least, most) in WARPS.items()
    }
    keeps_own = abs(chest.tilt) > _PLAINLY_TILTED and "clavicle_height" in faults
    if keeps_own:
        sizes["clavicle_height"] = chest.tilt
    tilt, step, slide, squeeze, shift = sizes.values()

    lungs, (height, width) = chest.lungs, chest.pixels.shape
    centres = (np.arange(_GRID, dtype=np.float32) + 0.5) / _GRID
    x, y = np.meshgrid(centres * width - 0.5, centres * height - 0.5)
    origin = lungs.middle, lungs.top + _CLAVICLE_DEPTH * lungs.width
    x, y = (x - origin[0]) / lungs.width, (y - origin[1]) / lungs.width
    shown = x, y

    # Each step says where a point comes from, so they are in reverse order.
    if not keeps_own and "apex_cut_off" not in faults and random.random() < 0.35:
        # One shoulder is raised over an upright spine.
        y = y + np.tan(np.radians(1.25 * tilt)) * x * _bump(y.clip(min=0), 0.45)
    else:
        x, y = _turn(x, y, tilt)
    y = y + step * np.tanh(x / 0.05) * _bump(x, 0.22) * _bump(y, 0.13)
    x = x + slide * _bump(x, 0.17) * _bump(y, 0.15)
    outwards = x * np.sign(squeeze)
    outer = outwards.clip(0, 0.45) * _bump((outwards - 0.45).clip(min=0), 0.25)
    x = x + squeeze * outer * (0.6 + 0.4 * _bump(y - 0.35, 0.35))
    x = x + shift * _bump(x, 0.2) * _bump(y - 0.45, 0.3)
    x, y = _turn(x, y, -chest.tilt)

    moves = [
        cv2.resize(((new - old) * lungs.width).astype(np.float32), (width, height))
        for new, old in zip((x, y), shown, strict=True)
    ]
    columns = moves[0] + np.arange(width, dtype=np.float32)
    rows = moves[1] + np.arange(height, dtype=np.float32)[:, None]
    pixels = cv2.remap(chest.pixels, columns, rows, cv2.INTER_CUBIC, None, cv2.BORDER_REPLICATE)
    amounts = {fault: size / WARPS[fault][1] for fault, size in sizes.items()}
    return pixels, Lungs(cv2.remap(lungs.mask, columns, rows, cv2.INTER_NEAREST)), amounts


def _turn(x: np.ndarray, y: np.ndarray, degrees: float) -> tuple[np.ndarray, np.ndarray]:
    """Where each point was, before an anticlockwise turn about the middle of the chest."""
    cos, sin, y = np.cos(np.radians(degrees)), np.sin(np.radians(degrees)), y - 0.3
    return cos * x - sin * y, sin * x + cos * y + 0.3


def _bump(distance: np.ndarray, spread: float) -> np.ndarray:
    return np.exp(-0.5 * (distance / spread) ** 2)
