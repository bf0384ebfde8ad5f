"""Figures, drawn without pyplot's global state."""

import math
from collections.abc import Mapping, Sequence
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from kit.files import replacing
from kit.imaging.preprocess import Preprocessing, prepare
from kit.labels import display_name
from kit.scoring import metrics
from kit.serving.decisions import OperatingPoint

_DPI = 110
_COLOURS = [colormaps["tab20"](shade) for shade in (*range(0, 20, 2), *range(1, 20, 2))]
_RELIABILITY_BINS = 5


def save(figure: Figure, path: Path) -> None:
    with replacing(path) as partial:
        figure.savefig(partial, dpi=_DPI)


def panels(count: int, height: float, width: float = 4) -> tuple[Figure, list[Axes]]:
    """Axes of this size in inches, in rows of up to four."""
    rows = math.ceil(count / 4)
    columns = math.ceil(count / rows)
    figure = Figure(figsize=(max(6, width * columns), height * rows), layout="constrained")
    each = [figure.add_subplot(rows, columns, at + 1) for at in range(count)]
    for axes in each:
        axes.spines[["top", "right"]].set_visible(False)
    return figure, each


def history(table: pd.DataFrame, title: str) -> Figure:
    """Each stage's losses, and its other scores on `val`."""
    figure, (losses, scores) = panels(2, height=4)
    lines = {
        "loss": (losses, ".:"),
        "val_loss": (losses, ".-"),
        "val_accuracy": (scores, ".:"),
        "val_auroc": (scores, ".-"),
        "val_f1": (scores, ".-"),
        "val_dice": (scores, ".-"),
    }
    for (stage, epochs), colour in zip(table.groupby("stage", sort=False), cycle(_COLOURS)):
        for name, (axes, style) in lines.items():
            if name in epochs:
                label = stage if name == "val_loss" else None
                axes.plot(epochs["epoch"], epochs[name], style, color=colour, label=label)
    losses.set(xlabel="Epoch", ylabel="Loss on val, and in training (dotted)")
    scores.set(xlabel="Epoch", ylabel="AUROC, F1 or Dice, and accuracy (dotted)")
    figure.legend(loc="outside lower center", ncols=5, frameon=False)
    figure.suptitle(title)
    return figure


def sweep(table: pd.DataFrame, title: str) -> Figure:
    figure, (axes,) = panels(1, height=4)
    axes.semilogx(table["learning_rate"], table["loss"], color="0.8")
    axes.semilogx(table["learning_rate"], table["smoothed_loss"])
    axes.set(xlabel="Learning rate", ylabel="Training loss", title=title)
    return figure


def clahe(pixels: np.ndarray, steps: Preprocessing) -> Figure:
    """The vit8 paper's Figures 2 and 3: a film before and after CLAHE, and its grey levels."""
    figure, (*sides, levels) = panels(3, height=4)
    clips = {"Before": 0.0, "After": steps.clahe_clip}
    for axes, (name, clip) in zip(sides, clips.items(), strict=True):
        image, _ = prepare(pixels, steps.model_copy(update={"clahe_clip": clip}))
        axes.imshow(image, cmap="gray", vmin=0, vmax=255)
        axes.set(title=f"{name} CLAHE", xticks=[], yticks=[], frame_on=False)
        levels.stairs(*np.histogram(image, 64, (0, 256)), fill=True, alpha=0.55, label=name)
    levels.set(xlabel="Grey level", ylabel="Pixels", title="Intensity histogram")
    levels.legend(frameon=False)
    return figure


def class_weights(weights: Mapping[str, float]) -> Figure:
    """The vit8 paper's Figure 4."""
    figure, (axes,) = panels(1, height=1.4 + 0.35 * len(weights))
    axes.bar_label(axes.barh(list(weights), list(weights.values())), fmt="%.2f", padding=3)
    axes.invert_yaxis()
    axes.set(xlabel="Weight in the loss", title="Class weights")
    return figure


def label_curves(
    targets: np.ndarray, probabilities: np.ndarray, points: Sequence[OperatingPoint]
) -> Figure:
    """ROC, precision-recall and calibration curves, one colour a label."""
    figure, (roc, precision, calibration) = panels(3, height=5)
    for point, known, scores, colour in zip(points, targets.T, probabilities.T, cycle(_COLOURS)):
        if not _has_both(known):
            continue
        name = display_name(point.label, len(points)) + " (not validated)" * (not point.validated)
        draw_curves(roc, precision, known, scores, color=colour, label=name)
        weights = metrics.prevalence_weights(known, point.prevalence)
        calibration.plot(*_reliability(known, scores, weights), ".-", color=colour, linewidth=0.8)
    calibration.plot([0, 1], [0, 1], color="0.7", linestyle=":")
    roc.set(title="ROC, one against the rest")
    precision.set(title="Precision and recall")
    calibration.set(title="Calibration", xlabel="Mean probability", ylabel="Observed rate")
    root = (lambda x: np.sign(x) * np.sqrt(np.abs(x)), lambda x: np.sign(x) * x**2)
    calibration.set_xscale("function", functions=root)
    calibration.set_yscale("function", functions=root)
    ticks = [0, 0.02, 0.1, 0.3, 0.6, 1]
    calibration.set(xticks=ticks, yticks=ticks, xlim=(0, 1), ylim=(0, 1))
    if (legend := roc.get_legend_handles_labels())[0]:
        figure.legend(*legend, loc="outside lower center", ncols=4, frameon=False)
    return figure


