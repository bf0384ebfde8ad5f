"""A model beside the radiologists who read the same films."""

from collections.abc import Mapping
from itertools import combinations

import numpy as np
import pandas as pd

from kit.labels import ABNORMAL
from kit.scoring import metrics
from kit.scoring.calibration import MIN_POSITIVES
from kit.scoring.metrics import Metrics, estimate

_MOST_READERS = 20  # Among whom those who set the truth are looked for.


def beside_readers(
    truth: pd.DataFrame,
    scores: pd.DataFrame,
    readers: Mapping[str, pd.DataFrame],
    weights: np.ndarray,
) -> Metrics:
    """Each reader's point, and the model's sensitivity at that specificity. Frames have a row a
    film and a column a label. Labels count if they have enough positives, and means leave out
    `abnormal`.
    """
    enough = ((truth == 1).sum() >= MIN_POSITIVES) & (truth == 0).any()
    labels = [label for label in scores if enough.get(label)]
    findings = [label for label in labels if label != ABNORMAL]
    judges, by_reader = _who_set_the_truth(truth[labels], readers), {}
    for name, calls in readers.items():
        read = {
            label: _point(truth[label], calls[label], scores[label], weights)
            for label in labels
            if truth[label][calls[label].notna()].nunique() == 2
        }
        means = {
            rate: metrics.mean_of_known(
                np.reshape([read[n][rate] for n in findings if n in read], (-1, len(weights)))
            )
            for rate in ("sensitivity", "specificity", "model_sensitivity")
        }
        by_reader[name] = {
            "set_the_truth": name in judges,
            "mean": _estimates(means),
            "labels": {label: _estimates(rates) for label, rates in read.items()},
        }
    if not findings:
        return {"labels": [], "macro_auroc": estimate(np.array([np.nan])), "by_reader": by_reader}
    area = metrics.macro_auroc(truth[findings].to_numpy(), scores[findings].to_numpy(), weights)
    return {"labels": findings, "macro_auroc": estimate(area), "by_reader": by_reader}


def _point(
    truth: pd.Series, calls: pd.Series, scores: pd.Series, weights: np.ndarray
) -> dict[str, np.ndarray]:
    """On the films that this reader read."""
    known = truth.where(calls.notna()).to_numpy()
    rates = metrics.rates(known, calls.to_numpy() == 1, weights)
    model = metrics.sensitivity_at(known, scores.to_numpy(), rates["specificity"], weights)
    return {n: rates[n] for n in ("sensitivity", "specificity")} | {"model_sensitivity": model}


def _who_set_the_truth(truth: pd.DataFrame, readers: Mapping[str, pd.DataFrame]) -> tuple[str, ...]:
    """The three whose majority it is, if there are such. Their own points are too good."""
    for three in combinations(list(readers)[:_MOST_READERS], 3):
        majority = np.median([readers[name][truth.columns] for name in three], axis=0)
        if np.array_equal(majority, truth, equal_nan=True):
            return three
    return ()


def _estimates(rates: Mapping[str, np.ndarray]) -> Metrics:
    return {name: estimate(values) for name, values in rates.items()}
