"""A network's coarse map, in the geometry of the original film."""

from dataclasses import dataclass

import cv2
import numpy as np

from kit.imaging.preprocess import Region, resize

_PEAK_GRID = 128
_OPACITY = 0.55
_OUTLINE = (0, 200, 255)


@dataclass(frozen=True)
class HeatMap:
    """A grid of evidence over `region`, the part of the film that the network saw."""

    grid: np.ndarray
    region: Region
    selected: np.ndarray | None = None  # Boxes to outline, in fractions of `region`.

    def peak(self) -> tuple[float, float]:
        """Where the map is highest: x and y as fractions of the film."""
        smooth = self._resized(_PEAK_GRID, _PEAK_GRID)
        row, column = divmod(int(smooth.argmax()), _PEAK_GRID)
        left, top, right, bottom = self.region
        x, y = (column + 0.5) / _PEAK_GRID, (row + 0.5) / _PEAK_GRID
        return left + x * (right - left), top + y * (bottom - top)

    def on_film(self, height: int, width: int) -> np.ndarray:
        """One value a pixel: 0 at the map's median and outside the region, 1 at its peak."""
        left, top, right, bottom = np.round(np.multiply(self.region, (width, height) * 2))
        heat = np.zeros((height, width), np.float32)
        seen = heat[int(top) : int(bottom), int(left) : int(right)]
        above = self._resized(seen.shape[1], seen.shape[0]) - np.median(self.grid)
        seen[:] = (above / max(above.max(), 1e-9)).clip(0, 1)
        return heat

    def overlay(self, pixels: np.ndarray, max_side: int | None = None) -> np.ndarray:
        """The film as RGB with the map laid on it, reduced to `max_side` if that is given."""
        if max_side and max(pixels.shape) > max_side:
            height, width = (max(1, side * max_side // max(pixels.shape)) for side in pixels.shape)
            pixels = resize(pixels, width, height)
        heat = self.on_film(*pixels.shape)
        colour = cv2.applyColorMap((heat * 255).astype(np.uint8), cv2.COLORMAP_AUTUMN)
        opacity = _OPACITY * heat**2
        under = pixels * (1 - opacity)  # Plane by plane: broadcasting over 3 channels is slow.
        shown = cv2.merge([(under + p * opacity).astype(np.uint8) for p in cv2.split(colour)[::-1]])
        height, width = pixels.shape
        for box in self.selected_on_film():
            left, top, right, bottom = (
                round(edge) for edge in box * (width, height, width, height)
            )
            cv2.rectangle(shown, (left, top), (right, bottom), _OUTLINE, max(1, width // 300))
        return shown

    def selected_on_film(self) -> np.ndarray:
        """Left, top, right and bottom of each selected region, in fractions of the film."""
        if self.selected is None:
            return np.empty((0, 4))
        left, top, right, bottom = self.region
        return self.selected * np.tile((right - left, bottom - top), 2) + np.tile((left, top), 2)

    def _resized(self, width: int, height: int) -> np.ndarray:
        grid = np.ascontiguousarray(self.grid, np.float32)
        return cv2.resize(grid, (width, height), interpolation=cv2.INTER_CUBIC)
