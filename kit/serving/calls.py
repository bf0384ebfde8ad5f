"""From a network's scores to probabilities, and from those to calls."""

from collections.abc import Sequence

import numpy as np
from pydantic import BaseModel, ConfigDict

from kit.labels import NORMAL


class LabelRule(BaseModel):
    """What was fitted on `val` for one label."""

    model_config = ConfigDict(frozen=True)

    label: str
    scale: float
    bias: float
    prevalence: float
    present_above: float | None = None  # A softmax model has no thresholds.
    absent_below: float | None = None
    validated: bool = False
    not_validated_because: str = ""
    val_positives: int = 0

    def call(self, probability: float) -> str:
        """`present`, `absent` or `indeterminate`; `not validated` if no call can be made."""
        if not self.validated or self.present_above is None or self.absent_below is None:
            return "not validated"
        if probability > self.present_above:
            return "present"
        return "absent" if probability < self.absent_below else "indeterminate"


def activate(logits: np.ndarray, exclusive: bool) -> np.ndarray:
    if exclusive:
        return np.exp(logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True))
    return np.exp(-np.logaddexp(0, -logits))


def calibrated(logits: np.ndarray, rules: Sequence[LabelRule], exclusive: bool) -> np.ndarray:
    scale, bias = np.transpose([(rule.scale, rule.bias) for rule in rules])
    return activate(logits * scale + bias, exclusive)


def findings(probabilities: np.ndarray, rules: Sequence[LabelRule], exclusive: bool) -> list[str]:
    """The validated labels that are called present. `normal` is never a finding."""
    if exclusive:
        top = rules[int(probabilities.argmax())]
        return [top.label] if top.validated and top.label != NORMAL else []
    pairs = zip(rules, probabilities, strict=True)
    return [rule.label for rule, probability in pairs if rule.call(probability) == "present"]
