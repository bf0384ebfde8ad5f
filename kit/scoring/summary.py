"""A classifier's `metrics.json`: on all the films, within subgroups, and against boxes."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import pandas as pd

from kit.datasets.studies import Studies
from kit.imaging.preprocess import Region
from kit.scoring import metrics
from kit.scoring.metrics import Estimate, Metrics, estimate, without_bias
from kit.scoring.results import Scored
from kit.serving.decisions import ABSENT, INDETERMINATE, POSSIBLE, PRESENT, OperatingPoint

COMMON_POSITIVES = 15  # With fewer, a label's AUROC is mostly noise.
CURVE_POINTS = 32
MIN_FILMS = 5  # Of each kind, for a label to count in a subgroup's mean.

_CALLS = (PRESENT, INDETERMINATE, ABSENT)
_AGE_EDGES = [0, 18, 40, 60, 80, np.inf]
_AGE_BANDS = ["under 18", "18 to 39", "40 to 59", "60 to 79", "80 and over"]


def common_labels(targets: np.ndarray) -> np.ndarray:
    return (targets == 1).sum(axis=0) >= COMMON_POSITIVES


def labels_to_average(targets: np.ndarray) -> np.ndarray:
    """The common labels, or all of them where none is common."""
    common = common_labels(targets)
    return common | ~common.any()


def ranking(
    targets: np.ndarray,
    probabilities: np.ndarray,
    points: Sequence[OperatingPoint],
    weights: np.ndarray,
) -> Metrics:
    """AUROC, average precision and calibration: by label, and as means over the labels."""
    by_label, areas, errors = {}, [], []
    for point, known, scores in zip(points, targets.T, probabilities.T, strict=True):
        areas.append(metrics.auroc(known, scores, weights))
        at_prevalence = metrics.prevalence_weights(known, point.prevalence).astype(np.float32)
        error = metrics.calibration_error(known, scores, weights * at_prevalence)
        errors.append(np.where(np.isnan(areas[-1]), np.nan, without_bias(error)))
        by_label[point.label] = {
            "positives": int((known == 1).sum()),
            "negatives": int((known == 0).sum()),
            "validated": point.validated,
            "auroc": estimate(areas[-1]),
            "average_precision": estimate(metrics.average_precision(known, scores, weights)),
            "calibration_error": estimate(errors[-1]),
            "curve": compact_curve(known, scores),
        }
    common = common_labels(targets)
    return {
        "macro_auroc": _mean(np.array(areas)),
        "common_labels": [point.label for point, keep in zip(points, common, strict=True) if keep],
        "macro_auroc_common": _mean(np.array(areas)[common]),
        "mean_calibration_error": _mean(np.array(errors)),
        "mean_calibration_error_common": _mean(np.array(errors)[common]),
        "labels": by_label,
    }


def abnormality(truth: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> Metrics:
    return {
        "positives": int((truth == 1).sum()),
        "negatives": int((truth == 0).sum()),
        "auroc": estimate(metrics.auroc(truth, scores, weights)),
        "calibration_error": estimate(
            without_bias(metrics.calibration_error(truth, scores, weights))
        ),
        "curve": compact_curve(truth, scores),
    }


def compact_curve(targets: np.ndarray, scores: np.ndarray) -> dict[str, list[float]]:
    """Evenly spaced points of the ROC curve, with the precision at each: few enough to store."""
    if not ((targets == 1).any() and (targets == 0).any()):
        return {}
    known = ~np.isnan(targets)
    curve = metrics.curves(targets[known], scores[known])
    along = (curve["false_positive_rate"] + curve["sensitivity"]) / 2
    kept = np.unique(np.searchsorted(along, np.linspace(0, 1, CURVE_POINTS)))
    return {name: values[kept].round(3).tolist() for name, values in curve.items()}


def top_class(
    targets: np.ndarray,
    probabilities: np.ndarray,
    points: Sequence[OperatingPoint],
    weights: np.ndarray,
) -> Metrics:
    """How a softmax model's top class does, and how it would if all classes were as common."""
    scores, called = metrics.class_scores(targets, probabilities, weights), probabilities.argmax(1)
    even = probabilities / [point.prevalence for point in points]
    return {
        "accuracy": estimate(scores["accuracy"]),
        "balanced_accuracy": estimate(scores["recall"]),
        "balanced_accuracy_at_equal_prevalence": estimate(
            metrics.class_scores(targets, even, weights)["recall"]
        ),
        "macro_precision": estimate(scores["precision"]),
        "macro_f1": estimate(scores["f1"]),
        "confusion_matrix": metrics.confusion_matrix(targets, probabilities).tolist(),
        "top_class": {
            point.label: _estimates(metrics.rates(targets[:, k], called == k, weights))
            for k, point in enumerate(points)
        },
    }


