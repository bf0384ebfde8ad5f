"""Scores a fusion bundle with right and wrong reports, and its disagreement flag."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from kit.datasets.pairing import MATCHED_WITH, load_pairs, pools_of, with_texts
from kit.datasets.report_labels import LABELS_FROM_REPORTS
from kit.datasets.reports import read_reports
from kit.datasets.studies import Studies
from kit.errors import KitError
from kit.files import PathLike
from kit.parallel import ordered_map, progress
from kit.rendering import with_interval
from kit.scoring.metrics import Metrics, bootstrap_weights
from kit.scoring.results import (
    Evaluator,
    Request,
    describe_evaluation,
    frontal_in,
    rows_of_split,
    score,
    write_evaluation,
)
from kit.serving.decisions import ABSENT, PRESENT, calibrated, log_odds
from kit.serving.fusion import Fusion, find_disagreements
from kit.serving.predictor import Reading
from kit.systems.fusion.data import WrongReports
from kit.systems.fusion.metrics import Logits, Texts, by_wrong_share, with_image
from kit.systems.fusion.plots import activation_maps, curves, wrong_reports
from kit.text import labeller

NO_REPORT = "no report"

_SAYS = {labeller.PRESENT: PRESENT, labeller.DENIED: ABSENT}


class Comparison(NamedTuple):
    """The five classifiers of a run, on films that they were not fitted to."""

    studies: Studies
    classifiers: Mapping[str, Logits]
    seconds: Mapping[str, float]
    activation_maps: Mapping[str, Sequence[np.ndarray]]

    def scores(self) -> Metrics:
        studies, weights = self.studies, bootstrap_weights(self.studies.patients())
        shares = by_wrong_share(
            studies.targets.to_numpy(), studies.labels, self.classifiers, weights
        )
        return shares | {"seconds": dict(self.seconds), "films": len(studies)}


def texts_for(
    studies: Studies, wrong: WrongReports, rows: np.ndarray, labels: Sequence[str]
) -> Texts:
    reports = studies.table["report"].to_numpy()
    return Texts(
        reports[rows].tolist(), [[wrong.about(row, name) for name in labels] for row in rows]
    )


def evaluate_fusion(
    request: Request,
    reports: PathLike | None = None,
    encoder: PathLike | None = None,
) -> Metrics:
    model, data, out, split, where, uncertain = request
    fusion, others = Fusion(model, encoder), read_reports(reports) if reports else None
    pairs = frontal_in(load_pairs(data, where, uncertain, bool(reports), fusion.labels), split)
    listed = with_texts(pairs, others, str, NO_REPORT)
    return evaluate_pairs(fusion, listed, others, split, out, where=where)


def evaluate_pairs(
    fusion: Fusion,
    listed: Studies,
    reports: pd.DataFrame | None,
    split: str,
    out: Path | None,
    comparison: Comparison | None = None,
    where: Sequence[str] = (),
) -> Metrics:
    """`listed` has all the films' findings. Wrong reports come from `reports`, or its own."""
    scored = score(fusion, listed.select(rows_of_split(listed, split)), with_features=True)
    studies, labels = scored.studies, fusion.labels
    targets = studies.with_labels(labels).targets.to_numpy()
    if np.isnan(targets).all():
        raise KitError(f"the data has none of the model's labels: {', '.join(labels)}")
    own = studies.table.assign(split=studies.table["split"].replace("", "test"))
    wrong = WrongReports(studies, pools_of(own if reports is None else reports))
    texts = texts_for(studies, wrong, np.arange(len(studies)), labels)
    classifiers, image = _served_logits(fusion, scored.readings, texts)
    weights = bootstrap_weights(studies.patients())
    metrics = describe_evaluation(fusion.bundle, studies, split, scored.left_out, where)
    metrics |= {
        "labels_from_reports": MATCHED_WITH in studies.table
        or bool(studies.table.get(LABELS_FROM_REPORTS, np.array(False)).any()),
        "served": by_wrong_share(targets, labels, classifiers, weights),
        "flag": _flag_rates(fusion, targets, image, texts),
    }
    if comparison:
        targets, classifiers = comparison.studies.targets.to_numpy(), dict(comparison.classifiers)
        metrics["five"] = comparison.scores()
    metrics["headline"] = _headline(metrics["served"])
    if out:
        figures = _draw(metrics, targets, classifiers, comparison)
        predictions = scored.columns, scored.rows
        write_evaluation(out, metrics, "fusion_evaluation.html", figures, predictions)
    return metrics


