"""Fits each label's calibration and thresholds, and decides whether it is validated."""

from collections.abc import Mapping, Sequence

import numpy as np
from scipy.optimize import minimize

from kit.datasets.studies import Studies
from kit.errors import KitError
from kit.labels import label_name
from kit.scoring.intervals import bootstrap_weights, estimate
from kit.scoring.metrics import auroc
from kit.serving.calls import LabelRule, activate, calibrated

MIN_POSITIVES = 10

# Standard deviations of the priors that keep a small `val` from being overfitted.
_SHARED_LOG_SCALE_SD, _LABEL_LOG_SCALE_SD, _BIAS_SD = 1.0, 0.2, 5.0


def stated_prevalence(setting: str, data: Studies, table: Studies) -> dict[str, float]:
    """Each label's rate: in `data`, in the whole `table`, or as in `mass=0.05,nodule=0.06`."""
    setting = setting.strip().lower()
    rates = dict(
        zip(data.labels, label_rates(table if setting == "table" else data).tolist(), strict=True)
    )
    if setting in ("data", "table"):
        return rates
    given = dict(_parse_rate(part, data.labels) for part in setting.split(","))
    if data.exclusive:
        others = sum(rate for label, rate in rates.items() if label not in given)
        left = 1 - sum(given.values())
        if left <= 0 if others else abs(left) > 0.01:
            raise KitError(f"prevalence {setting!r}: the classes' rates must add up to 1")
        rates = {label: rate * left / (others or 1) for label, rate in rates.items()}
    return rates | given


def fit_rules(
    logits: np.ndarray,
    val: Studies,
    prevalence: Mapping[str, float],
    specificity: float,
    sensitivity: float,
) -> list[LabelRule]:
    truth = val.truth.to_numpy()
    scales, biases = _fit_scaling(logits.astype(float), truth, val.exclusive)
    wanted = np.array([prevalence[label] for label in val.labels])
    biases += _log_odds(wanted, val.exclusive) - _log_odds(label_rates(val), val.exclusive)
    rules = [
        LabelRule(label=label, scale=scale, bias=bias, prevalence=prevalence[label])
        for label, scale, bias in zip(val.labels, scales, biases, strict=True)
    ]
    weights, fitted = bootstrap_weights(val.patients()), []
    probabilities = calibrated(logits, rules, val.exclusive)
    for rule, known, scores in zip(rules, truth.T, probabilities.T, strict=True):
        cause = _why_not_validated(known, scores, weights, val)
        changes = {
            "validated": not cause,
            "not_validated_because": cause,
            "val_positives": int(np.nansum(known)),
            **({} if val.exclusive else thresholds(known, scores, specificity, sensitivity)),
        }
        fitted.append(rule.model_copy(update=changes))
    return fitted


def thresholds(
    truth: np.ndarray, scores: np.ndarray, specificity: float, sensitivity: float
) -> dict[str, float]:
    positives, negatives = scores[truth == 1], scores[truth == 0]
    if not len(positives) or not len(negatives):
        return {}
    return {
        "present_above": float(np.quantile(negatives, specificity, method="inverted_cdf")),
        "absent_below": -float(np.quantile(-positives, sensitivity, method="inverted_cdf")),
    }


def _parse_rate(text: str, labels: Sequence[str]) -> tuple[str, float]:
    name, _, number = text.partition("=")
    try:
        if label_name(name) in labels and 0 < float(number) < 1:
            return label_name(name), float(number)
    except ValueError:
        pass
    raise KitError(
        f"cannot read the prevalence {text!r}. Write data, table, or LABEL=RATE with a rate "
        f"between 0 and 1 and a label from {', '.join(labels)}"
    )


def label_rates(studies: Studies) -> np.ndarray:
    """Never 0 or 1: a label that was not seen counts as half a film."""
    positives, negatives = ((studies.truth == v).sum().to_numpy().clip(min=0.5) for v in (1, 0))
    return positives / (positives.sum() if studies.exclusive else positives + negatives)


def _log_odds(rates: np.ndarray, exclusive: bool) -> np.ndarray:
    return np.log(rates if exclusive else rates / (1 - rates))


def _fit_scaling(
    logits: np.ndarray, truth: np.ndarray, exclusive: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Platt scaling with scales drawn together, or for a softmax one temperature; and biases.

    Free biases undo whatever resampling and class weights did to the rates.
    """
    count, known, truth = logits.shape[1], ~np.isnan(truth), np.nan_to_num(truth)
    centre = logits.mean(axis=0)
    centred = logits - centre
    deviations = np.r_[_SHARED_LOG_SCALE_SD, [_LABEL_LOG_SCALE_SD] * count, [_BIAS_SD] * count]

    def unpack(parameters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        shared, own, biases = np.split(parameters, [1, 1 + count])
        return np.exp(shared + own * (not exclusive)), biases

    def cost(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        scales, biases = unpack(parameters)
        scores = centred * scales + biases
        normaliser = (
            np.logaddexp.reduce(scores, axis=1) if exclusive else np.logaddexp(0, scores) * known
        )
        errors = (activate(scores, exclusive) - truth) * known
        by_scale = (errors * centred).sum(axis=0) * scales
        gradient = np.r_[by_scale.sum(), by_scale * (not exclusive), errors.sum(axis=0)]
        prior = ((parameters / deviations) ** 2).sum() / 2
        return normaliser.sum() - (
            truth * scores
        ).sum() + prior, gradient + parameters / deviations**2

    scales, biases = unpack(
        minimize(cost, np.zeros(len(deviations)), jac=True, method="L-BFGS-B").x
    )
    return scales, biases - scales * centre


def _why_not_validated(
    truth: np.ndarray, scores: np.ndarray, weights: np.ndarray, val: Studies
) -> str:
    sources, positives = val.table["source"], int(np.nansum(truth))
    if val.exclusive and positives and not set(sources[truth == 1]) & set(sources[truth == 0]):
        return "no source has both it and other classes, so the model may only know the source"
    if positives < MIN_POSITIVES:
        return f"val has {positives} positives, and {MIN_POSITIVES} are needed"
    low = estimate(auroc(truth, scores, weights))["low"]
    if low is None:
        return "val has no negatives"
    return "" if low > 0.5 else f"its AUROC interval on val reaches down to {low:.2f}"