def reader_points(truth: pd.DataFrame, scores: pd.DataFrame, readers: metrics.Metrics) -> Figure:
    """A panel a label, with the model's ROC curve and a point for each reader."""
    labels = [label for label in scores if any(label in r["labels"] for r in readers.values())]
    figure, each = panels(len(labels), height=3, width=3)
    marks = {}
    for axes, label in zip(each, labels, strict=True):
        draw_curves(axes, None, truth[label].to_numpy(), scores[label].to_numpy(), color="0.2")
        axes.set_title(display_name(label, 0))
        for (name, reader), colour in zip(readers.items(), cycle(_COLOURS)):
            if rates := reader["labels"].get(label):
                x, y = 1 - rates["specificity"]["value"], rates["sensitivity"]["value"]
                is_judge = reader["set_the_truth"]
                title = f"Reader {name}" + " (set the truth)" * is_judge
                (marks[title],) = axes.plot(x, y, "x" if is_judge else "o", color=colour)
    figure.legend(marks.values(), marks, loc="outside lower center", ncols=3, frameon=False)
    return figure


def roc_curves(
    targets: np.ndarray, models: Mapping[str, np.ndarray], labels: Sequence[str]
) -> Figure:
    """A panel for each model's probabilities, with a curve a label."""
    figure, each = panels(len(models), height=4.4)
    for axes, (name, probabilities) in zip(each, models.items(), strict=True):
        for label, known, scores, colour in zip(
            labels, targets.T, probabilities.T, cycle(_COLOURS)
        ):
            if _has_both(known):
                area = metrics.auroc(known, scores)[0]
                draw_curves(axes, None, known, scores, color=colour, label=f"{label} {area:.2f}")
        axes.set_title(name, wrap=True)
        if axes.lines:
            axes.legend(title="AUROC", loc="lower right", fontsize=7, frameon=False)
    return figure


def confusion_matrices(matrices: Mapping[str, np.ndarray], labels: Sequence[str]) -> Figure:
    """A panel a model. Each cell is shaded by its share of the true class."""
    side = min(12, 3 + 0.35 * len(labels))
    figure, each = panels(len(matrices), height=side, width=side)
    for axes, (name, counts) in zip(each, matrices.items(), strict=True):
        shares = counts / counts.sum(axis=1, keepdims=True).clip(min=1)
        axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
        for row, column in zip(*counts.nonzero(), strict=True):
            colour = "white" if shares[row, column] > 0.55 else "black"
            axes.text(column, row, counts[row, column], color=colour, ha="center", va="center")
        axes.set_xticks(range(len(labels)), labels, rotation=45, ha="right", rotation_mode="anchor")
        axes.set_yticks(range(len(labels)), labels)
        axes.set(title=name, xlabel="Top class", ylabel="True class")
    return figure


def draw_curves(
    roc: Axes, precision: Axes | None, targets: np.ndarray, scores: np.ndarray, **style: Any
) -> None:
    """Add one ROC curve, and perhaps its precision-recall curve."""
    points = metrics.curves(targets, scores)
    if not roc.lines:
        roc.plot([0, 1], [0, 1], color="0.7", linestyle=":")
        roc.set(xlabel="1 - specificity", ylabel="Sensitivity")
    x, y = np.r_[0, points["false_positive_rate"]], np.r_[0, points["sensitivity"]]
    roc.plot(x, y, linewidth=1.2, **style)
    if precision:
        precision.step(points["sensitivity"], points["precision"], linewidth=1.2, **style)
        precision.set(xlabel="Recall", ylabel="Precision", ylim=(0, 1.02))


def _has_both(targets: np.ndarray) -> bool:
    return bool((targets == 1).any() and (targets == 0).any())


def _reliability(
    targets: np.ndarray, scores: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Bins that expect as many positives each, since most films of a rare label score near 0."""
    order = np.argsort(scores)
    expected = (scores * weights)[order].cumsum()
    bins = (expected / expected[-1] * _RELIABILITY_BINS).astype(int).clip(max=_RELIABILITY_BINS - 1)
    total, said, seen = (np.bincount(bins, (v * weights)[order]) for v in (1, scores, targets == 1))
    return said[total > 0] / total[total > 0], seen[total > 0] / total[total > 0]
