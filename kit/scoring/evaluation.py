"""Scores a classifier on labelled films."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from kit.datasets.layouts.nih_expert import read_readers
from kit.datasets.loading import load_for_model
from kit.datasets.relabel import FITS_NO_CLASS, abnormal_truth
from kit.datasets.studies import Studies
from kit.errors import KitError
from kit.files import as_paths
from kit.imaging.reader import read_film
from kit.labels import ABNORMAL, NORMAL
from kit.rendering import jpeg_uri, with_interval
from kit.scoring import plots, summary
from kit.scoring.metrics import Metrics, bootstrap_weights
from kit.scoring.patient_data import patient_gain
from kit.scoring.readers import beside_readers
from kit.scoring.results import (
    Evaluator,
    Request,
    Scored,
    describe_evaluation,
    frontal_in,
    read_studies,
    rows_of_split,
    score,
    write_evaluation,
)
from kit.serving.classifier import Classifier
from kit.serving.decisions import grade
from kit.serving.predictor import OK

_MISSES_PER_LABEL = 2
_THUMBNAIL_SIDE = 256


class _Miss(NamedTuple):
    label: str
    probability: float
    row: int  # In the predictions table, not counting its header.
    image: str | None


def evaluate_classifier(request: Request) -> Metrics:
    model, data, out, split, where, uncertain = request
    classifier = Classifier(model)
    multiclass = classifier.manifest.multiclass
    studies = load_for_model(data, multiclass, classifier.labels, where, uncertain)
    return evaluate_studies(
        classifier, frontal_in(studies, split), split, out, where, as_paths(data)
    )


def evaluate_studies(
    classifier: Classifier,
    studies: Studies,
    split: str,
    out: Path | None,
    where: Sequence[str] = (),
    data: Sequence[Path] = (),
) -> Metrics:
    """Rows outside `split` only inform the baselines. Readers' tables are looked for in `data`."""
    studies = studies.with_labels(classifier.labels)
    chosen = rows_of_split(studies, split)
    unplaced = ~chosen & (studies.table["split"] == "")
    scored = score(classifier, studies.exclude(unplaced, "in no split").select(chosen | unplaced))
    if scored.studies.targets.isna().all(axis=None):
        raise KitError(f"the data has none of the model's labels: {', '.join(classifier.labels)}")
    training = studies.select(~chosen & (studies.table["left_out"] == "")).in_split("train")
    points, targets = classifier.manifest.operating_points, scored.targets
    weights = bootstrap_weights(scored.studies.patients())
    metrics = describe_evaluation(classifier.bundle, scored.studies, split, scored.left_out, where)
    metrics |= summary.ranking(targets, scored.probabilities, points, weights)
    if classifier.manifest.multiclass:
        metrics |= summary.top_class(targets, scored.probabilities, points, weights)
    else:
        metrics |= summary.at_thresholds(targets, _grades(classifier, scored), points, weights)
    truth, scores = _with_abnormality(scored)
    if ABNORMAL in scores and truth[ABNORMAL].nunique() == 2:
        pair = truth[ABNORMAL].to_numpy(), scores[ABNORMAL].to_numpy()
        metrics["abnormality"] = summary.abnormality(*pair, weights)
    readers = {
        name: calls.reindex(columns=truth.columns)
        for path in data
        for name, calls in read_readers(path, scored.studies.table["path"]).items()
        if calls.notna().any(axis=None)
    }
    if readers:
        metrics["readers"] = beside_readers(truth, scores, readers, weights)
    metrics["headline"] = _headline(metrics)
    metrics |= summary.by_subgroup(scored, weights)
    if len(scored.studies.sources) > 1:
        metrics["source_alone"] = summary.source_alone(scored.studies, training, weights)
    if localisation := summary.pointing(scored, training, weights):
        metrics["localisation"] = localisation
    if classifier.takes_patient_data:
        metrics["patient_data"] = patient_gain(classifier, scored, training, weights)
    others = studies.select(chosen & (studies.table["left_out"] == FITS_NO_CLASS))
    if len(others):
        outcomes = read_studies(classifier, others)
        said = Counter(outcome.reading.most_likely() for outcome in outcomes if outcome.reading)
        metrics["other_findings"] = dict(said.most_common())
    if out:
        _write(out, metrics, scored, classifier)
    return metrics


