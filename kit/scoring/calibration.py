"""Fits each label's calibration and thresholds, and decides whether it is validated."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from itertools import combinations
from typing import Any

import numpy as np
from scipy.optimize import minimize

from kit.datasets.patient import NOTHING_KNOWN, Patient
from kit.datasets.studies import Studies
from kit.errors import KitError
from kit.labels import ABNORMAL, label_name
from kit.scoring.metrics import auroc, bootstrap_weights, estimate
from kit.serving.bundle import Runner
from kit.serving.classifier import PATIENT_THRESHOLDS, kind_of_data
from kit.serving.decisions import OperatingPoint, activate, calibrated

MIN_POSITIVES = 10
LEAST_SENSITIVITY = 0.2  # On `val`, for a label to be validated.
STATED_PPV = 0.5  # Of `val`'s calls, for them to be stated flatly. Mined labels miss much.

_POWERS = {"equal": 0, "tempered": 0.5}
# Standard deviations of the priors that keep a small `val` from being overfitted.
_SHARED_LOG_SCALE_SD, _LABEL_LOG_SCALE_SD, _BIAS_SD = 1.0, 0.2, 5.0


# A label's point, its targets and probabilities, and the two goals → its two thresholds.
Thresholds = Callable[[OperatingPoint, np.ndarray, np.ndarray, float, float], dict[str, float]]


def stated_prevalence(setting: str, data: Studies, table: Studies) -> dict[str, float]:
    """Each label's rate: in `data`, in the whole `table`, or as in `mass=0.05,nodule=0.06`.

    Classes may also be `equal`, or `tempered`: in proportion to the roots of the data's rates.
    """
    setting = setting.strip().lower()
    rates = dict(
        zip(data.labels, label_rates(table if setting == "table" else data).tolist(), strict=True)
    )
    if setting in ("data", "table"):
        return rates
    if data.multiclass and setting in _POWERS:
        raised = np.array(list(rates.values())) ** _POWERS[setting]
        return dict(zip(rates, (raised / raised.sum()).tolist(), strict=True))
    given = dict(_parse_rate(part, data.labels) for part in setting.split(","))
    if data.multiclass:
        others = sum(rate for label, rate in rates.items() if label not in given)
        left = 1 - sum(given.values())
        if left <= 0 if others else abs(left) > 0.01:
            raise KitError(f"prevalence {setting!r}: the classes' rates must add up to 1")
        rates = {label: rate * left / (others or 1) for label, rate in rates.items()}
    return rates | given


def fit_operating_points(
    logits: np.ndarray,
    val: Studies,
    prevalence: Mapping[str, float],
    specificity: float,
    sensitivity: float,
    choose: Thresholds | None = None,
) -> list[OperatingPoint]:
    """`choose` sets a label's thresholds, if they are not simply to meet the two goals."""
    targets = val.targets.to_numpy()
    scales, biases = _fit_scaling(logits.astype(float), targets, val.multiclass)
    wanted = np.array([prevalence[label] for label in val.labels])
    biases += _log_odds(wanted, val.multiclass) - _log_odds(label_rates(val), val.multiclass)
    points = [
        OperatingPoint(label=label, scale=scale, bias=bias, prevalence=prevalence[label])
        for label, scale, bias in zip(val.labels, scales, biases, strict=True)
    ]
    weights, fitted = bootstrap_weights(val.patients()), []
    probabilities = calibrated(logits, points, val.multiclass)
    for point, known, scores in zip(points, targets.T, probabilities.T, strict=True):
        chosen, called = {}, scores == probabilities.max(axis=1)
        if not val.multiclass and {0, 1} <= set(known):
            goals = known, scores, specificity, sensitivity
            chosen = choose(point, *goals) if choose else thresholds(*goals)
            called = scores > chosen["present_above"]
            chosen["stated_above"] = _stated_above(known[called], scores[called])
        cause = _why_not_validated(known, scores, called, weights, val)
        verdict = {"validated": not cause, "not_validated_because": cause}
        counted = {"val_positives": int(np.nansum(known))}
        fitted.append(point.model_copy(update=chosen | verdict | counted))
    return fitted


def fit_abnormality(logits: np.ndarray, truth: np.ndarray) -> OperatingPoint | None:
    """Platt scaling of `abnormality_logit`, at the rate in `truth`, if that has both kinds."""
    if not {0, 1} <= set(truth):
        return None
    (scale,), (bias,) = _fit_scaling(logits[:, None], truth[:, None], multiclass=False)
    rate, count = float(np.nanmean(truth)), int(np.nansum(truth))
    return OperatingPoint(
        label=ABNORMAL, scale=scale, bias=bias, prevalence=rate, val_positives=count
    )


def thresholds(
    targets: np.ndarray, scores: np.ndarray, specificity: float, sensitivity: float
) -> dict[str, float]:
    """Empty unless there are both positives and negatives."""
    return _strictest([targets], scores, specificity, sensitivity) if {0, 1} <= set(targets) else {}


