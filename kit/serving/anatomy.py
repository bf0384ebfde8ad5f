"""Marks the lungs and the heart, and measures the cardiothoracic ratio, without TensorFlow.

The network sees the film twice: whole, to find the chest, and then the chest alone. So the ratio
depends neither on what lies around the chest, nor on the picture's size or proportions.
"""

from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import cv2
import numpy as np

from kit.datasets.inputs import Input
from kit.datasets.patient import NOTHING_KNOWN, Patient
from kit.errors import KitError
from kit.files import PathLike
from kit.imaging.film import Film, shrink
from kit.imaging.preprocess import Region, resize, to_input, to_square, trim
from kit.serving.bundle import SHIPPED_PREFIX
from kit.serving.predictor import Cells, Predictor, Reading

PARTS = ("right_lung", "left_lung", "heart")  # The patient's. A mask numbers them from 1.
GRAPH = "segmenter"
PADDING = 0.1  # Around the chest in the second pass, in shares of its width and height.
LIMIT = 0.5  # The usual one, for an adult's upright PA film.

IMPLAUSIBLE = "the outlines of the lungs and the heart are implausible"
_AP = "An AP film magnifies the heart, so its cardiothoracic ratio is not judged."
MIRRORED = "The heart points to the patient's right: the film may be mirrored."
_ADULT = 18
_SIDES = ("right", "left")

# Chosen on validation films, which `docs/anatomy.md` names. Lengths are shares of the chest's.
_HEART_LEVEL, _LUNG_LEVEL = 0.5, 0.4  # A costophrenic angle is narrower than a cell.
_LEAST_CERTAINTY, _SURE = 0.9, 0.93  # A part's mean probability within its outline.
_RATIOS = (0.25, 0.9)
_LEAST_LUNG_SHARE = 0.2  # Of both lungs' area.
_LONGEST_CUT = 0.22
_LEAST_CONTRAST = 0.15 * 255  # Across a border that can be seen, in the equalised image.
_MOST_UNSEEN, _MOST_BLUR, _MOST_RISE = 0.2, 0.1, 0.25
_LEAST_LEAN = 0.05  # Of the heart to the patient's right.
_LEAST_AREA = 0.3  # Of the picture. A smaller chest may be the top of an abdominal film.
_MORE_PASSES, _SETTLED = 3, 0.08

_COLOURS = ((80, 200, 255), (80, 200, 255), (255, 120, 110))
_LINE_COLOURS = ((255, 220, 60), (120, 240, 130))


class Line(NamedTuple):
    """A horizontal line, in fractions of the film's width and height."""

    left: float
    right: float
    y: float

    @property
    def width(self) -> float:
        return self.right - self.left