def _served_logits(
    fusion: Fusion, images: Sequence[Reading], texts: Texts
) -> tuple[dict[str, Logits], np.ndarray]:
    """Calibrated log odds, and the probabilities from the image alone."""
    reader = labeller.Labeller()

    def by_labeller(reports: list[str]) -> np.ndarray:
        said = map(reader.values, reports)
        return np.array(
            [[2.0 * (s.get(n) == labeller.PRESENT) - 1 for n in fusion.labels] for s in said]
        )

    def by_model(reports: list[str]) -> np.ndarray:
        each = ordered_map(fusion.text_logits, reports)
        return np.array(list(progress(each, "Reports", len(reports), unit="report")))

    alone, part = (
        np.array([fusion.image_logits(i, h) for i in images]) for h in ("image", "fusion")
    )
    alone, fused = (
        calibrated(alone, fusion.image_points, False),
        with_image(texts.scored(by_model), part),
    )
    with np.errstate(invalid="ignore"):  # NaN where no wrong report could be had.
        served = Logits(
            *(log_odds(calibrated(x, fusion.manifest.operating_points, False)) for x in fused)
        )
    image = Logits(log_odds(alone), log_odds(alone))
    return {"image": image, "labeller": texts.scored(by_labeller), "fusion": served}, alone


def _flag_rates(fusion: Fusion, targets: np.ndarray, image: np.ndarray, texts: Texts) -> Metrics:
    """By label and by what the report says: how often it is flagged when wrong, and when right."""
    label, counts = cache(labeller.Labeller().label), Counter[tuple[str, str, str, bool]]()
    for film, column in zip(*np.nonzero(~np.isnan(targets)), strict=True):
        point = fusion.image_points[column]
        for text in (texts.right[film], texts.wrong[film][column]):
            statement = label(text).get(point.label)
            if point.validated and statement and statement.value in _SAYS:
                flagged = find_disagreements(label(text), image[film, [column]], [point])
                kind = "right" if statement.value == targets[film, column] else "wrong"
                counts[point.label, _SAYS[statement.value], kind, bool(flagged)] += 1
    return {
        point.label: {
            says: {
                kind: {
                    "flagged": counts[point.label, says, kind, True],
                    "reports": sum(counts[point.label, says, kind, f] for f in (True, False)),
                }
                for kind in ("wrong", "right")
            }
            for says in (ABSENT, PRESENT)
        }
        for point in fusion.image_points
        if point.validated
    }


def _headline(served: Metrics) -> str:
    lines = [
        f"{float(share):.0%} of reports wrong: mean ROC AUC "
        + ", ".join(f"{name} {with_interval(s['roc_auc'])}" for name, s in scores.items())
        for share, scores in served["wrong_shares"].items()
    ]
    return "\n".join([*lines, "Scored"])


def _draw(
    metrics: Metrics,
    targets: np.ndarray,
    classifiers: Mapping[str, Logits],
    five: Comparison | None,
) -> dict[str, Figure]:
    data = metrics["data"]
    title = ", ".join(data["sources"])
    title += f", label-matched with {data['matched_with']}" if data["matched_with"] else ""
    shares = metrics["five" if five else "served"]["wrong_shares"]
    figures = {"wrong_reports": wrong_reports(shares, title)}
    if (targets == 1).any() and (targets == 0).any():
        figures["curves"] = curves(targets, classifiers, title)
    if five:
        label = five.studies.labels[0]
        figures["activation_maps"] = activation_maps(five.activation_maps, f"{label}: {title}")
    return figures


EVALUATOR = Evaluator(evaluate_fusion)
