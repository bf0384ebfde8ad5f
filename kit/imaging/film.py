"""A decoded film, and the rules that hold for every file format."""

import re
import unicodedata
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import cv2
import numpy as np

from kit.errors import RefusedImage

Result = TypeVar("Result")

MAX_PIXELS = 80_000_000
MIN_SIDE = 16
MAX_AGE = 120
MODEL_SIDE = 512  # A film is halved for as long as its short side stays at least this.
LATERAL = "LATERAL"
OWN_RESULT = "a result of this kit, not a film"
FEW_PIXELS = 64  # More than these are a marker or a line of the film, and no detector's faults.

# How far hot or dead pixels lie beyond the rest, in shares of the rest's range. Near ones must
# also be spikes, many times higher than their neighbours are uneven: a small marker's tip is not.
_NEAR_GAP, _FAR_GAP, _SPIKE = 0.03, 2.5, 6
_YEARS_PER_UNIT = {"": 1, "Y": 1, "M": 1 / 12, "W": 7 / 365.25, "D": 1 / 365.25}
_FRONTAL = re.compile(
    r"\b(?:(?P<PA>P ?A|POSTER(?:O|IOR)(?: TO)? ?ANT[A-Z]*)"
    r"|(?P<AP>A ?P|ANTER(?:O|IOR)(?: TO)? ?POST[A-Z]*))\b"
)
_FRONTAL_OF_EITHER_KIND = re.compile(r"\b(?:FRONT(?:AL[A-Z]?|E)?|FACE|FRENTE)\b")
# A lateral decubitus film is taken from the front, of a patient who lies on one side.
_LATERAL = re.compile(
    r"^[LR]? ?L$|\b(?:LL|RL|[LR]?LAT|LATERA(?:L[A-Z]?|AL)|LATERO ?LATERAL[A-Z]?|SEITL(?:ICH)?"
    r"|PROFILO?|PERFIL)\b(?! DECUB)"
)


@dataclass(frozen=True)
class Film:
    """8-bit grey pixels with bone white, and what the header says. It holds no identifier."""

    pixels: np.ndarray
    age: float | None = None
    sex: str = ""
    view: str = ""
    burned_in_text: bool = False
    device: str = ""  # Manufacturer and model, never a station's name or a serial number.
    stored_shape: tuple[int, int] | None = None
    body_part: str = ""  # Only if the header names one that is not the chest.
    may_be_infant: bool = False  # An age of 0, which is also written for "unknown".
    pixel_aspect: float = 1.0  # A pixel's height over its width.
    _done: dict[Hashable, Any] | None = field(default=None, init=False, repr=False, compare=False)

    @property
    def full_shape(self) -> tuple[int, ...]:
        """The upright film's height and width, of which `pixels` may be a reduction."""
        return self.stored_shape or self.pixels.shape

    def shared(self) -> "Film":
        """The same film for several models. It keeps what is done `once`, so it is read-only."""
        film = replace(self, pixels=self.pixels.view())
        film.pixels.flags.writeable = False
        object.__setattr__(film, "_done", {})
        return film

    def once(self, key: Hashable, work: Callable[[], Result]) -> Result:
        """`key` names all that decides the result, but the film. Only a `shared` one keeps it."""
        if self._done is None:
            return work()
        if key not in self._done:
            self._done[key] = work()
        return self._done[key]


def check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise RefusedImage(f"{width} x {height} px is over the limit of {MAX_PIXELS:,} pixels")
    if min(width, height) < MIN_SIDE:
        raise RefusedImage(f"{width} x {height} px is under the limit of {MIN_SIDE} px a side")


def to_eight_bits(values: np.ndarray) -> np.ndarray:
    """Map the darkest value to 0 and the brightest to 255, however many bits were used."""
    values, low, high = mend(values) if values.ndim == 2 else (values, values.min(), values.max())
    low, high = float(low), float(high)
    if not np.isfinite(high - low):
        raise RefusedImage("some pixels are not finite numbers")
    if low == high:
        raise RefusedImage("blank image")
    if values.dtype == np.uint8 and (low, high) == (0, 255):
        return values
    if values.dtype not in (np.uint8, np.uint16, np.float32):
        values = values.astype(np.float64)
    scale = 255 / (high - low)
    return cv2.convertScaleAbs(values, alpha=scale, beta=-low * scale).reshape(values.shape)


def mend(values: np.ndarray) -> tuple[np.ndarray, float, float]:
    """The film without hot and dead pixels, and its least and greatest value.

    Each row's extremes give them away, and cost no more than the film's own.
    """
    for rounds_left in (2, 1, 0):  # A very hot pixel makes a dead one look near.
        rows = values.ravel(), np.arange(0, values.size, values.shape[1])  # Twice `axis=1`'s speed.
        lows, highs = (end.reduceat(*rows).astype(float) for end in (np.minimum, np.maximum))
        low, high = lows.min(), highs.max()
        if not (rounds_left and np.isfinite([low, high]).all()):
            break
        if not (strays := _strays(values, 1, highs, low) + _strays(values, -1, -lows, -high)):
            break
        values = _filled_in(values, strays)
    return values, low, high


