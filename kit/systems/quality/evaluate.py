"""Scores a quality model, and fits its thresholds. Simulated and real films are never pooled."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from kit.datasets.credits import is_real
from kit.datasets.studies import Studies
from kit.errors import KitError
from kit.rendering import with_interval
from kit.scoring import plots
from kit.scoring.calibration import MIN_POSITIVES, fit_operating_points
from kit.scoring.metrics import (
    Metrics,
    auroc,
    bootstrap_weights,
    estimate,
    macro_auroc,
    mean_of_known,
    rates,
    ratio,
)
from kit.scoring.results import (
    Evaluator,
    Request,
    Scored,
    describe_evaluation,
    frontal_in,
    rows_of_split,
    score,
    write_evaluation,
)
from kit.scoring.summary import compact_curve
from kit.serving.decisions import OperatingPoint, calibrated
from kit.serving.quality import QualityChecker
from kit.systems.quality.data import COLUMNS, LABELS_FROM, load_films

LEAST_AUROC, LEAST_PRECISION = 0.85, 0.8
_LEAST_IN_A_VIEW = 30


def real_films(studies: Studies) -> np.ndarray:
    return studies.table["source"].map(is_real).to_numpy(bool)


def sound_films(studies: Studies) -> np.ndarray:
    """No fault is labelled present. A film that is doubtful for some counts as sound."""
    targets = studies.targets.to_numpy()
    return (targets == 0).any(axis=1) & ~(targets == 1).any(axis=1)


def evaluate_quality(request: Request) -> Metrics:
    model, data, out, split, where, uncertain = request
    checker = QualityChecker(model)
    studies = frontal_in(load_films(data, checker.labels, where, uncertain), split)
    labelled = studies.table[LABELS_FROM] == COLUMNS
    if not labelled.any():
        raise KitError(
            "the data has no fault labels. Add a column a fault, or make labelled copies with "
            "python -m kit.simulate"
        )
    return evaluate_faults(
        checker, studies.exclude(~labelled, "no fault labels"), split, out, where
    )


def evaluate_faults(
    checker: QualityChecker,
    studies: Studies,
    split: str,
    out: Path | None,
    where: Sequence[str] = (),
) -> Metrics:
    scored = score(checker, studies.select(rows_of_split(studies, split)))
    weights, real = bootstrap_weights(scored.studies.patients()), real_films(scored.studies)
    groups = {name: rows for name, rows in (("simulated", ~real), ("real", real)) if rows.any()}
    points = checker.manifest.operating_points
    metrics = describe_evaluation(checker.bundle, scored.studies, split, scored.left_out, where)
    for name, rows in groups.items():
        metrics[name] = _group(scored, rows, points, weights, name == "real")
    metrics["macro_auroc"] = metrics[next(iter(groups))]["macro_auroc"]
    metrics["headline"] = "; ".join(
        f"{name.capitalize()} faults: macro AUROC {with_interval(metrics[name]['macro_auroc'])}"
        for name in groups
    )
    if out:
        figures = {
            f"{name}_curves": plots.label_curves(
                scored.targets[rows], scored.probabilities[rows], points
            )
            for name, rows in groups.items()
        }
        predictions = scored.columns, scored.rows
        write_evaluation(out, metrics, "quality_evaluation.html", figures, predictions)
    return metrics


def _group(
    scored: Scored,
    rows: np.ndarray,
    points: Sequence[OperatingPoint],
    weights: np.ndarray,
    real: bool,
) -> Metrics:
    """Simulated faults are called at 0.5, as in the paper; real ones at the served thresholds."""
    targets, scores, weights = scored.targets[rows], scored.probabilities[rows], weights[:, rows]
    thresholds = [point.present_above if real else 0.5 for point in points]
    called, labels, f1s = scores > np.array(thresholds, float), {}, []
    for at, point in enumerate(points):
        found = rates(targets[:, at], called[:, at], weights)
        f1s += [found["f1"]] if (targets[:, at] == 1).any() else []
        labels[point.label] = {
            "positives": int((targets[:, at] == 1).sum()),
            "negatives": int((targets[:, at] == 0).sum()),
            "validated": point.validated,
            "auroc": estimate(auroc(targets[:, at], scores[:, at], weights)),
            "precision": estimate(found["ppv"]),
            "recall": estimate(found["sensitivity"]),
            "f1": estimate(found["f1"]),
            "false_positive_rate": estimate(1 - found["specificity"]),
            "curve": compact_curve(targets[:, at], scores[:, at]),
        }
    reported = np.array([[p.label in one.findings for p in points] for one in scored.readings])[
        rows
    ]
    flagged, wrong = reported.any(axis=1), (reported & (targets == 0)).any(axis=1)
    sound, views = sound_films(scored.studies)[rows], scored.studies.table["view"].to_numpy()[rows]
    by_view = {"all": sound} | {view: sound & (views == view) for view in sorted(set(views) - {""})}
    return {
        "films": int(rows.sum()),
        "macro_auroc": estimate(macro_auroc(targets, scores, weights)),
        "macro_f1": estimate(mean_of_known(np.reshape(f1s, (-1, len(weights))))),
        "labels": labels,
        "sound_films_with_a_fault": {
            view: {
                "films": int(films.sum()),
                "share": estimate(ratio(weights @ (films & flagged), weights @ films)),
                "labelled_absent": estimate(ratio(weights @ (films & wrong), weights @ films)),
            }
            for view, films in by_view.items()
        },
    }


def fit_fault_points(
    logits: np.ndarray,
    val: Studies,
    prevalence: Mapping[str, float],
    specificity: float,
    sensitivity: float,
) -> list[OperatingPoint]:
    """`specificity` is the share of real, sound films that get no fault at all.

    In each view, it is the share that get none that they are known not to have.
    """
    points = fit_operating_points(logits, val, prevalence, specificity, sensitivity)
    scores, targets = calibrated(logits, points, False), val.targets.to_numpy()
    real = real_films(val)
    sound = scores[real & sound_films(val)]
    causes = [
        _why_not_validated(known[real], column[real], len(sound))
        for known, column in zip(targets.T, scores.T, strict=True)
    ]
    validated = np.array(causes) == ""
    # Simulated faults are far commoner than real ones, so their best threshold is too low.
    judged = np.where(real[:, None] | ~validated, targets, np.nan)
    thresholds = np.array([*map(_best_f1_threshold, judged.T, scores.T)])
    # Bedside films raise more alarms, so a site with more of them would go over a pooled budget.
    # Their posture is so often doubtful that only a fault that is labelled absent counts here.
    views = val.table["view"][real & sound_films(val)].to_numpy()
    absent = sound * (targets[real & sound_films(val)] == 0)
    by_view = [absent[views == view] for view in sorted(set(views))]
    for films in (*(films for films in by_view if len(films) >= _LEAST_IN_A_VIEW), sound):
        thresholds[validated] = within_budget(
            thresholds[validated], films[:, validated], 1 - specificity
        )
    positives = (targets[real] == 1).sum(axis=0)
    return [
        point.model_copy(
            update={
                "validated": not cause,
                "not_validated_because": cause,
                "val_positives": int(count),
                "present_above": float(threshold),
                "absent_below": min(float(threshold), point.absent_below or 0.0),
            }
        )
        for point, cause, count, threshold in zip(
            points, causes, positives, thresholds, strict=True
        )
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


def _best_f1_threshold(targets: np.ndarray, scores: np.ndarray) -> float:
    """Among those that are precise enough, if any is. It lies halfway between two films."""
    known = ~np.isnan(targets)
    order = np.argsort(-scores[known])
    hits, ranked = targets[known][order].cumsum(), np.r_[scores[known][order], 0]
    if not hits.any():
        return 0.5
    calls = np.arange(1, len(hits) + 1)
    last = int((hits / (hits[-1] + calls) + (hits >= LEAST_PRECISION * calls)).argmax())
    return float(ranked[last : last + 2].mean())


def _why_not_validated(targets: np.ndarray, scores: np.ndarray, sound_count: int) -> str:
    if (positives := int((targets == 1).sum())) < MIN_POSITIVES:
        return f"val has {positives} real positives, and {MIN_POSITIVES} are needed"
    if sound_count < MIN_POSITIVES:
        return f"val has {sound_count} real, sound films, and {MIN_POSITIVES} are needed"
    area = float(np.nan_to_num(auroc(targets, scores)[0]))
    if area < LEAST_AUROC:
        return f"its AUROC on the real films of val is {area:.3f}, and {LEAST_AUROC} is needed"
    return ""


EVALUATOR = Evaluator(evaluate_quality, fit_fault_points)
