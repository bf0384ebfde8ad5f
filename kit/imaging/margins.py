"""Finds the radiograph in a figure, a scan or a screenshot, and within its own black borders.

`find_radiograph` walks outwards from the chest to the first sharp, straight edge with an even line
beyond it, so it need not know what else the margins hold. Anatomy has no such edge, however white.
"""

from functools import cache
from typing import NamedTuple

import cv2
import numpy as np

_BORDER_LEVEL = 16  # Grey levels that JPEG noise leaves in a black border.
_LIT_SHARE = 0.1  # Of a line of film. A marker in a black border lights less.

_COARSE_SIDE = 64
_ANATOMY = (4, 60)  # The contrast between coarse neighbours: more than paper's, less than print's.
_SEGMENTS = 24  # A line is judged by this many means, in which noise cancels out.
_RAMP = 4  # The lines that an edge may take, once enlarged.
_LEAST_STEP = 4
# How uneven a margin may be, in grey levels. JPEG rings in proportion to the edge's step.
_UNEVEN, _UNEVEN_A_STEP, _MOST_UNEVEN = 1.0, 0.07, 4.0
_BLACK = _BORDER_LEVEL / 2
_LEAST_AREA = 0.5  # A film that fills less of a black picture is in a viewer's window.
_DRAWN = 0.05  # No exposed line is as even.
_FAINTEST_LINE = 0.1  # Of an edge's step. What is nearer to the margin's grey is margin.
_BLEND_SHARE, _BLEND_MISFIT = 0.7, 0.07


class Box(NamedTuple):
    """A rectangle, in pixels. It ends before `bottom` and `right`."""

    top: int
    bottom: int
    left: int
    right: int

    @property
    def slices(self) -> tuple[slice, slice]:
        return slice(self.top, self.bottom), slice(self.left, self.right)

    @property
    def area(self) -> int:
        return (self.bottom - self.top) * (self.right - self.left)


class _Extent(NamedTuple):
    """The film along one axis: with its black borders, and without them."""

    outer: tuple[int, int]
    inner: tuple[int, int]
    has_text: bool  # In those borders.