@dataclass(frozen=True, kw_only=True)
class Anatomy(Reading):
    """Its labels are the parts. `activation_maps` are their probabilities within `region`, and
    `probabilities` the mean of each within its outline.
    """

    activation_maps: np.ndarray
    cause: str  # Why there is no ratio, or empty.
    lines: tuple[Line, ...]  # Across the heart and across the lungs, if there is a ratio.
    fills_the_film: bool
    view: str
    age: float | None

    @property
    def ratio(self) -> float | None:
        return round(self.lines[0].width / self.lines[1].width, 4) if self.lines else None

    @property
    def midline(self) -> float | None:
        """Between the tops of the lungs, as a fraction of the film's width, if both are found.

        An effusion or a large heart moves their lower parts.
        """
        if not is_in_order(self.activation_maps.transpose(2, 0, 1)):
            return None
        lungs = self.activation_maps[..., :2]
        upper = (lungs * np.linspace(1, 0.1, len(lungs))[:, None, None] ** 4).sum(axis=0)
        centres = (np.arange(len(upper)) + 0.5) @ upper / upper.sum(axis=0) / len(upper)
        return float(np.interp(centres.mean(), (0, 1), (self.region.left, self.region.right)))

    @property
    def is_surely_a_chest(self) -> bool:
        """An upright frontal one, so that it needs no gate."""
        return bool(self.lines and self.fills_the_film and self.probabilities.min() > _SURE)

    @property
    def is_above_limit(self) -> bool | None:
        """`None` unless the film is known to be PA, and not known to be a child's."""
        is_child = self.age is not None and self.age < _ADULT
        if self.ratio is None or self.view != "PA" or is_child:
            return None
        return round(self.ratio, 2) > LIMIT  # As it is shown.

    @property
    def cautions(self) -> list[str]:
        if not self.lines:
            return [f"No cardiothoracic ratio: {self.cause}."]
        heart, lungs = self.lines
        lean = (lungs.left + lungs.right - heart.left - heart.right) / 2 / lungs.width
        return [_AP] * (self.view == "AP") + [MIRRORED] * (lean > _LEAST_LEAN)

    def mask(self, shape: tuple[int, ...]) -> np.ndarray:
        """The whole film at that height and width: 0, or the number of a part."""
        mask = np.zeros(shape, np.uint8)
        seen = mask[_slices(self.region, shape)]
        if seen.size:
            maps = self.activation_maps
            cells = np.dstack([1 - maps.sum(axis=-1), maps]).clip(0, 1) * 255
            best, *parts = (
                cv2.resize(plane, seen.shape[::-1], interpolation=cv2.INTER_CUBIC)
                for plane in cv2.split(cells.round().astype(np.uint8))
            )
            for number, part in enumerate(parts, start=1):  # Many times faster than `argmax`.
                np.maximum(seen, (part > best).view(np.uint8) * np.uint8(number), out=seen)
                best = np.maximum(best, part)
        return mask

    def overlay(self, film: Film, side: int = 640, pixels: np.ndarray | None = None) -> np.ndarray:
        """The film as RGB in its true proportions, with the outlines and the measured lines.

        `pixels` are another picture of that film to draw on, such as one with a heat map.
        """
        shape = np.multiply(film.pixels.shape, (film.pixel_aspect, 1))
        height, width = (max(1, round(length)) for length in shape * side / shape.max())
        shown = resize(film.pixels if pixels is None else pixels, width, height)
        shown = shown if shown.ndim == 3 else cv2.cvtColor(shown, cv2.COLOR_GRAY2RGB)
        mask, tick, thickness = self.mask((height, width)), side // 60, max(1, side // 320)
        for number, colour in enumerate(_COLOURS, start=1):
            part = (mask == number).astype(np.uint8)
            outlines, _ = cv2.findContours(part, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)
            smooth = [cv2.approxPolyDP(outline, 0.8, True) for outline in outlines]
            cv2.polylines(shown, smooth, True, colour, thickness, cv2.LINE_AA)
        for line, colour in zip(self.lines, _LINE_COLOURS, strict=False):
            left, right, y = np.multiply(line, (width, width, height)).astype(int)
            ends = [[(x, y - tick), (x, y + tick)] for x in (left, right)]
            strokes = np.array([[(left, y), (right, y)], *ends], np.int32)
            cv2.polylines(shown, list(strokes), False, colour, thickness)
        return shown


