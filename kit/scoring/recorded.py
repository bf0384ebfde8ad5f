"""An evaluation's metrics as tables to draw. A table is empty if the evaluation lacks them."""

import pandas as pd

from kit.labels import ABNORMAL, display_name
from kit.scoring.metrics import Metrics

ABNORMALITY = "any abnormality"
STANDINGS = ("validated", "not validated")

_FAULT_GROUPS = {"simulated": "simulated faults", "real": "real faults"}


def subjects(evaluation: Metrics) -> dict[str, Metrics]:
    """Its metrics, under the name of the data that they were measured on."""
    data = evaluation["data"]
    where = f", where {data['where']}" if data.get("where") else ""
    name = f"{', '.join(data['sources'])} ({data['split']}{where})"
    if data.get("matched_with"):
        name += f", label-matched with {data['matched_with']}"
    groups = {
        f"{evaluation[key]['films']} films with {title}: {name}": evaluation[key]
        for key, title in _FAULT_GROUPS.items()
        if key in evaluation
    }
    return groups or {f"{data['films']} films: {name}": evaluation}


def areas(metrics: Metrics) -> pd.DataFrame:
    """Each label's AUROC, with its interval; for anatomy, that of the ratio for cardiomegaly."""
    by_view = {
        f"cardiomegaly, {view} films": s for view, s in metrics.get("cardiomegaly", {}).items()
    }
    return pd.DataFrame(
        {"label": name, **scores["auroc"], "standing": STANDINGS[not scores.get("validated", True)]}
        for name, scores in (_by_name(metrics) | by_view).items()
        if scores["auroc"]["value"] is not None
    )


def curves(metrics: Metrics) -> pd.DataFrame:
    """A row a point of each label's ROC and precision-recall curves.

    A curve ends where every film is called, so its last precision is the prevalence.
    """
    each = [
        pd.DataFrame(curve).assign(label=name, prevalence=curve["precision"][-1])
        for name, scores in _by_name(metrics).items()
        if (curve := scores.get("curve"))
    ]
    return pd.concat(each).reset_index(names="point") if each else pd.DataFrame()


def readers(metrics: Metrics) -> pd.DataFrame:
    """Each radiologist's point on each label's ROC curve."""
    count = len(metrics.get("labels", {}))
    rows = (
        (
            name,
            reader["set_the_truth"],
            ABNORMALITY if label == ABNORMAL else display_name(label, count),
            round(1 - rates["specificity"]["value"], 3),
            rates["sensitivity"]["value"],
        )
        for name, reader in metrics.get("readers", {}).get("by_reader", {}).items()
        for label, rates in reader["labels"].items()
    )
    columns = ["reader", "set_the_truth", "label", "false_positive_rate", "sensitivity"]
    return pd.DataFrame(rows, columns=columns)


def wrong_reports(metrics: Metrics) -> pd.DataFrame:
    """Fusion's mean AUROC as more of the reports are wrong."""
    return pd.DataFrame(
        {"wrong_share": float(share), "classifier": name, **scores["roc_auc"]}
        for share, classifiers in metrics.get("served", {}).get("wrong_shares", {}).items()
        for name, scores in classifiers.items()
        if scores["roc_auc"]["value"] is not None
    )


def overlaps(metrics: Metrics) -> pd.DataFrame:
    """Anatomy's Dice for each part, and the share of films that got a ratio."""
    scores = {f"Dice, {part}": s for part, s in metrics.get("dice", {}).get("parts", {}).items()}
    scores |= {"Films with a ratio": metrics["measured"]} if "measured" in metrics else {}
    return pd.DataFrame({"label": name.replace("_", " "), **s} for name, s in scores.items())


def writers(metrics: Metrics) -> pd.DataFrame:
    """The clinical macro F1 of the report model and of its baselines."""
    return pd.DataFrame(
        {"label": name.replace("_", " "), **scores["clinical_macro_f1"]}
        for name, scores in metrics.get("writers", {}).items()
        if scores["clinical_macro_f1"]["value"] is not None
    )


def _by_name(metrics: Metrics) -> dict[str, Metrics]:
    """Each label's scores, after those of abnormality if it has them."""
    labels = metrics.get("labels", {})
    first = {ABNORMALITY: metrics["abnormality"]} if "abnormality" in metrics else {}
    return first | {display_name(label, len(labels)): scores for label, scores in labels.items()}
