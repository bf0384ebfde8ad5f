"""Joins classifiers into the ensemble that `kit.read` uses, and chooses its grades and sides."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from kit.datasets.relabel import abnormal_truth
from kit.datasets.studies import Studies
from kit.errors import KitError
from kit.imaging.reader import read_film
from kit.labels import OPACITY, urgency
from kit.parallel import ordered_map
from kit.scoring.calibration import (
    MIN_POSITIVES,
    fit_abnormality,
    fit_operating_points,
    stated_prevalence,
    thresholds,
)
from kit.scoring.evaluation import evaluate_classifier
from kit.scoring.metrics import Metrics
from kit.scoring.results import Evaluator, score
from kit.serving.anatomy import Segmenter
from kit.serving.bundle import MAIN_GRAPH, Bundle, write_bundle
from kit.serving.classifier import PARTNERS, Classifier
from kit.serving.decisions import OperatingPoint
from kit.serving.examination import LEFT, RIGHT, SIDED, side_of
from kit.serving.gate import GATE_FILE
from kit.serving.manifest import AS_SHIPPED, ENSEMBLE, Calibration
from kit.serving.seen import seen_files

# No finding's thresholds fall short of these, whatever its predictive values.
SPECIFICITY, SENSITIVITY = 0.85, 0.8
# By urgency: the least probability at which a finding is raised, and the most for a denial.
RAISED_FROM = {1: 0.25, 2: 0.2, 3: 0.12, 5: 0.08}
DENIED_UP_TO = {1: 0.08, 2: 0.06, 3: 0.05, 5: 0.03}
RIGHT_SIDE = 0.9  # Of the boxed findings that get a side.

_BOXED_AS = {OPACITY: ("consolidation", "infiltration", "pneumonia"), "cardiomegaly": ()}


def by_predictive_value(
    point: OperatingPoint,
    targets: np.ndarray,
    scores: np.ndarray,
    specificity: float,
    sensitivity: float,
) -> dict[str, float]:
    """A calibrated probability is the predictive value of the films that have it on `val`."""
    least, level = thresholds(targets, scores, specificity, sensitivity), urgency(point.label)
    raised = max(least["present_above"], RAISED_FROM[level])
    return {
        "present_above": raised,
        "absent_below": min(least["absent_below"], DENIED_UP_TO[level]),
    }


fit_graded_points = partial(fit_operating_points, choose=by_predictive_value)


def write_ensemble(
    members: Sequence[Classifier], studies: Studies, prevalence: str, folder: Path
) -> Bundle:
    """The first member gives the features and the gate. `studies` have its labels."""
    main, *partners = members
    old = main.manifest
    for partner in partners:
        steps = partner.manifest.preprocessing.model_copy(update={"size": old.preprocessing.size})
        ours, theirs = ((one.labels, one.further_targets) for one in (main, partner))
        if ours != theirs or steps != old.preprocessing:
            raise KitError(f"{partner.bundle.folder} has other labels or preprocessing")
    names = [member.manifest.system for member in members]
    graphs, files = {}, {GATE_FILE: main.bundle.verified(GATE_FILE).read_bytes()}
    for key, name, member in zip([MAIN_GRAPH, *names[1:]], names, members, strict=True):
        graph = member.manifest.graphs[MAIN_GRAPH]
        graphs[key] = graph.model_copy(update={"file": f"{name}.tflite"})
        files[graphs[key].file] = member.bundle.verified(graph.file).read_bytes()
    details = {name: value for name, value in old.details.items() if name not in AS_SHIPPED}
    details |= {
        "members": names,
        PARTNERS: {one.manifest.system: one.manifest.preprocessing.size for one in partners},
    }
    joined = {"system": ENSEMBLE, "graphs": graphs, "details": details, "evaluations": []}
    manifest = old.model_copy(update=joined)
    write_bundle(folder, manifest, files)

    ensemble = Classifier(folder)
    val = score(ensemble, studies.in_split("val"))
    rates = stated_prevalence(prevalence, val.studies, studies)
    logits = np.array([reading.logits for reading in val.readings])
    evidence = np.array(list(map(ensemble.abnormality_logit, val.readings)))
    goals = {"specificity": SPECIFICITY, "sensitivity": SENSITIVITY}
    fitted = {
        "operating_points": fit_graded_points(logits, val.studies, rates, **goals),
        "abnormality": fit_abnormality(evidence, abnormal_truth(val.studies, True).to_numpy()),
        "calibration": Calibration(sources=val.studies.sources, films=len(val.studies), **goals),
    }
    manifest = manifest.model_copy(update=fitted)
    files |= seen_files((), val.studies.table["film_hash"], [one.bundle for one in members])
    write_bundle(folder, manifest, files)

    sides = check_sides(Classifier(folder), studies.usable().in_split("val", "test"))
    sided = [
        label
        for label, counts in sides.items()
        if counts["given"] >= MIN_POSITIVES and counts["right"] >= RIGHT_SIDE * counts["given"]
    ]
    details = details | {SIDED: sided, "sides_against_boxes": sides}
    return write_bundle(folder, manifest.model_copy(update={"details": details}), files)


def check_sides(classifier: Classifier, studies: Studies) -> Metrics:
    """For each boxed finding: how often it is called, gets a side, and has all its boxes there."""
    segmenter = Segmenter()

    def check(row: int) -> list[tuple[str, str]]:
        film, outcomes = read_film(studies.table["path"][row]), []
        reading, anatomy = classifier.read(film), segmenter.read(film)
        for label in reading.findings:
            centres = [
                (region.left + region.right) / 2
                for name, region in studies.table["boxes"][row]
                if label in _BOXED_AS.get(name, (name,))
            ]
            outcomes += [(label, "called")] * bool(centres)
            if centres and (side := side_of(reading.heat_map(label), anatomy)):
                boxed = {RIGHT if x < (anatomy.midline or 0) else LEFT for x in centres}
                outcomes += [(label, "given"), *[(label, "right")] * (boxed == {side})]
        return outcomes

    rows = np.flatnonzero(studies.table["boxes"].map(bool)).tolist()
    counts = Counter(outcome for each in ordered_map(check, rows) for outcome in each)
    return {
        label: {kind: counts[label, kind] for kind in ("called", "given", "right")}
        for label in classifier.labels
        if counts[label, "called"]
    }


EVALUATOR = Evaluator(evaluate_classifier, fit_graded_points)
