"""The files that a user gives for prediction, with what a table says of each."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from kit.datasets.patient import NOTHING_KNOWN, Patient
from kit.errors import KitError, RefusedImage
from kit.files import PathLike, as_paths
from kit.imaging.discovery import find_files, is_table
from kit.imaging.isolation import start_worker

_PLAIN_PICTURES = (".png", ".jpg", ".jpeg", ".bmp")


class Input(NamedTuple):
    path: str
    patient: Patient = NOTHING_KNOWN
    report: str | None = None  # `None` if it was given without a `report` column.
    study: str = ""  # Equal for the films that a table puts in one study.
    content: bytes | None = None  # Of a file that is not on disk, such as an upload.
    problem: str = ""  # Why a table's row has no file.

    @property
    def source(self) -> str | bytes:
        if self.problem:
            raise RefusedImage(self.problem)
        return self.path if self.content is None else self.content


def expect(paths: PathLike | Sequence[PathLike]) -> None:
    """Let a decoder start while the models load, if a file that is named may need one."""
    if any(p.is_file() and p.suffix.lower() not in _PLAIN_PICTURES for p in as_paths(paths)[:1]):
        start_worker()


def list_inputs(
    paths: PathLike | Sequence[PathLike],
    outputs: Sequence[Path] = (),
    history_labels: Sequence[str] | None = None,
) -> list[Input]:
    """The files that folders hold, that tables list, and that are named themselves.

    `outputs` that an earlier run left inside those folders are not inputs.
    """
    if clash := {p.resolve() for p in outputs} & {p.resolve() for p in as_paths(paths)}:
        raise KitError(f"{clash.pop()} is an input; write the results somewhere else")
    own = tuple(os.path.abspath(output) + os.sep for output in outputs)
    inputs: list[Input] = []
    for path in as_paths(paths):
        if path.is_file() and is_table(path):
            # Imported here because a folder of films is read sooner without pandas.
            from kit.datasets.layouts.own_table import read_inputs

            inputs += read_inputs(path, history_labels)
        else:
            files = find_files(path) if path.is_dir() else [str(path)]
            inputs += [Input(f) for f in files if not (os.path.abspath(f) + os.sep).startswith(own)]
    if not inputs:
        raise KitError("found no files to read")
    return inputs
