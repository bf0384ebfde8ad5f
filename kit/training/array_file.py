"""Equal-shaped arrays in one file. Unlike a memory map, reading them does not fill memory."""

import shutil
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from kit.errors import KitError


class ArrayFile:
    def __init__(self, path: Path, shape: tuple[int, ...], dtype: DTypeLike) -> None:
        self.path, self.shape, self.dtype = path, shape, np.dtype(dtype)
        self.item_bytes = int(np.prod(shape)) * self.dtype.itemsize
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()

    def __len__(self) -> int:
        """Whole arrays only, so one that a crash cut short is written again."""
        return self.path.stat().st_size // self.item_bytes

    def share_of_free_disk(self, count: int) -> float:
        """What growing to `count` arrays would take."""
        return (count - len(self)) * self.item_bytes / (shutil.disk_usage(self.path).free or 1)

    def write(self, position: int, arrays: np.ndarray) -> None:
        with self.path.open("r+b") as file:
            file.seek(int(position) * self.item_bytes)
            file.write(np.asarray(arrays, self.dtype).tobytes())

    def read(self, positions: Iterable[int]) -> np.ndarray:
        wanted = list(positions)
        arrays = np.empty((len(wanted), *self.shape), self.dtype)
        with self.path.open("rb") as file:
            for position, array in zip(wanted, arrays, strict=True):
                file.seek(int(position) * self.item_bytes)
                if file.readinto(array.view(np.uint8).data) < self.item_bytes:
                    raise KitError(f"{self.path} was cut short; run the same command again")
        return arrays