def find_radiograph(pixels: np.ndarray) -> Box:
    """The whole picture, if it has no margins.

    Black that bears no text is left on: it may be the film's own.
    """
    sums = cv2.integral(pixels, sdepth=cv2.CV_32S if pixels.size < 2**23 else cv2.CV_64F)
    row, column = _amid_anatomy(sums)
    reach = max(min(pixels.shape) // 8, 1)
    span = (max(column - reach, 0), min(column + reach, pixels.shape[1]))
    columns_within = cache(lambda span: _extent(sums.T, span, column))
    for _ in range(3):  # Rows are judged between the columns found so far, and the other way round.
        rows = _extent(sums, span, row)
        columns = columns_within(rows.inner)
        if columns.inner == span:
            break
        span = columns.inner
    outer, inner = Box(*rows.outer, *columns.outer), Box(*rows.inner, *columns.inner)
    is_framed = rows.has_text or columns.has_text or inner.area < _LEAST_AREA * outer.area
    box = inner if is_framed else outer
    is_film = min(box.bottom - box.top, box.right - box.left) >= 2 * reach
    return box if is_film else Box(0, pixels.shape[0], 0, pixels.shape[1])


def within_black_borders(pixels: np.ndarray) -> Box:
    lit = (pixels > _BORDER_LEVEL).view(np.uint8)  # Narrow integers add up many times faster.
    rows, columns = (
        np.flatnonzero(lit.sum(axis, np.min_scalar_type(length)) / length > _LIT_SHARE)
        for axis, length in ((1, lit.shape[1]), (0, lit.shape[0]))
    )
    height, width = pixels.shape
    if len(rows) < height / 4 or len(columns) < width / 4:
        return Box(0, height, 0, width)
    return Box(rows[0], rows[-1] + 1, columns[0], columns[-1] + 1)


def _amid_anatomy(sums: np.ndarray) -> tuple[int, int]:
    """The middle of the largest part that is softly shaded. `sums` is the integral image."""
    step = max(1, (min(sums.shape) - 1) // _COARSE_SIDE)
    coarse = (np.diff(np.diff(sums[::step, ::step], axis=0)) / step**2).astype(np.uint8)
    contrast = cv2.morphologyEx(coarse, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8))
    shaded = ((contrast >= _ANATOMY[0]) & (contrast < _ANATOMY[1])).astype(np.float32)
    side = min(coarse.shape) // 3 | 1
    density = cv2.blur(shaded, (side, side), borderType=cv2.BORDER_CONSTANT)
    density = cv2.blur(density, (side, side), borderType=cv2.BORDER_CONSTANT)
    row, column = np.unravel_index(density.argmax(), density.shape)
    return int(row) * step, int(column) * step


def _extent(sums: np.ndarray, span: tuple[int, int], middle: int) -> _Extent:
    """The rows of film around row `middle`, judged between the columns of `span`."""
    cuts = np.unique(np.linspace(*span, _SEGMENTS + 1).astype(int))
    lines = (np.diff(np.diff(sums[:, cuts].T, axis=0)) / np.diff(cuts)[:, None]).astype(np.float32)
    ends, has_text = [], False
    for outwards in (lines[:, middle::-1].copy(), lines[:, middle:]):
        edge = _lines_to_edge(outwards)
        black = np.flatnonzero(outwards[:, 1:edge].max(axis=0) <= _BLACK) + 1
        ends.append((edge, int(black[0]) if len(black) else edge))
        lit = (outwards[:, ends[-1][1] : edge] > _BORDER_LEVEL).mean(axis=0)
        has_text |= bool((lit > _LIT_SHARE).any())
    outer, inner = ((middle + 1 - up, middle + down) for up, down in zip(*ends, strict=True))
    return _Extent(outer, inner, has_text)


def _lines_to_edge(lines: np.ndarray) -> int:
    """How many lines come before the margin. Each is a column of `lines`, from the middle out."""
    beyond = lines[:, _RAMP:]
    if beyond.shape[1] < 2:
        return lines.shape[1]
    step = np.abs(beyond - lines[:, :-_RAMP]).mean(axis=0)
    level = beyond.mean(axis=0)
    along = np.linspace(-1, 1, len(lines), dtype=np.float32)[:, None]
    slope = (along * beyond).sum(axis=0) / (along**2).sum()  # Paper is seldom lit evenly.
    uneven = np.abs(beyond - level - along * slope).mean(axis=0) + np.abs(slope) / 6
    # The next line must be even too, and of the same grey, unless this one is a drawn outline.
    with_next = np.maximum.reduce([uneven[:-1], uneven[1:], np.abs(np.diff(level)) / 2])
    uneven[:-1] = np.where(uneven[:-1] < _DRAWN, uneven[:-1], with_next)
    is_even = uneven <= np.minimum(_UNEVEN + _UNEVEN_A_STEP * step, _MOST_UNEVEN)
    edges = np.flatnonzero(is_even & (step > _LEAST_STEP) & (level > _BLACK))
    if not len(edges):
        return lines.shape[1]
    first = int(edges[0])
    ramp = lines[:, first : first + _RAMP] - beyond[:, first, None]
    away = np.abs(ramp).mean(axis=0)
    last = int(
        np.flatnonzero(away >= min(_FAINTEST_LINE * away.max() + 2 * uneven[first], away.max()))[-1]
    )
    before = lines[:, max(first + last - 1, 0)] - beyond[:, first]
    return max(first + last + (not _is_blend(ramp[:, last], before)), 1)


def _is_blend(line: np.ndarray, before: np.ndarray) -> bool:
    """Whether resizing has mixed `line` of the one before it and the margin, whose grey is 0."""
    share = line @ before / max(before @ before, 1)
    return (
        share < _BLEND_SHARE
        and np.abs(line - share * before).mean() < _BLEND_MISFIT * np.abs(before).mean()
    )
