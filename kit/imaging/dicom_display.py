"""A DICOM file's stored values → the grey levels that a viewer would show (PS3.4 N.2).

A rescale, LUT, window or shutter that is malformed, or shows next to nothing, is passed over.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress

import cv2
import numpy as np
from pydicom.dataset import Dataset

from kit.errors import RefusedImage
from kit.imaging.dicom_header import (
    directions,
    item_of,
    number_of,
    numbers_of,
    pixel_aspect,
    text_of,
    values_of,
)
from kit.imaging.film import mend, shrink, to_eight_bits

Curve = Callable[[np.ndarray], np.ndarray]

_PADDING = ("PixelPaddingValue", "PixelPaddingRangeLimit")
_SAMPLE_SIDE = 48  # Curves are judged on about this many rows and columns.
_LEAST_UNCLIPPED = 0.2  # Of the pixels that are mid-tones without the curve.
_LEAST_LEVELS = 16
_MOST_LUT_SWINGS = 4  # A table that crosses its range more often is noise.
_SIGMOID_REACH = 1.0  # In widths. Further from its centre, it shows only black or only white.
_SHUTTER_EDGES = (
    "ShutterUpperHorizontalEdge",
    "ShutterLowerHorizontalEdge",
    "ShutterLeftVerticalEdge",
    "ShutterRightVerticalEdge",
)
_LEAST_OPENING = 0.02  # Of the picture.
_OVERLAY_ORIGIN = 0x0050


def display(stored: np.ndarray, dataset: Dataset, least_side: int | None) -> np.ndarray:
    """Shrunk towards `least_side`. Padding, and what a shutter hides, come out black."""
    stored = stored.astype(stored.dtype.newbyteorder("="), copy=False)
    is_colour = stored.ndim == 3
    if is_colour:
        colours = stored if stored.dtype == np.uint8 else stored.astype(np.float32)
        stored = cv2.cvtColor(colours, cv2.COLOR_RGB2GRAY)
    hidden = behind_shutter(dataset)
    if not is_colour and (padded := padding(stored, dataset)) is not None:
        hidden = padded if hidden is None else hidden | padded
    grid = tuple(slice(None, None, max(1, side // _SAMPLE_SIDE)) for side in stored.shape)
    sampled = np.s_[:] if hidden is None else ~hidden[grid]
    if hidden is not None:
        if not (shown := stored[grid][sampled]).size:
            raise RefusedImage("blank image")
        # What is hidden must not set the grey range.
        stored = stored.copy()
        np.copyto(stored, np.sort(shown)[shown.size // 2], where=hidden)
    if is_colour:
        grey = to_eight_bits(stored)
    else:
        stored, low, high = mend(stored)
        curve = _curve(np.append(stored[grid][sampled], [low, high]).astype(float), dataset)
        if hidden is None and stored.itemsize <= 2:  # The curve then has far fewer pixels to map.
            stored = shrink(_as_16_bits(stored), least_side)
        grey = _apply(curve, stored, int(low), int(high))
    if hidden is not None:
        np.copyto(grey, 0, where=hidden)
    return shrink(grey, least_side)


def upright(grey: np.ndarray, dataset: Dataset) -> np.ndarray:
    """A frontal film with its head at the top, and the patient's left on the right."""
    if is_transposed(dataset):
        grey = cv2.transpose(grey)
    axes = set(directions(dataset))
    if axes & set("LR") and axes & set("HF"):
        grey = cv2.flip(grey, 1) if "R" in axes else grey
        grey = cv2.flip(grey, 0) if "H" in axes else grey
    return grey


def is_transposed(dataset: Dataset) -> bool:
    return directions(dataset) in ("FL", "FR", "HL", "HR")


