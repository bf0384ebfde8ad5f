"""The predictions table, and the features and heat maps that can be written beside it."""

import csv
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from PIL import Image

from kit.datasets.patient import NOTHING_KNOWN, Patient
from kit.errors import KitError
from kit.files import FORMULA_STARTS, PathLike, as_paths, replacing
from kit.imaging.discovery import find_files, is_table
from kit.parallel import progress
from kit.serving.classifier import Classifier, Outcome

Row = list[str | float | None]


def list_inputs(
    classifier: Classifier, paths: PathLike | Sequence[PathLike], outputs: Sequence[Path] = ()
) -> list[tuple[str, Patient]]:
    """The files that folders hold, that tables list, and that are named themselves.

    `outputs` that an earlier run left inside those folders are not inputs.
    """
    own = tuple(os.path.abspath(output) + os.sep for output in outputs)
    inputs: list[tuple[str, Patient]] = []
    for path in as_paths(paths):
        if path.is_file() and is_table(path):
            # Imported here because a folder of films is read sooner without pandas.
            from kit.datasets.layouts.own_table import read_inputs

            inputs += read_inputs(
                path, classifier.labels if classifier.takes_patient_data else None
            )
        else:
            files = find_files(path) if path.is_dir() else [str(path)]
            inputs += [
                (file, NOTHING_KNOWN)
                for file in files
                if not (os.path.abspath(file) + os.sep).startswith(own)
            ]
    return inputs


def columns(labels: Sequence[str]) -> list[str]:
    return ["path", "status", *(f"p_{label}" for label in labels), "findings"]


def to_row(outcome: Outcome, label_count: int) -> Row:
    if outcome.reading is None:
        return [outcome.path, outcome.status, *[None] * label_count, ""]
    probabilities = (float(f"{p:.6g}") for p in outcome.reading.probabilities)
    return [outcome.path, outcome.status, *probabilities, "|".join(outcome.reading.findings)]


def write_table(path: Path, labels: Sequence[str], rows: Iterable[Row]) -> None:
    with (
        replacing(path) as partial,
        partial.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(columns(labels))
        for name, *rest in rows:
            # `./=x.png` is the same file, and no formula to a spreadsheet.
            writer.writerow([f"./{name}" if str(name).startswith(FORMULA_STARTS) else name, *rest])


def predict_rows(
    classifier: Classifier,
    files: Sequence[tuple[str, Patient]],
    features: Path | None = None,
    heat_maps: Path | None = None,
) -> Iterator[Row]:
    """One row a file. The features file is complete once the last row has been taken."""
    if not files:
        raise KitError("found no files to read")
    first_row = {file: row for row, (file, _) in reversed(list(enumerate(files, start=1)))}

    def draw(outcome: Outcome) -> None:
        if heat_maps:
            _write_heat_maps(outcome, heat_maps, first_row[outcome.path])

    with ExitStack() as stack:
        if features:
            feature_file = stack.enter_context(stack.enter_context(replacing(features)).open("wb"))
            unread = np.full(classifier.feature_width(), np.nan, "<f4")
            header = {"descr": "<f4", "fortran_order": False, "shape": (len(files), len(unread))}
            np.lib.format.write_array_header_1_0(feature_file, header)
        for outcome in progress(classifier.read_files(files, draw), "Reading", len(files)):
            if features:
                feature_file.write((outcome.reading.features if outcome.reading else unread).data)
            yield to_row(outcome, len(classifier.labels))


def _write_heat_maps(outcome: Outcome, folder: Path, row: int) -> None:
    film, reading = outcome.film, outcome.reading
    assert film and reading
    name = os.path.splitext(os.path.basename(outcome.path))[0][:100]
    for label in reading.findings or [reading.most_likely()]:
        with replacing(folder / f"{row}_{name}_{label}.png") as partial:
            overlay = reading.heat_map(label).overlay(film.pixels)
            Image.fromarray(overlay).save(partial, compress_level=1)
