"""95% intervals, from a bootstrap over patients."""

from typing import TypedDict

import numpy as np

from kit.scoring.metrics import mean_of_known

DRAWS = 1000


class Estimate(TypedDict):
    value: float | None
    low: float | None
    high: float | None


def bootstrap_weights(patients: np.ndarray, seed: int = 0) -> np.ndarray:
    """How often each film is drawn. The first row is the data itself, the others are draws."""
    distinct, patient_of_film = np.unique(patients, return_inverse=True)
    count, random = len(distinct), np.random.default_rng(seed)
    weights = np.ones((1 + DRAWS, len(patients)), np.float32)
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
