"""A film made ready for the simulator: where its lungs are, and how it already leans."""

from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

from kit.imaging.film import Film
from kit.imaging.preprocess import Preprocessing, prepare, resize
from kit.serving.anatomy import PARTS, is_in_order, shipped_segmenter

MARGIN = 0.1  # Of the short side: room around the film for what a warp moves.

_TILTS = np.arange(-16, 16.1, 1.0)
_TILT_WIDTH = 48  # The chest's width in pixels while its tilt is measured.
_BRIGHT_BAR = 200  # The grey level above which a whole row is the collimator's shadow.
_TRIMS = Preprocessing(size=32, trim_margins=True, trim_borders=True)
_LEAST_AREA = 0.02


@dataclass(frozen=True)
class Lungs:
    """Landmarks as (x, y), a row for the lung at the image's left and one for the other."""

    mask: np.ndarray

    @cached_property
    def outlines(self) -> list[np.ndarray]:
        found = (
            cv2.findContours((self.mask == side).view(np.uint8), cv2.RETR_EXTERNAL, 1)[0]
            for side in (1, 2)
        )
        return [np.concatenate(contours)[:, 0].astype(float) for contours in found]

    def furthest(self, outwards: float, down: float) -> np.ndarray:
        pairs = zip((-outwards, outwards), self.outlines, strict=True)
        return np.array([points[(points @ (x, down)).argmax()] for x, points in pairs])

    @cached_property
    def apices(self) -> np.ndarray:
        return self.furthest(0, -1)

    @cached_property
    def angles(self) -> np.ndarray:
        """The costophrenic ones."""
        return self.furthest(0.7, 1)

    @cached_property
    def domes(self) -> np.ndarray:
        """The lungs' lower edges, at their middles."""
        columns = [int((points[:, 0].min() + points[:, 0].max()) / 2) for points in self.outlines]
        pairs = zip(columns, self.outlines, strict=True)
        return np.array([(x, points[abs(points[:, 0] - x) < 2, 1].max()) for x, points in pairs])

    @cached_property
    def walls(self) -> np.ndarray:
        return self.furthest(1, 0)

    @property
    def top(self) -> float:
        return self.apices[:, 1].min()

    @property
    def height(self) -> float:
        return self.angles[:, 1].max() - self.top

    @property
    def width(self) -> float:
        return self.walls[1, 0] - self.walls[0, 0]

    @property
    def middle(self) -> float:
        return self.apices[:, 0].mean()

    @cached_property
    def balance(self) -> float:
        """The smaller lung's area over the larger's."""
        areas = [(self.mask == side).sum() for side in (1, 2)]
        return min(areas) / max(areas)


@dataclass(frozen=True)
class Chest:
    pixels: np.ndarray  # With the margin, which mirrors the film.
    lungs: Lungs
    frame: np.ndarray  # The film's own left, top, right and bottom.
    tilt: float  # Degrees, anticlockwise.

    @property
    def scale(self) -> float:
        """The pixels that stand for one pixel of a 256 px film."""
        return float((self.frame[2:] - self.frame[:2]).min()) / 256

    @cached_property
    def mirrored(self) -> "Chest":
        mask = np.array([0, 2, 1], np.uint8)[self.lungs.mask[:, ::-1]]
        return Chest(self.pixels[:, ::-1].copy(), Lungs(mask), self.frame, -self.tilt)


def find_chest(pixels: np.ndarray, side: int) -> Chest | None:
    """At `side` px on the short side. `None` unless two whole lungs are found."""
    pixels = _without_borders(pixels)
    height, width = (round(length * side / min(pixels.shape)) for length in pixels.shape)
    pixels = resize(pixels, width, height)
    mask = lung_mask(pixels)
    if not mask.any() or mask[[1, -2]].any() or mask[:, [0, -1]].any():
        return None
    margin = round(MARGIN * side)
    lungs = Lungs(np.pad(mask, margin))
    if lungs.width < side / 3 or lungs.height < side / 4 or lungs.balance < 0.3:
        return None
    pixels = np.pad(pixels, margin, "reflect")
    frame = margin + np.array([0.0, 0, width, height])
    return Chest(pixels, lungs, frame, _tilt(pixels, lungs))


def _without_borders(pixels: np.ndarray) -> np.ndarray:
    region = prepare(pixels, _TRIMS)[1]
    left, top, right, bottom = np.round(np.multiply(region, pixels.shape[::-1] * 2)).astype(int)
    pixels = pixels[top:bottom, left:right]
    exposed = np.quantile(pixels[: len(pixels) // 4], 0.1, axis=1) < _BRIGHT_BAR
    return pixels[exposed.argmax() :]


def _tilt(pixels: np.ndarray, lungs: Lungs) -> float:
    """The turn after which the shoulders and upper chest are most like their mirror image."""
    zoom = _TILT_WIDTH / lungs.width
    small = cv2.resize(pixels, None, fx=zoom, fy=zoom, interpolation=cv2.INTER_AREA)
    grey = small.astype(np.float32)
    detail = cv2.GaussianBlur(grey, (0, 0), 0.7) - cv2.GaussianBlur(grey, (0, 0), 4)
    detail = np.tanh(detail / (0.5 * detail.std() + 1e-6))  # Markers must not outweigh bones.
    centre = zoom * np.array([lungs.middle, lungs.top + 0.15 * lungs.width])
    width, height, slack = round(1.3 * _TILT_WIDTH), round(0.5 * _TILT_WIDTH), 6
    likeness = []
    for angle in _TILTS:
        matrix = cv2.getRotationMatrix2D(centre.tolist(), -angle, 1)
        matrix[:, 2] += np.array([width - 1, height - 1]) / 2 - centre
        level = cv2.warpAffine(detail, matrix, (width, height))
        mirrored = level[:, ::-1][:, slack:-slack].copy()
        likeness.append(cv2.matchTemplate(level, mirrored, cv2.TM_CCOEFF_NORMED).max())
    weights = np.exp(100 * (np.array(likeness) - max(likeness)))
    return float(weights @ _TILTS / weights.sum())


def lung_mask(pixels: np.ndarray) -> np.ndarray:
    """1 on the lung at the image's left, 2 on the other; all 0 unless there are two.

    The second includes the heart, so that it reaches down to its dome.
    """
    anatomy = shipped_segmenter().read(Film(pixels))
    mask = anatomy.mask(pixels.shape)
    areas = np.bincount(mask.ravel(), minlength=1 + len(PARTS))[1:3]
    is_chest = is_in_order(anatomy.activation_maps.transpose(2, 0, 1))
    return mask.clip(max=2) * np.uint8(is_chest and areas.min() > _LEAST_AREA * mask.size)