def padding(stored: np.ndarray, dataset: Dataset) -> np.ndarray | None:
    """The pixels that are no part of the film (PS3.3 C.7.5.1.1.2), if there are any."""
    ends = [int(end) for keyword in _PADDING if (end := number_of(dataset, keyword)) is not None]
    if not ends:
        return None
    if dataset.PixelRepresentation:  # Some writers store a negative value as unsigned.
        ends = [end - 2**16 if end >= 2**15 else end for end in ends]
    padded = stored == ends[0] if len(ends) == 1 else (min(ends) <= stored) & (stored <= max(ends))
    return padded if padded.any() else None


def behind_shutter(dataset: Dataset) -> np.ndarray | None:
    """The pixels that any shutter hides (PS3.3 C.7.6.11, C.7.6.15), if there are any."""
    shown: np.ndarray | None = None
    for name in text_of(dataset, "ShutterShape").replace("\\", " ").split():
        with suppress(AttributeError, KeyError, TypeError, ValueError, OverflowError, cv2.error):
            opening = np.zeros((dataset.Rows, dataset.Columns), np.uint8)
            _OPENINGS[name](opening, dataset)
            opening &= 1 if shown is None else shown
            if cv2.countNonZero(opening) >= _LEAST_OPENING * opening.size:
                shown = opening
    if shown is None or cv2.countNonZero(shown) == shown.size:
        return None
    return shown == 0


def _rectangle(opening: np.ndarray, dataset: Dataset) -> None:
    top, bottom, left, right = (number_of(dataset, edge) for edge in _SHUTTER_EDGES)
    rows, columns = (
        slice(max(int(first or 1) - 1, 0), None if last is None else max(int(last), 0))
        for first, last in ((top, bottom), (left, right))
    )
    opening[rows, columns] = 1


def _circle(opening: np.ndarray, dataset: Dataset) -> None:
    row, column = numbers_of(dataset, "CenterOfCircularShutter")
    (radius,) = numbers_of(dataset, "RadiusOfCircularShutter")  # In pixels along a row.
    heights = (np.arange(len(opening)) + 1 - row) * pixel_aspect(dataset)
    for at in np.flatnonzero(np.abs(heights) <= radius):
        half = int((radius**2 - heights[at] ** 2) ** 0.5)
        opening[at, max(int(column) - 1 - half, 0) : max(int(column) + half, 0)] = 1


def _polygon(opening: np.ndarray, dataset: Dataset) -> None:
    vertices = np.reshape(numbers_of(dataset, "VerticesOfThePolygonalShutter"), (-1, 2))
    cv2.fillPoly(opening, [(vertices[:, ::-1] - 1).clip(-(2**15), 2**15).astype(np.int32)], [1])


def _bitmap(opening: np.ndarray, dataset: Dataset) -> None:
    group = dataset.ShutterOverlayGroup
    overlay, (top, left) = dataset.overlay_array(group), dataset[group, _OVERLAY_ORIGIN].value
    shift = np.array([[1, 0, left - 1], [0, 1, top - 1]], float)
    opening[:] = 1 - cv2.warpAffine(overlay, shift, opening.shape[::-1], flags=cv2.INTER_NEAREST)


_OPENINGS = {
    "RECTANGULAR": _rectangle,
    "CIRCULAR": _circle,
    "POLYGONAL": _polygon,
    "BITMAP": _bitmap,
}


def _apply(curve: Curve, stored: np.ndarray, low: int, high: int) -> np.ndarray:
    if stored.itemsize > 2:
        return to_eight_bits(curve(stored.ravel().astype(float))).reshape(stored.shape)
    # Work out each stored value once, not once a pixel.
    values, table = np.arange(low, high + 1), np.zeros(2**16, np.uint8)
    table[values] = to_eight_bits(curve(values.astype(float)))
    return cv2.LUT(_as_16_bits(stored).view(np.uint16), table)


def _as_16_bits(stored: np.ndarray) -> np.ndarray:
    return stored.astype(np.int16 if stored.dtype.kind == "i" else np.uint16, copy=False)


