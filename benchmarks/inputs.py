"""Files to time: real films, enlarged, with fine noise so that they compress as films do."""

import shutil
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
from pydicom import Dataset, uid

from kit.datasets.loading import load_studies
from kit.files import replacing
from kit.imaging.reader import read_film
from kit.imaging.sample import sample_film
from kit.labels import FINDINGS
from kit.parallel import ordered_map

DICOM_SIZES = 4  # Of large films. They take seconds to encode, and neither side remembers a file.
_NOISE = 0.005  # Of the grey range.
_SENTENCES = ("There is {}.", "No {} is seen.", "Possible {} at the left base.")

Write = Callable[[int, Path], None]


class Inputs:
    """What `folder` has already is used again, so keep a folder for each `data`."""

    def __init__(self, data: Sequence[Path], folder: Path) -> None:
        self.data, self.folder = data, folder.resolve()

    def png(self, count: int) -> Path:
        def write(number: int, path: Path) -> None:
            cv2.imwrite(str(path), self._film(number, 1024, 8), [cv2.IMWRITE_PNG_COMPRESSION, 6])

        return self._folder("png", "png", count, write)

    def dicom(self, count: int, jpeg2000: bool) -> Path:
        """12-bit, from 2,000 to 3,000 px a side. JPEG 2000 is lossless."""
        sides = np.linspace(2000, 3000, DICOM_SIZES).astype(int)
        kind = "jpeg2000" if jpeg2000 else "dicom"

        def write(number: int, path: Path) -> None:
            file = _radiograph(self._film(number, int(sides[number]), 12))
            if jpeg2000:
                file.compress(uid.JPEG2000Lossless)
            file.save_as(path, enforce_file_format=True)

        def copy(number: int, path: Path) -> None:
            shutil.copy(distinct[number % DICOM_SIZES], path)

        distinct = self._pool(f"{kind}-sizes", "dcm", min(count, DICOM_SIZES), write)
        return self._folder(kind, "dcm", count, copy)

    def table(self, count: int) -> Path:
        """Of 512 px JPEG files, with made-up labels and reports."""

        def write(number: int, path: Path) -> None:
            cv2.imwrite(str(path), self._film(number, 512, 8))

        labels = np.random.default_rng(0).random((count, len(FINDINGS))) < 0.3
        table = pd.DataFrame(labels.astype(int), columns=list(FINDINGS)).assign(
            path=self._pool("jpeg", "jpg", count, write),
            patient_id=range(count),
            report=_reports(count),
        )
        table.to_csv(path := self.folder / f"jpeg-{count}.csv", index=False)
        return path

    def export(self, count: int) -> tuple[Path, Path]:
        """A folder of 256 px DICOM files, and made-up reports by their accession numbers."""

        def write(number: int, path: Path) -> None:
            file = _radiograph(self._film(number, 256, 12))
            file.PatientID, file.AccessionNumber = f"P{number}", f"A{number}"
            file.StudyInstanceUID, file.SeriesInstanceUID = uid.generate_uid(), uid.generate_uid()
            file.save_as(path, enforce_file_format=True)

        folder = self._folder("export", "dcm", count, write)
        numbers = [f"A{number}" for number in range(count)]
        table = pd.DataFrame({"accession": numbers, "report": _reports(count)})
        table.to_csv(path := folder.with_suffix(".csv"), index=False)
        return folder, path

    def _folder(self, kind: str, suffix: str, count: int, write: Write) -> Path:
        folder = self.folder / f"{kind}-{count}"
        if not folder.exists():
            with replacing(folder) as partial:
                partial.mkdir()
                for file in self._pool(kind, suffix, count, write):
                    (partial / file.name).hardlink_to(file)
        return folder

    def _pool(self, kind: str, suffix: str, count: int, write: Write) -> list[Path]:
        """The first files of a kind, which all sizes share."""

        def make(number: int) -> None:
            with replacing(files[number]) as partial:
                write(number, partial)

        files = [self.folder / kind / f"{number}.{suffix}" for number in range(count)]
        list(ordered_map(make, [at for at, file in enumerate(files) if not file.exists()]))
        return files

    @cached_property
    def _sources(self) -> list[str | Path]:
        studies = load_studies(self.data).usable() if self.data else None
        paths = studies.table["path"].tolist() if studies else [sample_film()]
        return [paths[at] for at in np.random.default_rng(0).permutation(len(paths))]

    def _film(self, number: int, side: int, bits: int) -> np.ndarray:
        pixels = read_film(self._sources[number % len(self._sources)]).pixels.astype(np.float32)
        grey = cv2.resize(pixels / pixels.max(), (side, side), interpolation=cv2.INTER_CUBIC)
        grey += _noise(side)
        return (grey.clip(0, 1) * (2**bits - 1)).round().astype(f"u{(bits + 7) // 8}")


@cache
def _noise(side: int) -> np.ndarray:
    return _NOISE * np.random.default_rng(0).standard_normal((side, side), np.float32)


def _radiograph(pixels: np.ndarray) -> Dataset:
    file = Dataset()
    file.SOPClassUID, file.Modality = uid.ComputedRadiographyImageStorage, "CR"
    file.set_pixel_data(pixels, "MONOCHROME2", 12)
    return file


def _reports(count: int) -> list[str]:
    names = [finding.replace("_", " ") for finding in FINDINGS]
    sentences = [sentence.format(name) for sentence in _SENTENCES for name in names]
    return list(map(" ".join, np.random.default_rng(0).choice(sentences, (count, 6)).tolist()))
