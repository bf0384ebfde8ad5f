"""Grey film → network input. Training and serving both call these functions."""

from typing import NamedTuple

import cv2
import numpy as np
from pydantic import BaseModel, ConfigDict

from kit.imaging.film import MODEL_SIDE, Film, shrink
from kit.imaging.margins import find_radiograph, within_black_borders

_CLIPPED_SHARE = 0.005


class Preprocessing(BaseModel):
    """What is done to a film before a network sees it. Stored in the bundle."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    size: int = 224
    trim_margins: bool = False  # Of a figure, a scan or a screenshot.
    trim_borders: bool = False  # The film's own, which are black.
    equalise: bool = False
    invert: bool = False  # So that air is white.
    clahe_clip: float = 0.0
    clahe_tiles: int = 8

    @property
    def least_side(self) -> int:
        """How far a film may be reduced as it is decoded."""
        return max(MODEL_SIDE, self.size)

    def suits(self, other: "Preprocessing") -> bool:
        """Whether a network that expects `other` can take these images. Few films have margins."""
        return self.model_copy(update={"trim_margins": other.trim_margins}) == other


class Region(NamedTuple):
    """A rectangle, in fractions of the film's width and height."""

    left: float = 0.0
    top: float = 0.0
    right: float = 1.0
    bottom: float = 1.0


def prepare(pixels: np.ndarray, steps: Preprocessing) -> tuple[np.ndarray, Region]:
    """The square 8-bit image for the network, and the part of the film that it shows."""
    pixels, region = trim(Film(pixels), steps)
    return to_square(pixels, steps), region


def trim(film: Film, steps: Preprocessing) -> tuple[np.ndarray, Region]:
    """The first half of `prepare`, which models of any size can share."""

    def cut() -> tuple[np.ndarray, Region]:
        pixels = shrink(film.pixels, steps.least_side)
        (height, width), top, left = pixels.shape, 0, 0
        for find in finders:
            box = find(pixels)
            pixels, top, left = pixels[box.slices], top + box.top, left + box.left
        bottom, right = top + pixels.shape[0], left + pixels.shape[1]
        return pixels, Region(left / width, top / height, right / width, bottom / height)

    trims = {find_radiograph: steps.trim_margins, within_black_borders: steps.trim_borders}
    finders = tuple(filter(trims.get, trims))
    return film.once((steps.least_side, finders), cut)


def to_square(pixels: np.ndarray, steps: Preprocessing) -> np.ndarray:
    """The second half of `prepare`."""
    image = _stretch(resize(pixels, steps.size, steps.size))
    if steps.equalise:
        image = cv2.equalizeHist(image)
    if steps.invert:
        image = 255 - image
    if steps.clahe_clip:
        tiles = (steps.clahe_tiles, steps.clahe_tiles)
        image = cv2.createCLAHE(steps.clahe_clip, tiles).apply(image)
    return image


def to_input(images: np.ndarray) -> np.ndarray:
    """8-bit images as floats in [-1, 1], with a channel axis."""
    return images[..., None].astype(np.float32) / 127.5 - 1


def resize(pixels: np.ndarray, width: int, height: int) -> np.ndarray:
    shrinking = width * height < pixels.shape[0] * pixels.shape[1]
    method = cv2.INTER_AREA if shrinking else cv2.INTER_LINEAR
    return cv2.resize(pixels, (width, height), interpolation=method)


def _stretch(image: np.ndarray) -> np.ndarray:
    """Fill the grey range, ignoring the few extreme pixels of markers and metal."""
    shares = np.bincount(image.ravel(), minlength=256).cumsum() / image.size
    low, high = np.searchsorted(shares, [_CLIPPED_SHARE, 1 - _CLIPPED_SHARE])
    if high <= low:
        return image
    levels = (np.arange(256) - low) * 255 / (high - low)
    return cv2.LUT(image, levels.clip(0, 255).round().astype(np.uint8))
