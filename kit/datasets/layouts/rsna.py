"""The RSNA Pneumonia Detection Challenge: a row a box, under a `patientId` that names a film."""

import logging
from pathlib import Path

import pandas as pd

from kit.datasets.layouts import nih
from kit.datasets.matching import find_main_table, find_named, match_files
from kit.datasets.studies import Box, Studies
from kit.datasets.tables import cell_error, read_table, require_columns
from kit.datasets.targets import read_flags
from kit.labels import NORMAL, OPACITY, label_name

log = logging.getLogger(__name__)

# Its `Target` is an opacity that suggests pneumonia, so it serves models that have either label.
_LABELS = ("pneumonia", OPACITY)
CLASSES = (NORMAL, OPACITY, "no_lung_opacity_not_normal")


def read(data: Path) -> Studies | None:
    path = find_main_table(data, r"stage_[12]_train_labels")
    if not path:
        return None
    rows = read_table(path, "patient_id")
    require_columns(rows, ("target",), path)
    films, flags = rows["patient_id"], read_flags(rows, ["target"], path)["target"]
    if (wrong := ~flags.isin((0, 1)) | (rows["target"] == "")).any():
        raise cell_error(path, rows["target"], wrong, "it must be 1 or 0")
    if (twice := flags.groupby(films).transform("nunique") > 1).any():
        raise cell_error(path, films, twice, "another row gives that film another Target")
    target, boxed = flags.groupby(films, sort=False).first(), rows[flags == 1]
    boxes: dict[str, tuple[Box, ...]] = dict.fromkeys(target.index, ())
    regions = nih.read_regions(boxed, ("x", "y", "width", "height"), path)
    for film, region in zip(boxed["patient_id"], regions, strict=True):
        boxes[film] += tuple(Box(label, region) for label in _LABELS)
    targets = pd.DataFrame(dict.fromkeys(_LABELS, target))
    if classes_path := find_named(path.parent, r"stage_[12]_detailed_class_info"):
        listed = read_table(classes_path, "patient_id")
        require_columns(listed, ("class",), classes_path)
        classes = listed["class"].map(label_name)
        if (wrong := ~classes.isin(CLASSES)).any():
            rule = "it must be Normal, Lung Opacity or No Lung Opacity / Not Normal"
            raise cell_error(classes_path, listed["class"], wrong, rule)
        classes = classes.groupby(listed["patient_id"]).first()
        targets[NORMAL] = (classes == NORMAL).astype(float)
    log.warning("RSNA's patientId names a film, so one person's films may lie on two sides.")
    paths, causes = match_files(target.index, path.parent)
    table = pd.DataFrame({"path": paths, "left_out": causes, "boxes": list(boxes.values())})
    return Studies.of(table.assign(source="rsna_pneumonia"), targets)