def patient_thresholds(
    points: Sequence[OperatingPoint],
    logits: np.ndarray,
    patient_graph: Runner,
    val: Studies,
    specificity: float,
    sensitivity: float,
) -> dict[str, Any]:
    """The part of `details` that makes the goals hold with each kind of patient data too.

    `logits` are the image's alone. Patient data moves the scores, and who has it is no accident:
    patients with a history are sicker. So each threshold is the strictest of three: for all the
    films, for those that have this kind of data, and for those that have no more than that.
    """
    patients, by_kind = val.patient_data(), {}
    kind_of = cache(lambda patient: kind_of_data(patient.vector(val.labels)))
    shift = cache(lambda p: patient_graph(p.vector(val.labels))["logits"] * bool(kind_of(p)))
    own = np.array(list(map(kind_of, patients)))
    for fields in (f for n in range(1, 5) for f in combinations(Patient._fields, n)):
        withheld = {name: v for name, v in NOTHING_KNOWN._asdict().items() if name not in fields}
        given = [patient._replace(**withheld) for patient in patients]
        kind = "+".join(fields)
        have_it = np.array(list(map(kind_of, given))) == kind
        if have_it.sum() < MIN_POSITIVES:
            continue
        scores = calibrated(logits + np.array(list(map(shift, given))), points, False)
        fitted = {}
        for point, known, column in zip(points, val.targets.to_numpy().T, scores.T, strict=True):
            if point.present_above is not None and {0, 1} <= set(known):
                groups = [np.where(rows, known, np.nan) for rows in (True, have_it, own == kind)]
                fitted[point.label] = _strictest(groups, column, specificity, sensitivity)
        by_kind[kind] = fitted
    return {PATIENT_THRESHOLDS: by_kind}


def label_rates(studies: Studies) -> np.ndarray:
    """Never 0 or 1: a label that was not seen counts as half a film."""
    positives, negatives = ((studies.targets == v).sum().to_numpy().clip(min=0.5) for v in (1, 0))
    return positives / (positives.sum() if studies.multiclass else positives + negatives)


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


def _strictest(
    groups: Sequence[np.ndarray], scores: np.ndarray, specificity: float, sensitivity: float
) -> dict[str, float]:
    """The thresholds that meet the goals for each of these columns of targets."""

    def highest(values: np.ndarray, target: int, share: float) -> float:
        each = (values[targets == target] for targets in groups)
        return float(max(np.quantile(x, share, method="inverted_cdf") for x in each if len(x)))

    return {
        "present_above": highest(scores, 0, specificity),
        "absent_below": -highest(-scores, 1, sensitivity),
    }


def _stated_above(targets: np.ndarray, scores: np.ndarray) -> float:
    """The lowest probability from one half up, above which enough of these calls are right."""
    for threshold in (0.5, 0.6, 0.7, 0.8, 0.9):
        above = targets[(scores > threshold) & ~np.isnan(targets)]
        if len(above) >= MIN_POSITIVES / 2 and above.mean() >= STATED_PPV:
            return threshold
    return 1.0


def _log_odds(rates: np.ndarray, multiclass: bool) -> np.ndarray:
    return np.log(rates if multiclass else rates / (1 - rates))


def _fit_scaling(
    logits: np.ndarray, targets: np.ndarray, multiclass: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Platt scaling with scales drawn together, or for a softmax one temperature; and biases.

    Free biases undo whatever resampling and class weights did to the rates.
    """
    count, known, targets = logits.shape[1], ~np.isnan(targets), np.nan_to_num(targets)
    centre = logits.mean(axis=0)
    centred = logits - centre
    deviations = np.r_[_SHARED_LOG_SCALE_SD, [_LABEL_LOG_SCALE_SD] * count, [_BIAS_SD] * count]

    def unpack(parameters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        shared, own, biases = np.split(parameters, [1, 1 + count])
        return np.exp(shared + own * (not multiclass)), biases

    def cost(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        scales, biases = unpack(parameters)
        scores = centred * scales + biases
        normaliser = (
            np.logaddexp.reduce(scores, axis=1) if multiclass else np.logaddexp(0, scores) * known
        )
        errors = (activate(scores, multiclass) - targets) * known
        by_scale = (errors * centred).sum(axis=0) * scales
        gradient = np.r_[by_scale.sum(), by_scale * (not multiclass), errors.sum(axis=0)]
        prior = ((parameters / deviations) ** 2).sum() / 2
        loss = normaliser.sum() - (targets * scores).sum()
        return loss + prior, gradient + parameters / deviations**2

    best = minimize(cost, np.zeros(len(deviations)), jac=True, method="L-BFGS-B")
    scales, biases = unpack(best.x)
    return scales, biases - scales * centre


def _why_not_validated(
    targets: np.ndarray, scores: np.ndarray, called: np.ndarray, weights: np.ndarray, val: Studies
) -> str:
    sources, positives = val.table["source"], int(np.nansum(targets))
    if val.multiclass and positives and not set(sources[targets == 1]) & set(sources[targets == 0]):
        return "no source has both it and other classes, so the model may only know the source"
    if positives < MIN_POSITIVES:
        return f"val has {positives} positives, and {MIN_POSITIVES} are needed"
    low = estimate(auroc(targets, scores, weights))["low"]
    if low is None:
        return "val has no negatives"
    if low <= 0.5:
        return f"its AUROC interval on val reaches down to {low:.2f}"
    if (found := called[targets == 1].mean()) < LEAST_SENSITIVITY:
        return f"it finds {found:.0%} of val's cases, and {LEAST_SENSITIVITY:.0%} are needed"
    return ""
