"""Google's radiologists' labels for NIH films: their majority, and each reader's own."""

from pathlib import Path

import numpy as np
import pandas as pd

from kit.datasets import cells
from kit.datasets.layouts.nih import film_name
from kit.datasets.matching import find_main_table, find_named, match_files
from kit.datasets.studies import UNCERTAIN, Studies
from kit.datasets.tables import MissingColumn, cell_error, column, read_table, require_columns
from kit.datasets.targets import read_flags
from kit.labels import ABNORMAL, FINDINGS, label_name

_LABELS = [*FINDINGS, ABNORMAL]


def read(data: Path) -> Studies | None:
    path = find_main_table(data, "labels")
    if path is None:
        return None
    try:
        rows = read_table(path, "image_id")
        require_columns(rows, ("patient_id", *_LABELS), path)
    except MissingColumn:  # Many a user's own table has this name.
        return None
    if not rows["image_id"].map(film_name).str.fullmatch(r"\d{8}_\d{3}").all() or "path" in rows:
        return None
    paths, causes = match_files(rows["image_id"], path.parent)
    table = pd.DataFrame(
        {
            "path": paths,
            "left_out": causes,
            "source": "nih_expert",
            "view": "PA",
            "patient_id": cells.read_patient_ids(rows, path),
            "split": cells.read_splits(column(rows, "split"), path),
        }
    )
    return Studies.of(table, read_flags(rows, _LABELS, path))


def read_readers(data: Path, films: pd.Series) -> dict[str, pd.DataFrame]:
    """Each reader's labels, from a `readers` table beside the data's own, if there is one.

    They have a row for each of the paths in `films`, with NaN for what a reader did not judge.
    """
    path = find_named(data if data.is_dir() else data.parent, "readers")
    try:
        rows = read_table(path, "reader_id") if path else pd.DataFrame()
    except MissingColumn:  # Perhaps a list of staff.
        return {}
    names = column(rows, "image_id", "path")
    if path is None or (names == "").all():
        return {}
    keys = [cells.read_keys(rows["reader_id"], path), names.map(film_name)]
    labels = [name for name in rows if label_name(name) in _LABELS]
    flags = read_flags(rows, labels, path).replace(UNCERTAIN, np.nan).set_index(keys)
    if (twice := pd.Series(flags.index.duplicated(), rows.index)).any():
        raise cell_error(path, names, twice, "one reader has two rows for that film")
    return {
        reader: flags.loc[reader].reindex(films.map(film_name)).reset_index(drop=True)
        for reader in sorted(set(keys[0]))
    }
