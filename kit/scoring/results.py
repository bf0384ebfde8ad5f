"""What the evaluations of all the systems share: the rows that they score, and the one writer."""

import json
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pandas as pd

from kit import outputs
from kit.datasets.accession import key_heading, match_table
from kit.datasets.credits import SYNTHETIC_SOURCE, credit
from kit.datasets.matching import match_names
from kit.datasets.pairing import MATCHED_WITH
from kit.datasets.scan import UNREADABLE, count_unreadable, with_header_facts
from kit.datasets.studies import SPLITS, Studies
from kit.datasets.tables import cell_error, read_table, write_table
from kit.errors import KitError
from kit.files import PathLike, fingerprint, write_text
from kit.imaging import duplicates
from kit.imaging.film import Film
from kit.labels import label_name, snake_case
from kit.parallel import progress
from kit.rendering import data_uri, render
from kit.scoring.metrics import Metrics
from kit.serving.bundle import Bundle, describe
from kit.serving.decisions import OperatingPoint
from kit.serving.gate import MAY_BE_LATERAL, without_laterals
from kit.serving.predictions import columns, write_rows
from kit.serving.predictor import OK, REFUSED, SKIPPED, Cells, Outcome, Predictor, Reading
from kit.serving.seen import read_record

if TYPE_CHECKING:
    from matplotlib.figure import Figure

ALL, UNKNOWN = "all", "unknown"
SEEN_IS_UNKNOWN = (
    "How many of these films the model was fitted to is unknown: it has no whole record."
)
METRICS_FILE, REPORT_FILE, PREDICTIONS_FILE = "metrics.json", "report.html", "predictions.csv"
SPLIT_FILE = "split.csv"
_NOTHING = np.empty(0)
_NAME_NOBODY = ("sex", "view", "age", "split", "source")  # Columns whose values a card may show.


class Request(NamedTuple):
    """What `kit.evaluate` asks of a system's evaluation."""

    model: PathLike
    data: PathLike | Sequence[PathLike]
    out: Path | None
    split: str
    where: Sequence[str]
    uncertain: str


class Evaluator(NamedTuple):
    """A system's Keras-free half."""

    evaluate: Callable[..., Metrics]  # Takes a `Request`, and the options that the user has set.
    fit_operating_points: Callable[..., list[OperatingPoint]] | None = None  # If not the usual way.


@dataclass(frozen=True)
class Scored:
    studies: Studies  # The films that were read, and so have a reading and a `film_hash`.
    readings: list[Reading]
    columns: list[str]
    rows: list[Cells]  # Of the predictions table, also for the files that were refused.
    left_out: dict[str, int]

    @cached_property
    def targets(self) -> np.ndarray:
        return self.studies.targets.to_numpy()

    @cached_property
    def probabilities(self) -> np.ndarray:
        return np.array([reading.probabilities for reading in self.readings])


class Seen(NamedTuple):
    """For each film, whether a model has seen it."""

    trained: np.ndarray
    tuned: np.ndarray
    certain: bool  # Without a whole record, any other film may have been seen too.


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


def frontal_in(studies: Studies, split: str) -> Studies:
    """Exclude the split's unmarked laterals. Each costs a pass of chexnet, so other rows stay."""
    unsure = studies.table[MAY_BE_LATERAL].eq(True) & rows_of_split(studies, split)
    return without_laterals(studies.assign(**{MAY_BE_LATERAL: unsure}))


def read_studies(predictor: Predictor, studies: Studies) -> Iterable[Outcome]:
    return progress(predictor.read_files(studies.inputs()), "Scoring", len(studies))


