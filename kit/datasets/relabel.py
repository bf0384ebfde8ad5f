"""Between findings, of which a film has any number, and classes, of which it has one."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from kit.datasets.studies import Studies
from kit.labels import ABNORMAL, COMMON_FINDINGS, EIGHT_CLASSES, NORMAL

FITS_NO_CLASS = "fits none of the classes"

_DUAL_CLASSES = {name: set(name.split("_")) for name in EIGHT_CLASSES if "_" in name}
_SHOWS_ANYTHING = "shows_anything"  # A column that outlives the choice of labels.
_NOT_DISEASES = ["support_devices", NORMAL]


def relabel_for(studies: Studies, multiclass: bool, labels: Sequence[str] = ()) -> Studies:
    """The labels of a model with classes or with findings; by default, the data's own."""
    if multiclass:
        return as_classes(studies, labels)
    return as_findings(studies).with_labels(labels) if labels else as_findings(studies)


def as_classes(studies: Studies, classes: Sequence[str] = ()) -> Studies:
    """Give each film one of `classes`: by default the data's own, or else the eight.

    Findings that no class names are ignored, but a film with any finding is never `normal`.
    """
    if studies.multiclass:
        targets = studies.targets.reindex(columns=classes or studies.labels, fill_value=0)
        return replace(studies, targets=targets).exclude(~targets.any(axis=1), FITS_NO_CLASS)
    diseases = studies.targets.drop(columns=_NOT_DISEASES, errors="ignore")
    if not classes:
        classes = EIGHT_CLASSES if set(EIGHT_CLASSES) & set(diseases) else [*diseases, NORMAL]
    members = {name: _DUAL_CLASSES.get(name, {name}) for name in classes if name != NORMAL}
    named = studies.targets[[f for f in studies.labels if any(f in m for m in members.values())]]
    fits = {
        name: (named == named.columns.isin(findings)).all(axis=1) & (findings <= set(named))
        for name, findings in members.items()
    }
    fits[NORMAL] = (diseases == 0).all(axis=1) & (named == 0).all(axis=1)
    if NORMAL in studies.targets:  # The film may have a finding that has no label.
        fits[NORMAL] &= studies.targets[NORMAL] != 0
    targets = pd.DataFrame(fits)[list(classes)].astype(np.float32)
    classed = replace(studies, targets=targets, multiclass=True)
    classed = classed.exclude(named.isna().any(axis=1), "a label is uncertain")
    return classed.exclude(~targets.any(axis=1), FITS_NO_CLASS)


def as_findings(studies: Studies) -> Studies:
    """`normal` becomes the absence of the others, and a dual class its two findings."""
    targets = studies.targets.drop(columns=NORMAL, errors="ignore")
    for dual, findings in _DUAL_CLASSES.items():
        if dual in targets:
            both = targets.pop(dual)
            targets = targets.assign(
                **{f: np.maximum(targets.get(f, 0), both) for f in sorted(findings)}
            )
    if ABNORMAL in targets:
        anything = targets[ABNORMAL]
    elif NORMAL in studies.targets:
        anything = 1 - studies.targets[NORMAL]
    else:  # The lack of a few findings says little.
        anything = _any_label(targets).where(targets.notna().sum(axis=1) >= len(COMMON_FINDINGS))
    marked = studies.assign(**{_SHOWS_ANYTHING: anything})
    return replace(marked, targets=targets, multiclass=False)


def abnormal_truth(studies: Studies, or_any_label: bool = False) -> pd.Series:
    """Whether each film shows anything: 1, 0, or NaN where the data does not say.

    With `or_any_label`, the labels at hand decide if the data does not have both kinds of film.
    """
    truth = studies.table.get(_SHOWS_ANYTHING, pd.Series(np.nan, studies.table.index))
    return _any_label(studies.targets) if or_any_label and truth.nunique() < 2 else truth


def _any_label(targets: pd.DataFrame) -> pd.Series:
    diseases = targets.drop(columns=_NOT_DISEASES, errors="ignore")
    return diseases.max(axis=1).where((diseases == 1).any(axis=1) | diseases.notna().all(axis=1))
