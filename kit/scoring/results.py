"""What the evaluations of all the systems share: which rows they score, and where they go."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from kit.datasets.credits import SYNTHETIC_SOURCE, credit
from kit.datasets.pairing import MATCHED_WITH
from kit.datasets.split_file import files_fitted_to
from kit.datasets.studies import SPLITS, Studies
from kit.errors import KitError
from kit.files import PathLike, write_text
from kit.scoring.summary import Figures
from kit.serving.bundle import Bundle, describe

ALL = "all"
METRICS_FILE, REPORT_FILE, PREDICTIONS_FILE = "metrics.json", "report.html", "predictions.csv"


class Request(NamedTuple):
    """What `kit.evaluate` asks of a system's evaluation."""

    model: PathLike
    data: PathLike | Sequence[PathLike]
    out: Path | None
    split: str
    where: Sequence[str]
    uncertain: str


def rows_of_split(studies: Studies, split: str) -> pd.Series:
    """The rows in `split`, and all those of a source that has no split."""
    if split not in (*SPLITS, ALL):
        raise KitError(f"no split is named {split!r}; choose from {', '.join(SPLITS)} or {ALL}")
    table = studies.table
    unsplit = (table["split"] == "").groupby(table["source"]).transform("all")
    rows = (table["split"] == split) | unsplit | (split == ALL)
    if not rows.any():
        given = ", ".join(sorted(set(table["split"]) - {""}))
        raise KitError(f"the data has no {split} split; use --split with {given} or {ALL}")
    return rows


def describe_data(
    studies: Studies, split: str, left_out: Mapping[str, int], bundle: Bundle | None
) -> Figures:
    """`studies` are the films that were scored."""
    fitted_to = files_fitted_to(bundle.folder.parent) if bundle else set()
    return {
        "sources": {source: credit(source) for source in studies.sources},
        "synthetic": SYNTHETIC_SOURCE in studies.sources,
        "split": split if (studies.table["split"] != "").any() else ALL,
        "matched_with": next(iter(studies.table.get(MATCHED_WITH, ())), ""),
        "films": len(studies),
        "patients": len(set(studies.patients())),
        "films_without_patient_id": int((studies.table["patient_id"] == "").sum()),
        "films_fitted_to": int(studies.table["path"].map(os.path.abspath).isin(fitted_to).sum()),
        "left_out": dict(left_out),
    }


def write_results(out: Path, figures: Figures, page: str) -> None:
    write_text(out / REPORT_FILE, page)
    write_text(out / METRICS_FILE, json.dumps(figures, indent=1, allow_nan=False))


def record_in_bundle(bundle: Bundle, figures: Figures) -> Bundle:
    """Put the figures in the bundle and its card, in place of earlier ones for the same data."""

    def subject(evaluation: Figures) -> tuple[list[str], str]:
        return list(evaluation["data"]["sources"]), evaluation["data"]["split"]

    by_subject = {str(subject(e)): e for e in (*bundle.manifest.evaluations, figures)}
    changes = {"evaluations": list(by_subject.values())}
    return describe(bundle.folder, bundle.manifest.model_copy(update=changes))
