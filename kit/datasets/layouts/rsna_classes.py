"""RSNA's radiologists' classes and boxes for NIH films, laid over NIH's mined labels."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from kit.datasets.layouts.nih import film_name, read_regions
from kit.datasets.layouts.rsna import CLASSES
from kit.datasets.matching import find_named
from kit.datasets.studies import Box, Studies
from kit.datasets.tables import cell_error, read_table, require_columns
from kit.labels import ABNORMAL, FINDINGS, NORMAL, OPACITY, label_name

_WORDS_FOR_OPACITY = ["infiltration", "consolidation"]


def is_overlay(path: Path) -> bool:
    return path.is_dir() and all(find_named(path, name) for name in ("classes", "opacity_boxes"))


def lay_over(studies: Studies, folder: Path) -> Studies:
    """Add `abnormal` and `lung_opacity`, and drop the mined labels that they contradict."""
    table, targets = studies.table, studies.targets.copy()
    names = table["path"].map(film_name)
    classes = names.map(_classes(folder))
    abnormal, opaque = classes.notna() & (classes != NORMAL), classes == OPACITY
    findings = list(FINDINGS)
    targets.loc[classes == NORMAL, findings] = 0
    # The radiologists saw something that the mining missed, but do not say what.
    targets.loc[abnormal & ~targets[findings].any(axis=1), findings] = np.nan
    named = targets[_WORDS_FOR_OPACITY]
    targets[_WORDS_FOR_OPACITY] = named.mask(named.eq(0).mul(opaque, axis=0))
    for label, present in ((ABNORMAL, abnormal), (OPACITY, opaque)):
        targets[label] = present.astype(np.float32).where(classes.notna())
    targets[NORMAL] = (1 - targets[ABNORMAL]).fillna(targets[NORMAL])
    added = _boxes(folder)
    boxes = [(*own, *added.get(name, ())) for own, name in zip(table["boxes"], names, strict=True)]
    return replace(studies.assign(boxes=boxes, source="nih_rsna"), targets=targets)


def _classes(folder: Path) -> pd.Series:
    path = find_named(folder, "classes")
    assert path
    rows = read_table(path, "image")
    require_columns(rows, ("rsna_class",), path)
    classes = rows["rsna_class"].map(label_name)
    if (wrong := ~classes.isin([*CLASSES, ""])).any():
        rule = "it must be Normal, Lung Opacity, No Lung Opacity / Not Normal, or empty"
        raise cell_error(path, rows["rsna_class"], wrong, rule)
    names = rows["image"].map(film_name)
    if (twice := classes.groupby(names).transform("nunique") > 1).any():
        raise cell_error(path, rows["image"], twice, "that film has two classes")
    return classes[classes != ""].groupby(names).first()


def _boxes(folder: Path) -> dict[str, list[Box]]:
    path, sides = find_named(folder, "opacity_boxes"), ("x", "y", "width", "height")
    assert path
    rows, boxes = read_table(path, "image"), defaultdict(list)
    for name, region in zip(rows["image"], read_regions(rows, sides, path), strict=True):
        boxes[film_name(name)].append(Box(OPACITY, region))
    return boxes
