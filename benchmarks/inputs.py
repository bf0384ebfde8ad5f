"""Files to time: real films, enlarged, with fine noise so that they compress as films do."""

import shutil
from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
from pydicom import Dataset, uid

from kit.datasets.loading import load_studies
from kit.imaging.reader import read_film
from kit.imaging.sample import sample_film
from kit.labels import FINDINGS
from kit.parallel import ordered_map

_NOISE = 0.005  # Of the grey range.
_DISTINCT_DICOMS = 4  # They take seconds to encode, and neither side remembers a file.
_SENTENCES = ("There is {}.", "No {} is seen.", "Possible {} at the left base.")


class Inputs:
    def __init__(self, data: Path | None, folder: Path) -> None:
        self.folder = folder
        paths = load_studies(data).usable().table["path"].tolist() if data else [sample_film()]
        self._sources = [paths[at] for at in np.random.default_rng(0).permutation(len(paths))]

    def png(self, count: int) -> Path:
        def write(number: int, path: Path) -> None:
            cv2.imwrite(str(path), self._film(number, 1024, 8), [cv2.IMWRITE_PNG_COMPRESSION, 6])

        return self._fill("png", "png", count, write)

    def dicom(self, count: int, jpeg2000: bool) -> Path:
        """12-bit, from 2,000 to 3,000 px a side. JPEG 2000 is lossless."""
        sides = np.linspace(2000, 3000, _DISTINCT_DICOMS).astype(int)

        def write(number: int, path: Path) -> None:
            file = Dataset()
            file.SOPClassUID, file.Modality = uid.ComputedRadiographyImageStorage, "CR"
            file.set_pixel_data(self._film(number, int(sides[number]), 12), "MONOCHROME2", 12)
            if jpeg2000:
                file.compress(uid.JPEG2000Lossless)
            file.save_as(path, enforce_file_format=True)

        kind = "jpeg2000" if jpeg2000 else "dicom"
        folder = self._fill(kind, "dcm", min(count, _DISTINCT_DICOMS), write)
        for number in range(_DISTINCT_DICOMS, count):
            shutil.copy(folder / f"{number % _DISTINCT_DICOMS}.dcm", folder / f"{number}.dcm")
        return folder

    def table(self, count: int) -> Path:
        """512 px JPEG files, with made-up labels and reports."""

        def write(number: int, path: Path) -> None:
            cv2.imwrite(str(path), self._film(number, 512, 8))

        folder, random = self._fill("jpeg", "jpg", count, write), np.random.default_rng(0)
        names = [finding.replace("_", " ") for finding in FINDINGS]
        table = pd.DataFrame(random.random((count, len(FINDINGS))) < 0.3, columns=list(FINDINGS))
        table = table.astype(int).assign(
            path=[f"{folder.name}/{number}.jpg" for number in range(count)],
            patient_id=range(count),
            report=[
                " ".join(random.choice(_SENTENCES).format(n) for n in random.choice(names, 6))
                for _ in range(count)
            ],
        )
        table.to_csv(path := folder.with_suffix(".csv"), index=False)
        return path

    def _fill(self, kind: str, suffix: str, count: int, write: Callable[[int, Path], None]) -> Path:
        folder = self.folder / f"{kind}-{count}"
        if not folder.exists():
            folder.mkdir()
            list(ordered_map(lambda at: write(at, folder / f"{at}.{suffix}"), range(count)))
        return folder

    def _film(self, number: int, side: int, bits: int) -> np.ndarray:
        pixels = read_film(self._sources[number % len(self._sources)]).pixels.astype(np.float32)
        grey = cv2.resize(pixels / pixels.max(), (side, side), interpolation=cv2.INTER_CUBIC)
        grey += _NOISE * np.random.default_rng(number).standard_normal(grey.shape, np.float32)
        return (grey.clip(0, 1) * (2**bits - 1)).round().astype(f"u{(bits + 7) // 8}")
