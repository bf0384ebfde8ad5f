"""Metrics for one label, under many weightings of the films at once.

`y_true` is 1, 0 or NaN for unknown. `weights` has a row a weighting, such as a bootstrap draw, and
each result a value a row. A result that is not defined is NaN.
"""

from typing import Any, TypedDict

import numpy as np
from scipy.sparse import csr_array

Metrics = dict[str, Any]  # All or part of a `metrics.json`.

CALIBRATION_BINS = 10
DRAWS = 1000


class Estimate(TypedDict):
    value: float | None
    low: float | None
    high: float | None


def auroc(y_true: np.ndarray, scores: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
    positives, negatives = _by_falling_score(y_true, scores, weights)
    outranking = positives.cumsum(axis=1) - positives / 2
    pairs = positives.sum(axis=1, dtype=float) * negatives.sum(axis=1)
    return ratio((outranking * negatives).sum(axis=1, dtype=float), pairs)


def macro_auroc(
    y_true: np.ndarray, scores: np.ndarray, weights: np.ndarray | None = None
) -> np.ndarray:
    """The mean over columns, a label each."""
    areas = [
        auroc(known, column, weights) for known, column in zip(y_true.T, scores.T, strict=True)
    ]
    return mean_of_known(np.array(areas))


def average_precision(
    y_true: np.ndarray, scores: np.ndarray, weights: np.ndarray | None = None
) -> np.ndarray:
    positives, negatives = _by_falling_score(y_true, scores, weights)
    precision = ratio(positives.cumsum(axis=1), (positives + negatives).cumsum(axis=1))
    return ratio(np.nansum(precision * positives, axis=1, dtype=float), positives.sum(axis=1))


def curves(y_true: np.ndarray, scores: np.ndarray) -> dict[str, np.ndarray]:
    """The points of the ROC and precision-recall curves."""
    hits, alarms = (counts[0].cumsum() for counts in _by_falling_score(y_true, scores, None))
    return {
        "false_positive_rate": ratio(alarms, alarms[-1]),
        "sensitivity": ratio(hits, hits[-1]),
        "precision": ratio(hits, hits + alarms),
    }


def sensitivity_at(
    y_true: np.ndarray, scores: np.ndarray, specificity: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """The best that a threshold gives with at least that specificity, of which each row has one."""
    hits, alarms = (n.cumsum(axis=1) for n in _by_falling_score(y_true, scores, weights))
    allowed = alarms <= (1 - specificity[:, None] + 1e-6) * alarms[:, -1:]
    return ratio((hits * allowed).max(axis=1), hits[:, -1] * (alarms[:, -1] > 0))


def rates(y_true: np.ndarray, called: np.ndarray, weights: np.ndarray) -> dict[str, np.ndarray]:
    """What follows from calling some films positive."""
    hits, misses, alarms, rejections = (
        weights @ ((y_true == actual) & (called == said)).astype(weights.dtype)
        for actual, said in ((1, True), (1, False), (0, True), (0, False))
    )
    return {
        "accuracy": ratio(hits + rejections, hits + misses + alarms + rejections),
        "sensitivity": ratio(hits, hits + misses),
        "specificity": ratio(rejections, rejections + alarms),
        "ppv": ratio(hits, hits + alarms),
        "npv": ratio(rejections, rejections + misses),
        "f1": ratio(2 * hits, 2 * hits + misses + alarms),
    }


def class_scores(
    y_true: np.ndarray, probabilities: np.ndarray, weights: np.ndarray
) -> dict[str, np.ndarray]:
    """The top class's accuracy, and its precision, recall and F1 as means over the true classes.

    A class that is never called has a precision of 0, as in scikit-learn.
    """
    called = probabilities.argmax(axis=1)
    each = [rates(known, called == k, weights) for k, known in enumerate(y_true.T)]
    absent = np.isnan([one["sensitivity"] for one in each])
    means = {
        name: mean_of_known(np.where(absent, np.nan, np.nan_to_num([one[key] for one in each])))
        for name, key in (("precision", "ppv"), ("recall", "sensitivity"), ("f1", "f1"))
    }
    return {"accuracy": mean(y_true.argmax(axis=1) == called, weights), **means}


def confusion_matrix(y_true: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """A row a true class, and a column a top class."""
    counts = np.zeros((y_true.shape[1],) * 2, int)
    np.add.at(counts, (y_true.argmax(axis=1), probabilities.argmax(axis=1)), 1)
    return counts


def prevalence_weights(y_true: np.ndarray, prevalence: float) -> np.ndarray:
    """A weight a film that gives the positives this share of the whole."""
    positive, negative = y_true == 1, y_true == 0
    each = prevalence / max(1, positive.sum()), (1 - prevalence) / max(1, negative.sum())
    return positive * each[0] + negative * each[1]


def calibration_error(
    y_true: np.ndarray, probabilities: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Expected calibration error, over bins of equal width."""
    bins = np.minimum(probabilities * CALIBRATION_BINS, CALIBRATION_BINS - 1).astype(int)
    gaps = np.eye(CALIBRATION_BINS)[bins] * np.nan_to_num(y_true - probabilities)[:, None]
    gaps = gaps.astype(np.result_type(weights, np.float32))  # Or the weights would be copied.
    return ratio(np.abs(weights @ gaps).sum(axis=1), weights @ ~np.isnan(y_true))


def ratio(top: np.ndarray, bottom: np.ndarray) -> np.ndarray:
    return top / np.where(bottom > 0, bottom, np.nan)


def mean(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return ratio(weights @ values, weights.sum(axis=1))


def mean_of_known(values: np.ndarray) -> np.ndarray:
    """The mean along the first axis, of the values that are not NaN."""
    return ratio(np.nansum(values, axis=0), np.sum(~np.isnan(values), axis=0))


def bootstrap_weights(patients: np.ndarray, seed: int = 0) -> np.ndarray:
    """How often each film is drawn. The first row is the data itself, the others are draws."""
    distinct, patient_of_film = np.unique(patients, return_inverse=True)
    count, random = len(distinct), np.random.default_rng(seed)
    # The metrics gather films, so each film's draws lie together.
    weights = np.ones((1 + DRAWS, len(patients)), np.float32, order="F")
    for row in weights[1:]:
        row[:] = np.bincount(random.integers(count, size=count), minlength=count)[patient_of_film]
    return weights


def without_bias(errors: np.ndarray) -> np.ndarray:
    """Centre the draws on the value: resampling adds noise, which only ever raises an error."""
    return np.r_[errors[0], (errors[1:] - mean_of_known(errors[1:]) + errors[0]).clip(min=0)]


def estimate(values: np.ndarray) -> Estimate:
    """Sum up a metric that was computed under `bootstrap_weights`."""
    draws = values[1:][~np.isnan(values[1:])]
    if np.isnan(values[0]) or not len(draws):
        return Estimate(value=None, low=None, high=None)
    value, low, high = (round(float(x), 5) for x in (values[0], *np.percentile(draws, [2.5, 97.5])))
    return Estimate(value=value, low=low, high=high)


def _by_falling_score(
    y_true: np.ndarray, scores: np.ndarray, weights: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """The weight of the positives, and of the negatives, at each distinct score.

    With `weights`, a run of scores that no positive has counts as one. That changes no metric, and
    findings are rare.
    """
    distinct, rank = np.unique(-np.asarray(scores), return_inverse=True)
    if weights is None:
        weights = np.ones((1, len(rank)))
    else:
        has_positive = np.bincount(rank[y_true == 1], minlength=len(distinct)) > 0
        rank = np.r_[0, (has_positive[1:] | has_positive[:-1]).cumsum()][rank]
    shape = rank.max(initial=0) + 1, len(rank)
    positives, negatives = (
        (csr_array((np.ones(len(films), bool), (rank[films], films)), shape) @ weights.T).T
        for films in (np.flatnonzero(y_true == value) for value in (1, 0))
    )
    return positives, negatives
