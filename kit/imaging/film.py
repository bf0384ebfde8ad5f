"""A decoded film, and the rules that hold for every file format."""

import re
from dataclasses import dataclass

import cv2
import numpy as np

from kit.errors import RefusedImage

MAX_PIXELS = 80_000_000
MIN_SIDE = 16
MODEL_SIDE = 512  # A film is halved for as long as its short side stays at least this.
LATERAL = "LATERAL"

_MAX_AGE = 120
_YEARS_PER_UNIT = {"": 1, "Y": 1, "M": 1 / 12, "W": 7 / 365.25, "D": 1 / 365.25}
_VIEWS = {"PA": "PA", "AP": "AP"} | dict.fromkeys(("L", "LL", "RL", "LAT", LATERAL), LATERAL)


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

    @property
    def full_shape(self) -> tuple[int, ...]:
        """The height and width in the file, of which `pixels` may be a reduction."""
        return self.stored_shape or self.pixels.shape


def check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise RefusedImage(f"{width} x {height} px is over the limit of {MAX_PIXELS:,} pixels")
    if min(width, height) < MIN_SIDE:
        raise RefusedImage(f"{width} x {height} px is under the limit of {MIN_SIDE} px a side")


def to_eight_bits(values: np.ndarray) -> np.ndarray:
    """Map the darkest value to 0 and the brightest to 255, however many bits were used."""
    low, high = float(values.min()), float(values.max())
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
    return years if 0 < years <= _MAX_AGE else None


def parse_sex(text: str) -> str:
    return {"M": "M", "MALE": "M", "F": "F", "FEMALE": "F"}.get(text.strip(" .").upper(), "")


def parse_view(text: str) -> str:
    """`PA`, `AP`, `LATERAL` or empty, from the likes of `ap supine` and `Left lateral`."""
    words = re.findall(r"[A-Z]+", text.upper())
    return next((_VIEWS[word] for word in words if word in _VIEWS), "")