def at_thresholds(
    targets: np.ndarray, grades: np.ndarray, points: Sequence[OperatingPoint], weights: np.ndarray
) -> Metrics:
    """The rates at each label's thresholds, its films counted by call, and the labels' means."""
    by_label, each = {}, []
    for point, known, graded in zip(points, targets.T, grades.T, strict=True):
        if point.present_above is None or point.absent_below is None:
            continue
        possible = graded == POSSIBLE
        said = np.where(possible, PRESENT, graded)
        by_label[point.label] = {
            "present": _at_threshold(point.present_above, known, said == PRESENT, point, weights),
            "absent": _at_threshold(point.absent_below, known, said != ABSENT, point, weights),
            "positives": {call: int(((said == call) & (known == 1)).sum()) for call in _CALLS},
            "negatives": {call: int(((said == call) & (known == 0)).sum()) for call in _CALLS},
            POSSIBLE: {  # Of those that are called present.
                "positives": int((known[possible] == 1).sum()),
                "negatives": int((known[possible] == 0).sum()),
            },
        }
        # Findings are rare, so accuracy means little without that of never calling one.
        never = metrics.rates(known, np.zeros(len(known), bool), weights)["accuracy"]
        each.append(metrics.rates(known, said == PRESENT, weights) | {"accuracy_of_no_call": never})
    means = {
        name: _mean(np.reshape([rates[name] for rates in each], (-1, len(weights))))
        for name in ("accuracy", "accuracy_of_no_call", "sensitivity", "specificity")
    }
    return {**means, "thresholds": by_label}


def _at_threshold(
    threshold: float,
    targets: np.ndarray,
    called: np.ndarray,
    point: OperatingPoint,
    weights: np.ndarray,
) -> Metrics:
    rates = metrics.rates(targets, called, weights)
    hits, misses = point.prevalence * np.array([rates["sensitivity"], 1 - rates["sensitivity"]])
    rejections = (1 - point.prevalence) * rates["specificity"]
    alarms = (1 - point.prevalence) * (1 - rates["specificity"])
    rates["ppv_at_prevalence"] = metrics.ratio(hits, hits + alarms)
    rates["npv_at_prevalence"] = metrics.ratio(rejections, rejections + misses)
    return {"threshold": threshold, **_estimates(rates)}


def _estimates(rates: dict[str, np.ndarray]) -> dict[str, Estimate]:
    return {name: estimate(values) for name, values in rates.items()}


def _mean(by_label: np.ndarray) -> Estimate:
    return estimate(metrics.mean_of_known(by_label))


def by_subgroup(scored: Scored, weights: np.ndarray) -> Metrics:
    table = scored.studies.table
    bands = pd.cut(table["age"], _AGE_EDGES, right=False, labels=_AGE_BANDS)
    groupings = {
        "source": table["source"],
        "sex": table["sex"],
        "age": bands,
        "view": table["view"],
    }
    return {
        f"by_{name}": {
            str(group): _within(scored, rows, weights)
            for group, rows in values.groupby(values, observed=True).indices.items()
            if group
        }
        for name, values in groupings.items()
    }


