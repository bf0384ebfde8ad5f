"""A prediction job: its files, its table, what is written beside that, and its journal."""

import base64
import csv
import gzip
import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from kit import __version__
from kit.datasets.inputs import Input
from kit.errors import KitError
from kit.files import (
    FORMULA_STARTS,
    PathLike,
    as_paths,
    delimiter_of,
    fingerprint,
    locked,
    replacing,
    unfinished,
)
from kit.imaging.discovery import find_files, is_document, is_table
from kit.imaging.isolation import start_worker
from kit.outputs import Kind, Output, features_header, picture_path, write_picture
from kit.parallel import progress
from kit.serving.predictor import Cells, Outcome, Predictor

Entry = dict[str, Any]
_PLAIN_PICTURES = (".png", ".jpg", ".jpeg", ".bmp")
MASK = "mask"  # Ends the name of a mask's file.
_FEATURES = "features"  # In an entry, beside its cells.


@dataclass(frozen=True)
class Journal:
    """A line that names the job, then a JSON line an entry. It can be read any number of times."""

    path: Path

    def __iter__(self) -> Iterator[Entry]:
        with self.path.open("rb") as file:
            yield from map(json.loads, islice(file, 1, None))


@contextmanager
def journalled(
    result: Path, job: object, files: Iterable[str], entries_from: Callable[[int], Iterable[Entry]]
) -> Iterator[Journal]:
    """All of a job's entries, kept in a hidden file beside `result` until the block has ended well.

    `entries_from` is told how many an earlier attempt at the same job and files has left.
    """
    path = unfinished(result, end=".journal")
    name = f"{fingerprint(__version__, job, [_stamp(file) for file in files])}\n".encode()
    with locked(path):
        path.touch(0o600)  # The result may be private.
        with path.open("a+b") as file:
            file.seek(0)
            lines = file if file.readline() == name else ()
            lengths = [len(line) for line in lines if line.endswith(b"\n")]
            file.truncate(len(name) + sum(lengths) if lengths else 0)
            file.write(b"" if lengths else name)
            for entry in entries_from(len(lengths)):
                file.write(f"{json.dumps(entry)}\n".encode())
                file.flush()
        yield Journal(path)
        path.unlink()


def _stamp(path: str) -> tuple[int, int] | None:
    try:
        facts = os.stat(path)
    except (OSError, ValueError):
        return None
    return facts.st_size, facts.st_mtime_ns


def expect(paths: PathLike | Sequence[PathLike]) -> None:
    """Let a decoder start while the models load, if the first file may need one."""
    for path in as_paths(paths)[:1]:
        below = (name for *_, names in os.walk(path) for name in names if name[0] != ".")
        names = [path.name] if os.path.isfile(path) else below
        first = next((name for name in names if not is_document(name)), "")
        if first and not first.lower().endswith(_PLAIN_PICTURES):
            start_worker()


def list_inputs(
    paths: PathLike | Sequence[PathLike],
    written: Sequence[Path] = (),
    history_labels: Sequence[str] | None = None,
) -> list[Input]:
    """The files that folders hold, that tables list, and that are named themselves.

    The search passes over the outputs, `written`. `outputs.check` refuses any that is a user's.
    """
    own = {os.path.realpath(path) for path in written}
    names = tuple(os.path.basename(path) for path in (*map(str, written), *own))
    inputs: list[Input] = []
    for path in as_paths(paths):
        if os.path.isfile(path) and is_table(path):
            # Imported here because a folder of films is read sooner without pandas.
            from kit.datasets.layouts.own_table import read_inputs

            inputs += read_inputs(path, history_labels)
        elif os.path.isdir(path):
            inputs += [
                Input(file)
                for file in find_files(path)
                if not (file.endswith(names) and os.path.realpath(file) in own)
            ]
        else:
            inputs.append(Input(str(path)))
    if not inputs:
        raise KitError("found no files to read")
    return inputs


def columns(predictor: Predictor) -> list[str]:
    return ["path", "status", *predictor.columns, "cautions"]


def write_rows(path: Path, names: Sequence[str], rows: Iterable[Cells]) -> None:
    """In the format that the name says: CSV or TSV, packed if it ends in `.gz`."""
    opener: Callable[..., Any] = gzip.open if path.name.lower().endswith(".gz") else open
    with (
        replacing(path) as partial,
        opener(partial, "wt", newline="", encoding="utf-8", errors="backslashreplace") as file,
    ):
        write_csv(file, names, rows, delimiter_of(path))


def write_csv(
    file: TextIO, names: Sequence[str], rows: Iterable[Cells], delimiter: str = ","
) -> None:
    writer = csv.writer(file, delimiter=delimiter)
    writer.writerow(names)
    writer.writerows([_as_text(name, row.get(name)) for name in names] for row in rows)


def earlier_pictures(folder: Path, inputs: Sequence[Input], labels: Sequence[str]) -> list[Output]:
    """The files in `folder` whose names a heat map or mask of these inputs could take."""
    there = {name.casefold() for name in os.listdir(folder)} if os.path.isdir(folder) else set()
    numbers = {name.partition("_")[0] for name in there}
    rows = ((row, given) for row, given in enumerate(inputs, start=1) if str(row) in numbers)
    paths = (picture_path(folder, row, given.path, name) for row, given in rows for name in labels)
    return [Output(path, Kind.PICTURE) for path in paths if path.name.casefold() in there]


def predict_entries(
    predictor: Predictor,
    inputs: Sequence[Input],
    with_features: bool,
    heat_maps: Path | None,
    masks: Path | None,
    first: int,
) -> Iterator[Entry]:
    """The row of each input from `first` on."""
    first_row = {given.path: row for row, given in reversed(list(enumerate(inputs, start=1)))}

    def draw(outcome: Outcome) -> None:
        if heat_maps:
            _write_heat_maps(outcome, heat_maps, first_row[outcome.path])
        if masks and outcome.film and outcome.reading:
            path = picture_path(masks, first_row[outcome.path], outcome.path, MASK)
            write_picture(path, outcome.reading.mask(outcome.film.full_shape))

    outcomes = predictor.read_files(inputs, draw, first)
    for outcome in progress(outcomes, "Reading", len(inputs), first):
        entry = outcome.row()
        if with_features and outcome.reading:
            features = outcome.reading.features.astype("<f4").tobytes()
            entry[_FEATURES] = base64.b64encode(features).decode()
        yield entry


def write_features(path: Path, entries: Iterable[Entry], count: int) -> None:
    """A row an entry, NaN where the file was not read."""
    first = next((entry[_FEATURES] for entry in entries if _FEATURES in entry), "")
    unread = np.full(len(base64.b64decode(first)) // 4, np.nan, "<f4")
    with replacing(path) as partial, partial.open("wb") as file:
        file.write(features_header(count, len(unread)))
        for entry in entries:
            file.write(base64.b64decode(entry[_FEATURES]) if _FEATURES in entry else unread.data)


def _as_text(column: str, cell: object) -> object:
    if isinstance(cell, str) and cell.startswith(FORMULA_STARTS):
        # `./=x.png` is the same file, and no formula to a spreadsheet.
        return f"./{cell}" if column == "path" else f"'{cell}"
    return cell


def _write_heat_maps(outcome: Outcome, folder: Path, row: int) -> None:
    film, reading = outcome.film, outcome.reading
    assert film and reading
    for label in reading.findings or [reading.most_likely()]:
        overlay = reading.heat_map(label).overlay(film.pixels)
        write_picture(picture_path(folder, row, outcome.path, label), overlay)