def score(predictor: Predictor, studies: Studies, with_features: bool = False) -> Scored:
    """Features and heat maps are large, so only `with_features` keeps them, or a film's boxes."""
    wanted = studies.table.index[studies.table["left_out"] == ""]
    readings, rows, facts = [], [], []
    usable = studies.usable()
    truths = truth_cells(usable.with_labels(predictor.labels).targets)
    outcomes = read_studies(predictor, usable)
    for outcome, truth, boxes in zip(outcomes, truths, usable.table["boxes"], strict=True):
        rows.append(outcome.row() | truth)
        if (film := outcome.film) and outcome.reading:
            reading = replace(outcome.reading, feature_map=None)
            if not (with_features or boxes):
                reading = replace(reading, features=_NOTHING, activation_maps=None, selected=None)
            readings.append(reading)
            facts.append((OK, film.age, film.sex, film.view, hash_of(film)))
        else:
            facts.append((left_out_for(outcome.status), None, "", "", b""))
    found = pd.DataFrame(facts, wanted, ["status", "age", "sex", "view", "film_hash"])
    found = found.reindex(studies.table.index)
    studies = with_header_facts(studies, found).assign(film_hash=found["film_hash"])
    studies = studies.exclude(found["status"] != OK, found["status"])
    names = [*columns(predictor), *truths[0]]
    return Scored(studies.usable(), readings, names, rows, studies.excluded_counts())


def left_out_for(status: str) -> str:
    return status.replace(REFUSED, UNREADABLE).removeprefix(SKIPPED)


def truth_cells(targets: pd.DataFrame) -> list[Cells]:
    """Each row's `y_<label>`: 1, 0, or blank if unknown."""
    names = [f"y_{label}" for label in targets]
    rows = targets.to_numpy(float).tolist()
    return [dict(zip(names, map({0: 0, 1: 1}.get, row), strict=True)) for row in rows]


def hash_of(film: Film) -> bytes:
    return duplicates.film_hash(duplicates.signature(film.pixels))


def seen_films(bundle: Bundle, studies: Studies) -> Seen:
    """By the bundle's record. Where that is not whole, its run folder still knows the paths."""
    record, table, run = read_record(bundle), studies.table, bundle.folder.parent
    trained, tuned = (duplicates.has_match(table["film_hash"], known) for known in record[:2])
    if not record.whole and outputs.kind_of(run / SPLIT_FILE) is outputs.Kind.RUN:
        listed, paths = _read_split(run), table["path"].map(os.path.abspath)
        trained |= paths.isin(listed["path"][listed["split"] == "train"]).to_numpy()
        tuned |= paths.isin(listed["path"][listed["split"] == "val"]).to_numpy()
    return Seen(trained, tuned, record.whole)


def describe_evaluation(
    bundle: Bundle | None,
    studies: Studies,
    split: str,
    left_out: Mapping[str, int],
    where: Sequence[str] = (),
) -> Metrics:
    """How every `metrics.json` starts: what was scored, and what limits the scores.

    `studies` are the films that were scored. Another tool's results have no `bundle`.
    """
    table, conditions = studies.table, [where] if isinstance(where, str) else where
    data: Metrics = {
        "sources": {source: credit(source) for source in studies.sources},
        "synthetic": SYNTHETIC_SOURCE in studies.sources,
        "split": split if (table["split"] != "").any() else ALL,
        "where": " and ".join(_shown(condition, studies.labels) for condition in conditions),
        "matched_with": next(iter(table.get(MATCHED_WITH, ())), ""),
        "films": len(studies),
        "patients": len(set(studies.patients())),
        "films_without_patient_id": int((table["patient_id"] == "").sum()),
        "films_fitted_to": UNKNOWN,
        "left_out": dict(left_out),
    }
    caution = SEEN_IS_UNKNOWN
    if bundle:
        films = zip(table["film_hash"], studies.targets.to_numpy().tolist(), strict=True)
        data["checksum"] = fingerprint(sorted(map(repr, films)))
        trained, tuned, certain = seen_films(bundle, studies)
        if (count := int((trained | tuned).sum())) or certain:
            data["films_fitted_to"] = count
            caution = (
                f"The model was trained or calibrated on {'' if certain else 'at least '}{count} "
                "of these films, so these scores are too high."
            )
    points = bundle.manifest.operating_points if bundle else []
    synthetic = bool(bundle and bundle.manifest.synthetic)
    cautions = {
        caution: data["films_fitted_to"] != 0,
        "Scored on synthetic phantoms, which say nothing about real films.": data["synthetic"],
        "This model was fitted to synthetic phantoms.": synthetic and not data["synthetic"],
    }
    return {
        "system": bundle.manifest.system if bundle else "",
        "model_is_synthetic": synthetic,
        "cautions": [text for text, holds in cautions.items() if holds],
        "not_validated": [point.label for point in points if not point.validated],
        "data": data,
    }