class Segmenter(Predictor):
    gives_masks = True

    def __init__(self, model: PathLike = f"{SHIPPED_PREFIX}anatomy") -> None:
        super().__init__(model)
        if GRAPH not in self.manifest.graphs:
            raise KitError(f"{model} is a {self.manifest.system} model; this needs an anatomy one")
        self.encoder, self.labels = self, list(PARTS)
        self._checksum = self.manifest.checksums[self.manifest.graphs[GRAPH].file]
        self._graph, self._steps = self.bundle.graph(GRAPH), self.manifest.preprocessing

    @property
    def columns(self) -> list[str]:
        return ["ctr"]

    def predict(self, film: Film, given: Input) -> tuple[Reading, Cells]:
        anatomy = self.read(film, given.patient)
        return anatomy, {"ctr": anatomy.ratio, "cautions": "|".join(anatomy.cautions)}

    def read(self, film: Film, patient: Patient = NOTHING_KNOWN) -> Anatomy:
        """What `patient` leaves open is taken from the film's header."""
        anatomy = film.once((self._checksum, self._steps), lambda: self._outline(film))
        known = patient.or_from_header(film)
        age = 0 if known.age is None and film.may_be_infant else known.age
        return replace(anatomy, view=known.view, age=age)

    def _outline(self, film: Film) -> Anatomy:
        pixels, exposed = trim(film, self._steps)
        region, (image, planes) = exposed, self._forward(pixels)
        for done in range(_MORE_PASSES):
            chest = _around_chest(planes, region, exposed, film.pixels.shape)
            # One more is usually enough, but a small chest is at first found only roughly.
            if chest is None or (done and _is_near(chest, region)):
                break
            pixels = film.pixels[_slices(chest, film.pixels.shape)]
            region, (image, planes) = chest, self._forward(pixels)
        certainty = np.array([cv2.mean(plane, _binary(plane))[0] for plane in planes])
        is_chest = certainty.all() and certainty.max() > _SURE and is_in_order(planes)
        lines = _lines(planes, region) if is_chest else ()
        cause = _why_no_ratio(planes, certainty, lines, image) if lines else IMPLAUSIBLE
        none = np.empty(0, np.float32)
        return Anatomy(
            self.labels,
            logits=none,
            probabilities=certainty,
            calls=[""] * len(PARTS),
            features=none,
            region=region,
            activation_maps=planes.transpose(1, 2, 0),
            fills_the_film=_area(region) > _LEAST_AREA * _area(exposed),
            cause=cause,
            lines=() if cause else lines,
            view="",
            age=None,
        )

    def _forward(self, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The network's image, and a plane a part."""
        image = to_square(shrink(pixels, 2 * self._steps.size), self._steps)
        cells = self._graph(to_input(image))["probabilities"]
        return image, np.array([_largest_piece(plane) for plane in cv2.split(cells)[1:]])


@cache
def shipped_segmenter() -> Segmenter:
    return Segmenter()


def is_in_order(planes: np.ndarray) -> bool:
    """Whether all three parts are there, with the heart between the lungs and lower than they."""
    moments = [cv2.moments(plane) for plane in planes]
    if not all(m["m00"] for m in moments):
        return False
    x, y = (np.array([m[name] / m["m00"] for m in moments]) for name in ("m10", "m01"))
    return bool(x[0] < x[2] < x[1] and y[2] > y[:2].mean())


def extent(profile: np.ndarray, level: float) -> tuple[float, float]:
    """Where a row of cells first and last crosses `level`, in fractions of its length."""
    values, above = [0.0, *profile.tolist(), 0.0], np.flatnonzero(profile > level)
    first, last = int(above[0]) + 1, int(above[-1]) + 1
    start = first - 0.5 - (values[first] - level) / (values[first] - values[first - 1])
    end = last - 0.5 + (values[last] - level) / (values[last] - values[last + 1])
    return max(0, start / len(profile)), min(1, end / len(profile))


def _lines(planes: np.ndarray, region: Region) -> tuple[Line, ...]:
    """The heart's greatest width, and the width across both lungs."""
    lines = []
    for plane, level in ((planes[2], _HEART_LEVEL), (planes[0] + planes[1], _LUNG_LEVEL)):
        ends = extent(plane.max(axis=0), level)
        # It is drawn between the heights of its two ends, which are seldom the same.
        columns = np.flatnonzero(plane.max(axis=0) > level)[[0, -1]]
        y = (plane[:, columns].argmax(axis=0).mean() + 0.5) / len(plane)
        left, right = np.interp(ends, (0, 1), (region.left, region.right)).tolist()
        lines.append(Line(left, right, float(region.top + y * (region.bottom - region.top))))
    return tuple(lines)


def _why_no_ratio(
    planes: np.ndarray, certainty: np.ndarray, lines: tuple[Line, ...], image: np.ndarray
) -> str:
    chest = len(planes[0]) / (1 + 2 * PADDING)
    for side, lung in zip(_SIDES, planes[:2] > 0.5, strict=True):
        # The image has room around the chest, unless the film ends there.
        edges = lung[0], lung[-1], lung[:, 0], lung[:, -1]
        if max(map(np.count_nonzero, edges)) > _LONGEST_CUT * chest:
            return f"the {side} lung is cut off"
    grey = resize(image, *planes.shape[1:])
    for side, lung, step in zip(_SIDES, planes[:2], (1, -1), strict=True):
        if _is_border_hidden(planes[2][:, ::step], lung, grey[:, ::step], chest):
            return f"an opacity hides the heart's {side} border"
    areas, ratio = planes[:2].sum(axis=(1, 2)), lines[0].width / lines[1].width
    is_even = areas.min() > _LEAST_LUNG_SHARE * areas.sum()
    is_plausible = is_even and _RATIOS[0] < ratio < _RATIOS[1]
    return "" if is_plausible and certainty.min() > _LEAST_CERTAINTY else IMPLAUSIBLE


def _is_border_hidden(heart: np.ndarray, lung: np.ndarray, grey: np.ndarray, chest: float) -> bool:
    """That on the left of the image. `chest` is the chest's width and height, in cells."""
    inside, profile = heart > 0.5, heart.max(axis=0)
    rows = np.flatnonzero(inside.any(axis=1))
    starts, reach = inside[rows].argmax(axis=1), np.arange(1, 2 + len(heart) // 32)
    within, beside = (
        grey[rows[:, None], columns.clip(0, len(grey) - 1)].mean(axis=1)
        for columns in (starts[:, None] + reach, starts[:, None] - 1 - reach)
    )
    # The silhouette sign: a border shows only against air. One or two rows of it may be noise.
    seen = np.sort(starts[within - beside > _LEAST_CONTRAST])[2:]
    unseen = seen[0] - starts.min() if len(seen) else np.inf
    blur = np.argmax(profile > 0.85 * profile.max()) - np.argmax(profile > 0.15)
    rise = rows[-1] - np.flatnonzero(lung.max(axis=1) > 0.5)[-1]  # As over an effusion.
    return bool(max(unseen / _MOST_UNSEEN, blur / _MOST_BLUR, rise / _MOST_RISE) > chest)


def _around_chest(
    planes: np.ndarray, region: Region, exposed: Region, shape: tuple[int, ...]
) -> Region | None:
    """The chest with its padding, in whole pixels, and not beyond the `exposed` part."""
    chest, ends = planes.sum(axis=0), []
    if chest.max() <= 0.5:
        return None
    for axis, pixels in enumerate(shape[::-1]):
        (start, end), (least, most) = region[axis::2], exposed[axis::2]
        low, high = (start + x * (end - start) for x in extent(chest.max(axis=axis), 0.5))
        padding = PADDING * (high - low)
        padded = max(low - padding, least), min(high + padding, most)
        ends.append([round(x * pixels) / pixels for x in padded])
    (left, right), (top, bottom) = ends
    return Region(left, top, right, bottom) if right > left and bottom > top else None


def _is_near(one: Region, other: Region) -> bool:
    sides = (one.right - one.left, one.bottom - one.top) * 2
    return all(abs(a - b) < _SETTLED * side for a, b, side in zip(one, other, sides, strict=True))


def _area(region: Region) -> float:
    return (region.right - region.left) * (region.bottom - region.top)


def _largest_piece(plane: np.ndarray) -> np.ndarray:
    """The plane without the specks that lie apart from it."""
    count, pieces = cv2.connectedComponents(_binary(plane, 0.3))
    if count < 3:
        return plane
    largest = pieces == 1 + np.bincount(pieces.ravel())[1:].argmax()
    return plane * cv2.dilate(largest.astype(np.uint8), np.ones((3, 3), np.uint8))


def _binary(plane: np.ndarray, level: float = 0.5) -> np.ndarray:
    return (plane > level).view(np.uint8)


def _slices(region: Region, shape: tuple[int, ...]) -> tuple[slice, slice]:
    left, top, right, bottom = (round(x) for x in np.multiply(region, shape[::-1] * 2))
    return slice(top, bottom), slice(left, right)