def _filled_in(values: np.ndarray, strays: list[tuple[int, int]]) -> np.ndarray:
    values, sound = values.copy(), np.ones(values.shape, bool)
    sound[tuple(zip(*strays, strict=True))] = False
    for stray in strays:
        squares = (_around(stray, reach) for reach in (1, FEW_PIXELS))  # No cluster fills the last.
        near = next(square for square in squares if sound[square].any())
        values[stray] = np.median(values[near][sound[near]])
    return values


def _strays(
    values: np.ndarray, sign: int, peaks: np.ndarray, floor: float
) -> list[tuple[int, int]]:
    """The few pixels far above the rest, or with a `sign` of -1 far below them."""
    top = np.sort(peaks)[::-1][: min(FEW_PIXELS, len(peaks) // 4) + 1]
    gaps, spans = -np.diff(top), top[1:] - floor
    # From the lowest gap up: the pixels above it may be a marker, with hot ones above that.
    for at in np.flatnonzero(gaps > _NEAR_GAP * spans)[::-1]:
        limit = top[at + 1] + gaps[at] / 2
        rows = np.flatnonzero(peaks > limit)
        found = np.argwhere(sign * values[rows].astype(float) > limit)
        if len(found) <= FEW_PIXELS:
            strays = [(rows[row], column) for row, column in found]
            squares = (sign * values[_around(stray, 1)].astype(float) for stray in strays)
            if gaps[at] > _FAR_GAP * spans[at] or any(_is_spike(s, gaps[at]) for s in squares):
                return strays
    return []


def _is_spike(square: np.ndarray, least_height: float) -> bool:
    lowest, *_, highest, peak = np.sort(square, axis=None)
    return peak - highest > max(least_height / 2, _SPIKE * (highest - lowest))


def _around(pixel: tuple[int, int], reach: int) -> tuple[slice, ...]:
    return tuple(slice(max(at - reach, 0), at + reach + 1) for at in pixel)


def count_halvings(shape: tuple[int, ...], least_side: float) -> int:
    return max(0, int(min(shape) / least_side).bit_length() - 1)


def shrink(pixels: np.ndarray, least_side: int | None) -> np.ndarray:
    """Halve while possible: OpenCV does that many times faster than any other ratio."""
    for _ in range(count_halvings(pixels.shape, least_side) if least_side else 0):
        height, width = pixels.shape[0] // 2, pixels.shape[1] // 2
        even = pixels[: 2 * height, : 2 * width]
        pixels = cv2.resize(even, (width, height), interpolation=cv2.INTER_AREA)
    return pixels


def parse_age(text: str) -> float | None:
    """Years, from `62`, `062Y` or `011M`. `000Y` and impossible ages are unknown."""
    match = re.fullmatch(r"(\d+(?:[.,]\d+)?)\s*(?:([YMWD])[A-Z]*)?", text.strip().upper())
    if not match:
        return None
    years = float(match[1].replace(",", ".")) * _YEARS_PER_UNIT[match[2] or ""]
    return years if 0 < years <= MAX_AGE else None


def parse_sex(text: str) -> str:
    return {"M": "M", "MALE": "M", "F": "F", "FEMALE": "F"}.get(text.strip(" .").upper(), "")


def parse_view(text: str) -> str:
    """`PA`, `AP`, `LATERAL` or empty, from the likes of `ap supine`, `P.A.` and `Left lateral`.

    A text that names a frontal view too, as `PA and lateral` does, never gives `LATERAL`.
    """
    words = plain_words(text)
    if frontal := _FRONTAL.search(words):
        return str(frontal.lastgroup)
    is_lateral = _LATERAL.search(words) and not _FRONTAL_OF_EITHER_KIND.search(words)
    return LATERAL if is_lateral else ""


def names_a_view(text: str) -> bool:
    """As `frontal` does too, of which `parse_view` can make nothing."""
    return bool(parse_view(text) or _FRONTAL_OF_EITHER_KIND.search(plain_words(text)))


def plain_words(text: str) -> str:
    """In capitals, without accents, digits and punctuation: `Tórax_Lat.2` is `TORAX LAT`."""
    bare = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", text))
    parted = re.sub(r"(?<=[a-z]{2})(?=[A-Z])|(?<=[A-Z]{2})(?=[A-Z][a-z]{2})", " ", bare)
    return " ".join(re.findall(r"[^\W\d_]+", parted.upper()))
