"""quality's thresholds and validation, which only real films can settle."""

from collections.abc import Mapping

import numpy as np

from kit.datasets.studies import Studies
from kit.scoring.faults import real_films, sound_films
from kit.scoring.metrics import auroc
from kit.serving.calls import LabelRule, calibrated
from kit.training.calibration import MIN_POSITIVES, fit_rules

LEAST_AUROC = 0.85

_LEAST_IN_A_VIEW = 30


def fit_fault_rules(
    logits: np.ndarray,
    val: Studies,
    prevalence: Mapping[str, float],
    specificity: float,
    sensitivity: float,
) -> list[LabelRule]:
    """`specificity` is the share of real, sound films that get no fault at all, in each view."""
    rules = fit_rules(logits, val, prevalence, specificity, sensitivity)
    scores, truth, real = calibrated(logits, rules, False), val.truth.to_numpy(), real_films(val)
    sound = scores[real & sound_films(val)]
    causes = [
        _why_not_validated(known[real], column[real], len(sound))
        for known, column in zip(truth.T, scores.T, strict=True)
    ]
    validated = np.array(causes) == ""
    thresholds = np.array([*map(_best_f1_threshold, truth.T, scores.T)])
    # Bedside films raise more alarms, so a site with more of them would go over a pooled budget.
    views = val.table["view"][real & sound_films(val)].to_numpy()
    by_view = [sound[views == view] for view in sorted(set(views))]
    for films in (*(films for films in by_view if len(films) >= _LEAST_IN_A_VIEW), sound):
        thresholds[validated] = within_budget(
            thresholds[validated], films[:, validated], 1 - specificity
        )
    positives = (truth[real] == 1).sum(axis=0)
    return [
        rule.model_copy(
            update={
                "validated": not cause,
                "not_validated_because": cause,
                "val_positives": int(count),
                "present_above": float(threshold),
                "absent_below": min(float(threshold), rule.absent_below or 0.0),
            }
        )
        for rule, cause, count, threshold in zip(rules, causes, positives, thresholds, strict=True)
    ]


def within_budget(thresholds: np.ndarray, sound: np.ndarray, share: float) -> np.ndarray:
    """Raise the thresholds until at most `share` of the `sound` films' rows exceed any.

    Each fault is allowed the same number of false alarms, and uses them only if it needs them.
    """
    raised = thresholds
    for lowest_allowed in np.sort(sound, axis=0):
        raised = np.maximum(thresholds, lowest_allowed)
        if (sound > raised).any(axis=1).mean() <= share + 1e-9:
            break
    return raised


def _best_f1_threshold(truth: np.ndarray, scores: np.ndarray) -> float:
    """Halfway between the last film that is called and the next."""
    known = ~np.isnan(truth)
    order = np.argsort(-scores[known])
    hits, ranked = truth[known][order].cumsum(), np.r_[scores[known][order], 0]
    if not hits.any():
        return 0.5
    last = int((hits / (hits[-1] + np.arange(1, len(hits) + 1))).argmax())
    return float(ranked[last : last + 2].mean())


def _why_not_validated(truth: np.ndarray, scores: np.ndarray, sound_count: int) -> str:
    if (positives := int((truth == 1).sum())) < MIN_POSITIVES:
        return f"val has {positives} real positives, and {MIN_POSITIVES} are needed"
    if sound_count < MIN_POSITIVES:
        return f"val has {sound_count} real, sound films, and {MIN_POSITIVES} are needed"
    area = float(np.nan_to_num(auroc(truth, scores)[0]))
    if area < LEAST_AUROC:
        return f"its AUROC on the real films of val is {area:.3f}, and {LEAST_AUROC} is needed"
    return ""
