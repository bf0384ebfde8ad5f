"""Scores a model on labelled films, and writes the three files of an evaluation."""

import json
import os
from collections import Counter
from pathlib import Path

import pandas as pd

from kit.datasets.credits import SYNTHETIC_SOURCE, credit
from kit.datasets.relabel import FITS_NO_CLASS
from kit.datasets.split_file import files_fitted_to
from kit.datasets.studies import SPLITS, Studies
from kit.errors import KitError
from kit.files import write_text
from kit.scoring import subgroups, summary
from kit.scoring.intervals import bootstrap_weights
from kit.scoring.localisation import pointing
from kit.scoring.page import evaluation_page
from kit.scoring.patient_gain import patient_gain
from kit.scoring.scored import Scored, read_studies, score
from kit.scoring.summary import Figures
from kit.serving.bundle import Bundle, describe
from kit.serving.classifier import Classifier
from kit.serving.predictions import write_table

ALL = "all"
METRICS_FILE, REPORT_FILE, PREDICTIONS_FILE = "metrics.json", "report.html", "predictions.csv"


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


def evaluate_studies(
    classifier: Classifier, studies: Studies, split: str, out: Path | None
) -> Figures:
    """`studies` has the model's labels. Rows outside `split` only inform the baselines."""
    chosen = rows_of_split(studies, split)
    unplaced = ~chosen & (studies.table["split"] == "")
    scored = score(classifier, studies.leave_out(unplaced, "in no split").select(chosen | unplaced))
    if scored.studies.truth.isna().all(axis=None):
        raise KitError(f"the data has none of the model's labels: {', '.join(classifier.labels)}")
    training = studies.select(~chosen & (studies.table["left_out"] == "")).in_split("train")
    manifest, weights = classifier.manifest, bootstrap_weights(scored.studies.patients())
    inputs = scored.truth, scored.probabilities, manifest.rules, weights
    figures = {
        "system": manifest.system,
        "model_is_synthetic": manifest.synthetic,
        "data": _describe_data(scored, split, files_fitted_to(classifier.bundle.folder.parent)),
        **summary.ranking(*inputs),
        **(summary.top_class if manifest.exclusive else summary.at_thresholds)(*inputs),
        **subgroups.by_subgroup(scored, weights),
    }
    if len(scored.studies.sources) > 1:
        figures["source_alone"] = subgroups.source_alone(scored.studies, training, weights)
    if localisation := pointing(scored, training, weights):
        figures["localisation"] = localisation
    if classifier.takes_patient_data:
        figures["patient_data"] = patient_gain(classifier, scored, training, weights)
    others = studies.select(chosen & (studies.table["left_out"] == FITS_NO_CLASS))
    if len(others):
        outcomes = read_studies(classifier, others)
        said = Counter(outcome.reading.most_likely() for outcome in outcomes if outcome.reading)
        figures["other_findings"] = dict(said.most_common())
    if out:
        write_table(out / PREDICTIONS_FILE, classifier.labels, scored.rows)
        write_text(out / REPORT_FILE, evaluation_page(figures, scored, manifest))
        write_text(out / METRICS_FILE, json.dumps(figures, indent=1, allow_nan=False))
    return figures


def record_in_bundle(bundle: Bundle, figures: Figures) -> Bundle:
    """Put the figures in the bundle and its card, in place of earlier ones for the same data."""

    def subject(evaluation: Figures) -> tuple[list[str], str]:
        return list(evaluation["data"]["sources"]), evaluation["data"]["split"]

    by_subject = {str(subject(e)): e for e in (*bundle.manifest.evaluations, figures)}
    changes = {"evaluations": list(by_subject.values())}
    return describe(bundle.folder, bundle.manifest.model_copy(update=changes))


def _describe_data(scored: Scored, split: str, fitted_to: set[str]) -> Figures:
    studies = scored.studies
    return {
        "sources": {source: credit(source) for source in studies.sources},
        "synthetic": SYNTHETIC_SOURCE in studies.sources,
        "split": split if (studies.table["split"] != "").any() else ALL,
        "films": len(studies),
        "patients": len(set(studies.patients())),
        "films_without_patient_id": int((studies.table["patient_id"] == "").sum()),
        "films_fitted_to": int(studies.table["path"].map(os.path.abspath).isin(fitted_to).sum()),
        "left_out": scored.left_out,
    }
