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
from kit.scoring.results import Evaluator, Scored, score
from kit.serving.anatomy import Segmenter
from kit.serving.bundle import MAIN_GRAPH, Bundle, write_bundle
from kit.serving.classifier import PARTNERS, RATIO, Classifier
from kit.serving.decisions import OperatingPoint, calibrated
from kit.serving.examination import LEFT, RIGHT, SIDED, side_of
from kit.serving.gate import GATE_FILE
from kit.serving.manifest import AS_SHIPPED, ENSEMBLE, Calibration
from kit.serving.seen import seen_files

# A finding's thresholds meet these on mined labels, whatever its predictive values.
SPECIFICITY, SENSITIVITY = 0.85, 0.8
# By urgency: the least probability at which a finding is raised, and the most for a denial.
RAISED_FROM = {1: 0.09, 2: 0.08, 3: 0.07, 5: 0.05}
DENIED_UP_TO = {1: 0.08, 2: 0.07, 3: 0.06, 5: 0.04}
# The share of calls that radiologists must agree with, for them to be stated, or raised.
AGREED_TO_STATE, AGREED_TO_RAISE = 0.7, 0.5
STATED_FROM = 0.4  # Where they agree: a probability from mined labels understates theirs.
RATIO_WEIGHT = 10.0  # In cardiomegaly's log odds. Chosen on radiologists' labels for `val`.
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
    members: Sequence[Classifier], studies: Studies, radiologists: Studies, folder: Path
) -> Bundle:
    """The first member gives the features and the gate. `studies` have its labels, and so do the
    `radiologists`' films, whose `val` only checks the thresholds.
    """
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
        RATIO: RATIO_WEIGHT,
        PARTNERS: {one.manifest.system: one.manifest.preprocessing.size for one in partners},
    }
    joined: dict[str, object] = {
        "system": ENSEMBLE,
        "graphs": graphs,
        "details": details,
        "evaluations": [],
    }
    manifest = old.model_copy(update=joined)
    write_bundle(folder, manifest, files)

    ensemble = Classifier(folder)
    val = score(ensemble, studies.in_split("val"))
    rates = stated_prevalence("data", val.studies, studies)
    logits = np.array([reading.logits for reading in val.readings])
    evidence = np.array(list(map(ensemble.abnormality_logit, val.readings)))
    points = fit_graded_points(logits, val.studies, rates, SPECIFICITY, SENSITIVITY)
    checked = score(ensemble, radiologists.in_split("val"))
    fitted = {
        "operating_points": checked_by_radiologists(points, checked),
        "abnormality": fit_abnormality(evidence, abnormal_truth(val.studies, True).to_numpy()),
        "calibration": Calibration(
            sources=val.studies.sources,
            films=len(val.studies),
            specificity=SPECIFICITY,
            sensitivity=SENSITIVITY,
        ),
    }
    manifest = manifest.model_copy(update=fitted)
    tuned = [*val.studies.table["film_hash"], *checked.studies.table["film_hash"]]
    files |= seen_files((), tuned, [one.bundle for one in members])
    write_bundle(folder, manifest, files)

    sides = check_sides(Classifier(folder), studies.usable().in_split("val", "test"))
    sided = [
        label
        for label, counts in sides.items()
        if counts["given"] >= MIN_POSITIVES and counts["right"] >= RIGHT_SIDE * counts["given"]
    ]
    details = details | {SIDED: sided, "sides_against_boxes": sides}
    return write_bundle(folder, manifest.model_copy(update={"details": details}), files)


def checked_by_radiologists(points: list[OperatingPoint], checked: Scored) -> list[OperatingPoint]:
    """Mined labels miss much, most of all what is minor. And one can be foretold well, and yet not
    be what radiologists mean by its name.
    """
    logits = np.array([reading.logits for reading in checked.readings])

    def adjusted(point: OperatingPoint, truth: np.ndarray, scores: np.ndarray) -> OperatingPoint:
        def agree(low: float, high: float, share: float, least: float = MIN_POSITIVES / 2) -> bool:
            judged = truth[(scores > low) & (scores <= high) & ~np.isnan(truth)]
            return len(judged) >= least and judged.sum() >= share * len(judged)

        changes = {}
        if agree(STATED_FROM, 1, AGREED_TO_STATE):
            changes["stated_above"] = STATED_FROM
        elif not agree(point.stated_above, 1, AGREED_TO_STATE, least=0):
            changes["stated_above"] = 1.0
        lowest = RAISED_FROM[1]
        if urgency(point.label) == 1 and agree(lowest, point.present_above or 0, AGREED_TO_RAISE):
            changes["present_above"] = lowest
        return point.model_copy(update=changes)

    return list(map(adjusted, points, checked.targets.T, calibrated(logits, points, False).T))


def check_sides(classifier: Classifier, studies: Studies) -> Metrics:
    """For each boxed finding: how often it is called, gets a side, has a box there, and has
    boxes on both sides.
    """
    segmenter = Segmenter()

    def check(row: int) -> list[tuple[str, str]]:
        film, outcomes = read_film(studies.table["path"][row]).shared(), []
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
                outcomes += [(label, "given"), *[(label, "right")] * (side in boxed)]
                outcomes += [(label, "on_both")] * (len(boxed) == 2)
        return outcomes

    rows = np.flatnonzero(studies.table["boxes"].map(bool)).tolist()
    counts = Counter(outcome for each in ordered_map(check, rows) for outcome in each)
    return {
        label: {kind: counts[label, kind] for kind in ("called", "given", "right", "on_both")}
        for label in classifier.labels
        if counts[label, "called"]
    }


EVALUATOR = Evaluator(evaluate_classifier, fit_graded_points)
