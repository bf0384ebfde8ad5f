"""A reading as a list of findings, each with what its call is worth."""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

from kit.serving.decisions import ABSENT, INDETERMINATE, NOT_VALIDATED, POSSIBLE, PRESENT, grade
from kit.serving.manifest import Manifest
from kit.serving.predictor import Reading

LEAST_CASES = 10  # In an evaluation, for a rate to be shown.

_ORDER = (PRESENT, POSSIBLE, INDETERMINATE, ABSENT, "", NOT_VALIDATED)
_Z = 1.96

Counts = Mapping[str, int]  # Films, by grade.


class Rate(NamedTuple):
    """A share, with its 95% interval."""

    value: float
    low: float
    high: float


class Finding(NamedTuple):
    """A label's call, and what calls were worth in the model's own evaluation, if it has one."""

    label: str
    call: str
    grade: str  # The call, but `possible` for one of `present` that is too weak to be stated.
    probability: float
    sensitivity: Rate | None = None  # The share of true cases that are called.
    predictive_value: Rate | None = None  # How often this grade is right, at the prevalence.
    not_validated_because: str = ""
    side: str = ""  # The patient's: right, left, or not known.


def list_findings(reading: Reading, manifest: Manifest) -> list[Finding]:
    """From present to not validated, and within each from the most probable."""
    findings = []
    each = zip(manifest.operating_points, reading.calls, reading.probabilities, strict=True)
    for point, call, probability in each:
        graded = call if manifest.multiclass else grade(point, call, probability)
        sensitivity = predictive_value = None
        if counts := _counts(manifest.evaluations, point.label):
            sensitivity = _share(counts[0], PRESENT, POSSIBLE)
            predictive_value = _predictive_value(*counts, graded, point.prevalence)
        rates, cause = (sensitivity, predictive_value), point.not_validated_because
        findings.append(Finding(point.label, call, graded, float(probability), *rates, cause))
    return _in_order(findings)


def strongest_findings(lists: Sequence[list[Finding]]) -> list[Finding]:
    """One model's findings on several films, each from the film that shows it most."""
    by_probability = sorted(chain.from_iterable(lists), key=lambda found: found.probability)
    return _in_order({found.label: found for found in by_probability}.values())


def labels_with(findings: Iterable[Finding], *grades: str) -> list[str]:
    return [found.label for found in findings if found.grade in grades]


def _in_order(findings: Iterable[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda found: (_ORDER.index(found.grade), -found.probability))


def _counts(evaluations: Sequence[dict[str, Any]], label: str) -> tuple[Counts, Counts] | None:
    """The films with the finding and those without, from the first evaluation with enough."""
    for evaluation in evaluations:
        if found := evaluation.get("thresholds", {}).get(label):
            ill, well = (dict(found[kind]) for kind in ("positives", "negatives"))
            for counts, possible in zip(
                (ill, well), found.get(POSSIBLE, {}).values(), strict=False
            ):
                counts |= {PRESENT: counts[PRESENT] - possible, POSSIBLE: possible}
            if min(sum(ill.values()), sum(well.values())) >= LEAST_CASES:
                return ill, well
    return None


def _share(counts: Counts, *grades: str) -> Rate:
    """With Wilson's interval, which unlike a bootstrap's stays wide when no case was missed."""
    total = sum(counts.values())
    share, pull = sum(counts.get(name, 0) for name in grades) / total, _Z**2 / total
    centre, reach = share + pull / 2, math.sqrt(pull * share * (1 - share) + pull**2 / 4)
    return Rate(share, max(0, (centre - reach) / (1 + pull)), (centre + reach) / (1 + pull))


def _predictive_value(ill: Counts, well: Counts, graded: str, prevalence: float) -> Rate | None:
    """Bayes' rule on the two shares. The interval joins their ends, so it is on the wide side."""
    if graded == INDETERMINATE or ill.get(graded, 0) + well.get(graded, 0) < LEAST_CASES:
        return None
    right, wrong, prior = _share(ill, graded), _share(well, graded), prevalence
    if graded == ABSENT:
        right, wrong, prior = wrong, right, 1 - prevalence
    pairs = zip(right, (wrong.value, wrong.high, wrong.low), strict=True)
    return Rate(*(prior * hit / (prior * hit + (1 - prior) * miss) for hit, miss in pairs))