def source_alone(scored: Studies, others: Studies, weights: np.ndarray) -> Metrics:
    """AUROC of giving each film its source's label rates, taken from `others` where they can be."""
    sources = scored.table["source"]
    own = scored.targets.groupby(sources).mean()
    known = others.targets.groupby(others.table["source"]).mean().combine_first(own)
    guesses = known.fillna(0).loc[sources]
    areas = {
        label: metrics.auroc(scored.targets[label].to_numpy(), guesses[label].to_numpy(), weights)
        for label in scored.labels
    }
    return {
        "macro_auroc": estimate(metrics.mean_of_known(np.array(list(areas.values())))),
        "auroc": {label: estimate(area) for label, area in areas.items()},
    }


def _within(scored: Scored, rows: np.ndarray, weights: np.ndarray) -> Metrics:
    probabilities, weights = scored.probabilities[rows], weights[:, rows]
    by_label, counted = {}, []
    for column, label in enumerate(scored.studies.labels):
        targets = scored.targets[rows, column]
        positives, negatives = int((targets == 1).sum()), int((targets == 0).sum())
        if not positives:
            continue
        area = metrics.auroc(targets, probabilities[:, column], weights)
        by_label[label] = {"positives": positives, "negatives": negatives, "auroc": estimate(area)}
        if scored.studies.multiclass:
            called = probabilities.argmax(axis=1) == column
            by_label[label]["recall"] = estimate(
                metrics.rates(targets, called, weights)["sensitivity"]
            )
        if min(positives, negatives) >= MIN_FILMS:
            counted.append(area)
    mean = estimate(metrics.mean_of_known(np.reshape(counted, (-1, len(weights)))))
    return {"films": len(rows), "macro_auroc": mean, "counted": len(counted), "labels": by_label}


def pointing(scored: Scored, training: Studies, weights: np.ndarray) -> Metrics | None:
    """How often a heat map's peak is inside the box, beside always pointing at the usual place.

    That place is from the scored boxes where `training` has none. `None` without boxes or maps.
    """
    trained, own = _mean_centres(training), _mean_centres(scored.studies)
    rows, labels, hits = [], [], []
    for row, boxes in enumerate(scored.studies.table["boxes"]):
        if scored.readings[row].activation_maps is None:
            continue
        for label in sorted({box.label for box in boxes} & set(scored.studies.labels)):
            regions = [box.region for box in boxes if box.label == label]
            points = scored.readings[row].heat_map(label).peak(), trained.get(label, own[label])
            hits.append([_inside(point, regions) for point in points])
            rows.append(row)
            labels.append(label)
    if not rows:
        return None

    def hit_rates(chosen: np.ndarray) -> Metrics:
        drawn = weights[:, rows] * chosen
        ours, baseline = metrics.ratio((drawn @ np.array(hits)).T, drawn.sum(axis=1))
        return {
            "boxes": int(chosen.sum()),
            "heat_map": estimate(ours),
            "mean_box": estimate(baseline),
            "gain": estimate(ours - baseline),
        }

    return {
        "mean_box_from": "train" if set(labels) <= set(trained) else "the scored films",
        "all": hit_rates(np.ones(len(rows), bool)),
        "labels": {label: hit_rates(np.array(labels) == label) for label in sorted(set(labels))},
    }


def _mean_centres(studies: Studies) -> dict[str, tuple[float, float]]:
    centres = defaultdict(list)
    for boxes in studies.table["boxes"]:
        for label, (left, top, right, bottom) in boxes:
            centres[label].append(((left + right) / 2, (top + bottom) / 2))
    return {label: tuple(np.mean(points, axis=0)) for label, points in centres.items()}


def _inside(point: tuple[float, float], regions: Sequence[Region]) -> bool:
    return any(r.left <= point[0] <= r.right and r.top <= point[1] <= r.bottom for r in regions)
