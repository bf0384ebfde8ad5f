"""How well a label can be told without looking at the film."""

from typing import Any

import numpy as np
import pandas as pd
from sklearn.tree import DecisionTreeClassifier

from kit.datasets.splits import link_groups
from kit.datasets.studies import Studies
from kit.scoring.metrics import auroc, mean_of_known

SHORTCUT_AUROC = 0.8

_FOLDS = 5
_MIN_FILMS = 5
_CLUE_NAMES = {"source": "the source", "view": "the view", "size": "the image size"}


def shortcut_aurocs(studies: Studies) -> dict[str, dict[str, float | None]]:
    """For each label and clue, the AUROC of a small tree, cross-validated by patient."""
    table = studies.table
    clues = {
        "source": pd.get_dummies(table["source"]).to_numpy(),
        "view": pd.get_dummies(table["view"]).to_numpy(),
        "size": np.c_[table["width"], table["height"], table["width"] / table["height"]],
    }
    groups = link_groups(studies)
    return {
        label: {
            name: _cross_validated(clue, truth.to_numpy(), groups) for name, clue in clues.items()
        }
        for label, truth in studies.truth.items()
    }


def find_shortcuts(
    studies: Studies, aurocs: dict[str, dict[str, float | None]]
) -> list[dict[str, Any]]:
    """The worst first: labels that cannot be told from their source at all."""
    sources, found = studies.table["source"], []
    for label, by_clue in aurocs.items():
        with_it, without = (set(sources[studies.truth[label] == value]) for value in (1, 0))
        if with_it and without and not with_it & without:
            message = (
                f"{label} comes only from {', '.join(sorted(with_it))}, with no negatives there. "
                "A model can learn the source instead, and no score on this data would show it."
            )
            found.append({"label": label, "clue": "source", "auroc": 1.0, "message": message})
            by_clue = {clue: area for clue, area in by_clue.items() if clue != "source"}
        for clue, area in by_clue.items():
            if area is not None and area >= SHORTCUT_AUROC:
                message = f"{_CLUE_NAMES[clue]} alone predicts {label} with AUROC {area:.2f}."
                found.append({"label": label, "clue": clue, "auroc": area, "message": message})
    return sorted(found, key=lambda shortcut: -shortcut["auroc"])


def _cross_validated(clue: np.ndarray, truth: np.ndarray, groups: np.ndarray) -> float | None:
    known = ~np.isnan(truth)
    clue, truth, groups = clue[known], truth[known], groups[known]
    if min((truth == 1).sum(), (truth == 0).sum()) < _MIN_FILMS or (clue == clue[0]).all():
        return None
    folds, areas = _folds(truth, groups), []
    for fold in range(_FOLDS):
        held_out = folds == fold
        if held_out.any() and len(set(truth[~held_out])) == 2:
            tree = DecisionTreeClassifier(max_depth=5, min_samples_leaf=3, random_state=0)
            guesses = tree.fit(clue[~held_out], truth[~held_out]).predict_proba(clue[held_out])
            areas.append(auroc(truth[held_out], guesses[:, 1])[0])
    mean = float(mean_of_known(np.array(areas)))
    return None if np.isnan(mean) else round(mean, 3)


def _folds(truth: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Deal the groups out in turn, those with a positive first."""
    shuffled = pd.Series(truth).groupby(groups).max().sample(frac=1, random_state=0)
    order = shuffled.sort_values(kind="stable", ascending=False).index
    return pd.Series(np.arange(len(order)) % _FOLDS, order)[groups].to_numpy()