def _grades(classifier: Classifier, scored: Scored) -> np.ndarray:
    """As served, and also what would be said of the labels that are not validated."""
    points = classifier.manifest.operating_points
    points = [point.model_copy(update={"validated": True}) for point in points]
    films = zip(scored.readings, scored.studies.patient_data(), strict=True)
    decided = (classifier.decide(reading.logits, patient, points) for reading, patient in films)
    return np.array([list(map(grade, points, calls, chances)) for chances, calls in decided])


def _with_abnormality(scored: Scored) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The truth and the probabilities, by label. `abnormality` is scored as `abnormal`."""
    truth = scored.studies.targets
    scores = pd.DataFrame(scored.probabilities, columns=truth.columns)
    if scored.readings[0].abnormality is None or ABNORMAL in truth:
        return truth, scores
    return (
        truth.assign(**{ABNORMAL: abnormal_truth(scored.studies)}),
        scores.assign(**{ABNORMAL: [reading.abnormality for reading in scored.readings]}),
    )


def _headline(metrics: Metrics) -> str:
    lines = []
    if (readers := metrics.get("readers")) and readers["labels"]:
        count, area = len(readers["labels"]), with_interval(readers["macro_auroc"])
        lines.append(f"Mean AUROC of the {count} findings with enough cases: {area}")
        for name, reader in readers["by_reader"].items():
            own, specificity, model = (with_interval(r, 2) for r in reader["mean"].values())
            lines.append(
                f"Reader {name}{', who set the truth' * reader['set_the_truth']}: mean sensitivity "
                f"{own} at specificity {specificity}; the model's there is {model}"
            )
    if "abnormality" in metrics:
        lines.append(f"AUROC of abnormality {with_interval(metrics['abnormality']['auroc'])}")
    return "\n".join([*lines, f"Macro AUROC {with_interval(metrics['macro_auroc'])}"])


def _write(out: Path, metrics: Metrics, scored: Scored, classifier: Classifier) -> None:
    manifest = classifier.manifest
    points = manifest.operating_points
    figures = {"curves": plots.label_curves(scored.targets, scored.probabilities, points)}
    by_reader = metrics.get("readers", {}).get("by_reader", {})
    if any(reader["labels"] for reader in by_reader.values()):
        figures["readers"] = plots.reader_points(*_with_abnormality(scored), by_reader)
    if manifest.multiclass:
        matrix = {manifest.system: np.array(metrics["confusion_matrix"])}
        figures["confusion_matrix"] = plots.confusion_matrices(matrix, manifest.labels)
    write_evaluation(
        out,
        metrics,
        "evaluation.html",
        figures,
        (scored.columns, scored.rows),
        manifest=manifest,
        misses=_worst_misses(scored, classifier),
        common_positives=summary.COMMON_POSITIVES,
        min_films=summary.MIN_FILMS,
    )


def _worst_misses(scored: Scored, classifier: Classifier) -> list[_Miss]:
    """For each label, the positives that got the lowest probability."""
    row_numbers = [number for number, row in enumerate(scored.rows, start=1) if row["status"] == OK]
    probabilities, misses = scored.probabilities, []
    for column, label in enumerate(scored.studies.labels):
        missed = [
            film
            for film in np.flatnonzero(scored.targets[:, column] == 1).tolist()
            if label != NORMAL and not _was_called(scored, film, label)
        ]
        for film in sorted(missed, key=probabilities[:, column].__getitem__)[:_MISSES_PER_LABEL]:
            image = _thumbnail(classifier, scored.studies.table["path"][film], label)
            misses.append(_Miss(label, probabilities[film, column], row_numbers[film], image))
    return misses


def _was_called(scored: Scored, film: int, label: str) -> bool:
    reading = scored.readings[film]
    return (
        reading.most_likely() == label if scored.studies.multiclass else label in reading.findings
    )


def _thumbnail(classifier: Classifier, path: str, label: str) -> str | None:
    film = read_film(path, classifier.manifest.preprocessing.least_side)
    if film.burned_in_text:
        return None
    if (reading := classifier.read(film)).activation_maps is None:
        return jpeg_uri(film.pixels, _THUMBNAIL_SIDE)
    return jpeg_uri(reading.heat_map(label).overlay(film.pixels, _THUMBNAIL_SIDE))


EVALUATOR = Evaluator(evaluate_classifier)
