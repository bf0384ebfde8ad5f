"""From a network's scores to probabilities, and from those to calls."""

from collections.abc import Sequence

import numpy as np
from pydantic import BaseModel, ConfigDict

from kit.labels import NORMAL

PRESENT, INDETERMINATE, ABSENT = "present", "indeterminate", "absent"
POSSIBLE = "possible"  # The grade of a call of `present` that is too weak to be stated.
NOT_VALIDATED = "not validated"


class OperatingPoint(BaseModel):
    """What was fitted on `val` for one label."""

    model_config = ConfigDict(frozen=True)

    label: str
    scale: float
    bias: float
    prevalence: float
    present_above: float | None = None  # A softmax model has no thresholds.
    absent_below: float | None = None
    stated_above: float = 0.5  # Up to this, a finding that is called is only possible.
    validated: bool = False
    not_validated_because: str = ""
    val_positives: int = 0


def activate(logits: np.ndarray, multiclass: bool) -> np.ndarray:
    if multiclass:
        return np.exp(logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True))
    return np.exp(-np.logaddexp(0, -logits))


def log_odds(probabilities: np.ndarray | float) -> np.ndarray:
    inside = np.clip(np.asarray(probabilities, float), 1e-12, 1 - 1e-12)
    return np.log(inside / (1 - inside))


def calibrated(
    logits: np.ndarray, points: Sequence[OperatingPoint], multiclass: bool
) -> np.ndarray:
    scale, bias = np.transpose([(point.scale, point.bias) for point in points])
    return activate(logits * scale + bias, multiclass)


def decide(
    probabilities: np.ndarray, points: Sequence[OperatingPoint], multiclass: bool
) -> list[str]:
    """What is said of each label. A softmax model speaks only of its top class."""
    top = int(probabilities.argmax())
    return [
        _class_call(point, position == top) if multiclass else _finding_call(point, probability)
        for position, (point, probability) in enumerate(zip(points, probabilities, strict=True))
    ]


def grade(point: OperatingPoint, call: str, probability: float) -> str:
    return POSSIBLE if call == PRESENT and probability <= point.stated_above else call


def abnormality_logit(logits: np.ndarray, abnormal: np.ndarray | None = None) -> np.ndarray:
    """The log odds of any finding, averaged with a network's own for `abnormal` if it has that."""
    none = np.logaddexp(0, np.asarray(logits, float)).sum(axis=-1).clip(min=1e-12)
    any_finding = none + np.log(-np.expm1(-none))
    return any_finding if abnormal is None else (any_finding + abnormal) / 2


def _class_call(point: OperatingPoint, is_top: bool) -> str:
    if not point.validated:
        return NOT_VALIDATED
    return PRESENT if is_top and point.label != NORMAL else ""


def _finding_call(point: OperatingPoint, probability: float) -> str:
    if not point.validated or point.present_above is None or point.absent_below is None:
        return NOT_VALIDATED
    if probability > point.present_above:
        return PRESENT
    return ABSENT if probability < point.absent_below else INDETERMINATE