def _curve(sample: np.ndarray, dataset: Dataset) -> Curve:
    """From stored values to brightness. `sample` is the film's extremes and some other pixels."""
    modality = _first_useful(_modality_curves(dataset), sample)
    values = modality(sample)
    voi = _first_useful(_voi_curves(dataset, values), values)
    is_inverted = (
        text_of(dataset, "PhotometricInterpretation") == "MONOCHROME1"
        or text_of(dataset, "PresentationLUTShape") == "INVERSE"
    )
    return lambda stored: voi(modality(stored)) * (-1 if is_inverted else 1)


def _first_useful(curves: Iterator[Curve], sample: np.ndarray) -> Curve:
    for curve in curves:
        with suppress(RefusedImage), np.errstate(all="ignore"):  # It is blank, or it overflows.
            if _shows_enough(curve(sample), sample):
                return curve
    return lambda values: values


def _shows_enough(shown: np.ndarray, own: np.ndarray) -> bool:
    counts, own_counts = (np.bincount(to_eight_bits(v), minlength=256) for v in (shown, own))
    enough_levels = min(_LEAST_LEVELS, np.count_nonzero(own_counts) / 2)
    # A background is nearly black or white already, and any window may clip it.
    enough_tones = _LEAST_UNCLIPPED * own_counts[8:-8].sum()
    return bool(np.count_nonzero(counts) >= enough_levels and counts[1:-1].sum() >= enough_tones)


def _modality_curves(dataset: Dataset) -> Iterator[Curve]:
    """PS3.3 C.11.1."""
    yield from _table_curve(dataset, "ModalityLUTSequence")
    slope = number_of(dataset, "RescaleSlope") or 1
    intercept = number_of(dataset, "RescaleIntercept") or 0
    if (slope, intercept) != (1, 0):
        yield lambda values: values * slope + intercept


def _voi_curves(dataset: Dataset, sample: np.ndarray) -> Iterator[Curve]:
    """PS3.3 C.11.2."""
    yield from _table_curve(dataset, "VOILUTSequence")
    centre, width = number_of(dataset, "WindowCenter"), number_of(dataset, "WindowWidth")
    if centre is None or width is None or width <= 0:
        return
    function = text_of(dataset, "VOILUTFunction")
    if function == "SIGMOID":
        if np.abs(sample - centre).min() < _SIGMOID_REACH * width:
            yield lambda values: np.tanh(2 * (values - centre) / width)
    elif function == "LINEAR_EXACT":
        yield lambda values: ((values - centre) / width).clip(-0.5, 0.5)
    elif width > 1:
        yield lambda values: ((values - (centre - 0.5)) / (width - 1)).clip(-0.5, 0.5)


def _table_curve(dataset: Dataset, keyword: str) -> Iterator[Curve]:
    # pydicom's own look-up wraps its index around in 8-bit tables and after a rescale.
    item = item_of(dataset, keyword)
    data = values_of(item, "LUTData")
    try:
        entries, first, _ = map(int, numbers_of(item, "LUTDescriptor"))
        entries = entries % 2**16 or 2**16
        if isinstance(data[0], bytes):
            order = "<" if dataset.file_meta.TransferSyntaxUID.is_little_endian else ">"
            kind = "u1" if len(data[0]) - entries in (0, 1) else f"{order}u2"
            table = np.frombuffer(data[0], kind)[:entries].astype(float)
        else:
            table = np.array(data, float)
    except (IndexError, TypeError, ValueError):
        return
    if dataset.PixelRepresentation and first >= 2**15:  # As with padding.
        first -= 2**16
    is_whole = len(table) >= max(entries - 1, 2)  # Some writers count one entry too many.
    if is_whole and np.abs(np.diff(table)).sum() <= _MOST_LUT_SWINGS * np.ptp(table):
        yield lambda values: table[(values - first).round().clip(0, len(table) - 1).astype(int)]
