"""Scores a model on labelled films, and writes the three files of an evaluation."""

from collections import Counter
from pathlib import Path

from kit.datasets.loading import load_for_model
from kit.datasets.relabel import FITS_NO_CLASS
from kit.datasets.studies import Studies
from kit.errors import KitError
from kit.scoring import subgroups, summary
from kit.scoring.intervals import bootstrap_weights
from kit.scoring.localisation import pointing
from kit.scoring.page import evaluation_page
from kit.scoring.patient_gain import patient_gain
from kit.scoring.results import (
    PREDICTIONS_FILE,
    Request,
    describe_data,
    rows_of_split,
    write_results,
)
from kit.scoring.scored import read_studies, score
from kit.scoring.summary import Figures
from kit.serving.classifier import Classifier
from kit.serving.predictions import columns, write_rows


def evaluate_classifier(request: Request) -> Figures:
    model, data, out, split, where, uncertain = request
    classifier = Classifier(model)
    exclusive = classifier.manifest.exclusive
    studies = load_for_model(data, exclusive, classifier.labels, where, uncertain)
    return evaluate_studies(classifier, studies, split, out)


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
        "data": describe_data(scored.studies, split, scored.left_out, classifier.bundle),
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
        write_rows(out / PREDICTIONS_FILE, columns(classifier), scored.rows)
        write_results(out, figures, evaluation_page(figures, scored, manifest))
    return figures
