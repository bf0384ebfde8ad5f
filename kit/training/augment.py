"""Random augmentations of a film. Number 0 is the film itself; each other is fixed by its seed."""

from typing import NamedTuple

import cv2
import numpy as np

from kit.imaging.preprocess import Region, resize
from kit.training.settings import Settings

MILD_AUGMENTATION = {
    "rotation": 3,
    "zoom": 0.03,
    "shift": 0.02,
    "gamma": 0.1,
    "contrast": 0.1,
    "flip": False,
}
NO_AUGMENTATION = dict.fromkeys(MILD_AUGMENTATION, 0) | {"flip": False}
AUGMENTATION_SETTINGS = (*MILD_AUGMENTATION, "elastic", "shrink", "compression")

_LEVELS = np.arange(256) / 255
_BRIGHTNESS_PER_CONTRAST = 0.3
_ELASTIC_KNOTS = 5


class Augmentation(NamedTuple):
    warp: np.ndarray  # 2 × 3, between fractions of the image.
    tones: np.ndarray  # The new value of each grey level.
    bends: np.ndarray | None = None  # A coarse grid of displacements, in fractions.
    detail: float = 1.0  # The share of its side that the image is shrunk to, and enlarged from.
    jpeg_quality: int = 100  # At 100 it is not compressed.

    def apply(self, image: np.ndarray) -> np.ndarray:
        side = len(image)
        if (small := max(1, round(side * self.detail))) < side:
            image = resize(resize(image, small, small), side, side)
        in_pixels = self.warp * (1, 1, side)
        in_pixels[:, 2] += self.warp[:, :2].sum(axis=1) / 2 - 0.5  # OpenCV counts pixel centres.
        image = cv2.warpAffine(image, in_pixels, (side, side))
        if self.bends is not None:
            moves = side * cv2.resize(self.bends, (side, side), interpolation=cv2.INTER_CUBIC)
            places = np.indices((side, side), np.float32).T + moves
            image = cv2.remap(image, places[..., 0], places[..., 1], cv2.INTER_LINEAR)
        if self.jpeg_quality < 100:
            _, stream = cv2.imencode(".jpg", image, (cv2.IMWRITE_JPEG_QUALITY, self.jpeg_quality))
            image = np.asarray(cv2.imdecode(stream, cv2.IMREAD_GRAYSCALE))
        return cv2.LUT(image, self.tones)

    def from_film(self, region: Region) -> np.ndarray:
        """The warp from the original film, of which the prepared image shows `region`."""
        width, height = region.right - region.left, region.bottom - region.top
        crop = [[1 / width, 0, -region.left / width], [0, 1 / height, -region.top / height]]
        return self.warp @ np.array([*crop, [0, 0, 1]])


def sample_augmentation(settings: Settings, row: int, number: int) -> Augmentation:
    if number == 0:
        return Augmentation(np.eye(2, 3), np.arange(256, dtype=np.uint8))
    random = np.random.default_rng([settings.seed, row, number])

    def within(limit: float) -> float:
        return random.uniform(-limit, limit)

    # Zooming in more often than out keeps most images free of empty corners.
    zoom = np.exp(within(settings.zoom) + 0.4 * settings.zoom)
    warp = np.asarray(cv2.getRotationMatrix2D((0.5, 0.5), within(settings.rotation), zoom), float)
    warp[:, 2] += within(settings.shift), within(settings.shift)
    if settings.flip and (row + number) % 2:
        warp[0] = (0, 0, 1) - warp[0]
    tones = (_LEVELS ** np.exp(within(settings.gamma)) - 0.5) * np.exp(within(settings.contrast))
    tones += 0.5 + within(_BRIGHTNESS_PER_CONTRAST * settings.contrast)
    levels = (tones.clip(0, 1) * 255).round().astype(np.uint8)
    bends = None
    if settings.elastic:
        knots = random.uniform(-1, 1, (_ELASTIC_KNOTS, _ELASTIC_KNOTS, 2))
        bends = (knots * settings.elastic).astype(np.float32)
    # A quarter of the images keep all their detail, and a quarter lose the most.
    detail = 1 - settings.shrink * np.clip(0.5 + within(1), 0, 1)
    quality = round(100 * (1 - settings.compression * max(0, within(1))))  # Half are compressed.
    return Augmentation(warp, levels, bends, detail, quality)
