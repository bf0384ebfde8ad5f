"""Scores a table of another tool's reports."""

import os
from pathlib import Path

import pandas as pd

from kit.datasets.matching import stem
from kit.datasets.pairs import whole_studies
from kit.datasets.tables import cell_error, read_table, require_columns
from kit.errors import KitError
from kit.files import PathLike
from kit.rendering import render
from kit.scoring import report_scores
from kit.scoring.report_pairs import (
    baselines,
    load_targets,
    report_figures,
    study_features,
)
from kit.scoring.results import Request, rows_of_split, write_results
from kit.scoring.summary import Figures
from kit.serving.classifier import Classifier
from kit.serving.predictor import OK


def evaluate_table(
    request: Request,
    reports: PathLike | None = None,
) -> Figures:
    """Its `model` is a table of `path` and `report`. The films themselves need not be there."""
    table, data, out, split, where, uncertain = request
    listed = load_targets(data, where, uncertain, reports, files_needed=False)
    chosen = rows_of_split(listed, split)
    theirs = _their_reports(Path(table), listed.table["path"])
    scored = listed.assign(theirs=theirs).select(chosen)
    scored = scored.leave_out(scored.table["theirs"].isna(), "the table has no report for it")
    studies, films = whole_studies(scored)
    writers = {"table": studies.table["theirs"].tolist()}
    writers["shuffled_images"] = report_scores.shuffled(writers["table"])
    encoder = Classifier("chexnet")
    writers |= baselines(listed.select(~chosen), studies, encoder, study_features(encoder, films))
    figures = report_figures(listed, studies, split, scored.left_out_counts(), None, writers)
    if out:
        write_results(out, figures, render("report_evaluation.html", m=figures))
    return figures


def _their_reports(path: Path, films: pd.Series) -> pd.Series:
    """Matched by file name, and by its folder too where names repeat."""
    rows = read_table(path, "path")
    require_columns(rows, ["report"], path)
    rows = rows[rows["status"] == OK] if "status" in rows else rows
    depth = 2 if films.drop_duplicates().map(os.path.basename).duplicated().any() else 1

    def key(name: str) -> str:
        return stem("/".join(name.replace("\\", "/").split("/")[-depth:]))

    keys = rows["path"].map(key)
    if keys.duplicated().any():
        raise cell_error(path, rows["path"], keys.duplicated(), "an earlier row has that film")
    found = films.map(key).map(rows["report"].set_axis(keys))
    if found.isna().all():
        raise KitError(f"no film of the data is named in {path}")
    return found