def _shown(condition: str, labels: Sequence[str]) -> str:
    """A `--where` for a card. Its values are left out unless they cannot identify anybody."""
    name, *rest = re.split(r"\s*(!=|>=|<=|==?|>|<)\s*", condition.strip(), maxsplit=1)
    harmless = snake_case(name) in _NAME_NOBODY or label_name(name) in labels
    if harmless and rest and re.fullmatch(r"[\w ,.+-]*", rest[1]):
        return snake_case(name) + "".join(rest)
    return f"{snake_case(name)} is filtered"


def write_evaluation(
    out: Path,
    metrics: Metrics,
    template: str,
    figures: Mapping[str, "Figure"],
    predictions: tuple[Sequence[str], Sequence[Cells]],
    **values: object,
) -> None:
    """Write the predictions' columns and rows, each figure as `NAME.png`, the page and the metrics.

    `template` extends `evaluation_base.html`, and is given `metrics` as `m`, and `values`.
    """
    from kit.scoring import plots  # Matplotlib is slow to import.

    files = {name: out / f"{name}.png" for name in figures}
    films = (row["path"] for row in predictions[1])
    outputs.check([outputs.Output(file, outputs.Kind.FIGURE) for file in files.values()], films)
    write_rows(out / PREDICTIONS_FILE, *predictions)
    pictures = {}
    for name, file in files.items():
        plots.save(figures[name], file)
        pictures[name] = data_uri(file.read_bytes(), "png")
    write_text(out / REPORT_FILE, render(template, m=metrics, pictures=pictures, **values))
    write_text(out / METRICS_FILE, json.dumps(metrics, indent=1, allow_nan=False))


def read_predictions(path: Path, films: pd.Series) -> pd.DataFrame:
    """The rows of any tool's table that are about `films`, each under the `path` of its film.

    A row names a film by its file, or a study's films by accession number or study UID.
    """
    files = films.unique().tolist()
    if key_heading(path):
        match = match_table(path, files)
        exams = match.rows["exam"]
        if (twice := exams.duplicated() & (exams >= 0)).any():
            raise KitError(f"{path}, row {twice.idxmax()}: an earlier row has that study")
        numbers = match.by_file(exams.index.to_series())
        return match.cells.loc[numbers].assign(path=numbers.index)
    rows = read_table(path, "path")
    if "status" in rows:
        rows = rows[~rows["status"].str.startswith((REFUSED, SKIPPED))]
    found = rows["path"].map(match_names(rows["path"].tolist(), files)).dropna()
    if found.empty:
        raise KitError(f"no film of the data is named in {path}")
    if found.duplicated().any():
        raise cell_error(path, rows["path"], found.duplicated(), "an earlier row has that film")
    return rows.loc[found.index].assign(path=found)


def record_in_bundle(bundle: Bundle, metrics: Metrics) -> Bundle:
    """Put the metrics in the bundle and its card, in place of any for the same films and labels."""
    data = metrics["data"]

    def is_outdated(evaluation: Metrics) -> bool:
        # One that was recorded without a checksum is known by its count of films.
        old = {"where": "", "matched_with": "", "checksum": data["checksum"]} | evaluation["data"]
        same = ("split", "where", "matched_with", "films", "checksum")
        return list(old["sources"]) == list(data["sources"]) and all(
            old[key] == data[key] for key in same
        )

    evaluations = list(bundle.manifest.evaluations)
    at = next((at for at, old in enumerate(evaluations) if is_outdated(old)), len(evaluations))
    evaluations[at : at + 1] = [metrics]
    return describe(bundle.folder, bundle.manifest.model_copy(update={"evaluations": evaluations}))


def write_split(studies: Studies, run: Path, folds: Sequence[int] = ()) -> None:
    """`folds` has, for each row, the fold that tests it, or else 0."""
    table = studies.table[["path", "patient_id", "source", "split", "left_out"]]
    if folds:
        table = table.assign(fold=[str(fold or "") for fold in folds])
    write_table(table.assign(path=table["path"].map(os.path.abspath)), run / SPLIT_FILE)


def unreadable_in(run: Path) -> int:
    return count_unreadable(_read_split(run)["left_out"].value_counts().to_dict())


def _read_split(run: Path) -> pd.DataFrame:
    return pd.read_csv(run / SPLIT_FILE, dtype=str)
