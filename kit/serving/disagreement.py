"""Findings on which a film and its report conflict with confidence."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from kit.serving import calls
from kit.text.labeller import DENIED, PRESENT, Statement


class Disagreement(NamedTuple):
    label: str
    report_says: str  # `present` or `absent`; the film suggests the other.
    sentence: str
    strength: float  # How far past its threshold the film is, in log odds.


def find_disagreements(
    said: Mapping[str, Statement], probabilities: np.ndarray, rules: Sequence[calls.LabelRule]
) -> list[Disagreement]:
    """`probabilities` come from the film alone. The strongest conflict is first.

    Only what a report states or denies can conflict: radiologists leave much unmentioned.
    """
    found = []
    called = calls.make_calls(probabilities, rules, exclusive=False)
    for rule, probability, call in zip(rules, probabilities, called, strict=True):
        statement = said.get(rule.label)
        if statement is None:
            continue
        if (statement.value, call) == (DENIED, calls.PRESENT):
            says, threshold = calls.ABSENT, rule.present_above
        elif (statement.value, call) == (PRESENT, calls.ABSENT):
            says, threshold = calls.PRESENT, rule.absent_below
        else:
            continue
        strength = abs(calls.log_odds(probability) - calls.log_odds(threshold or 0))
        found.append(Disagreement(rule.label, says, statement.sentence, float(strength)))
    return sorted(found, key=lambda disagreement: -disagreement.strength)
