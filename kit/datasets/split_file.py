"""A run folder's `split.csv`: where each row of the data went."""

import os
from pathlib import Path

import pandas as pd

from kit.datasets.studies import Studies
from kit.datasets.survey import count_unreadable
from kit.datasets.tables import write_table

_NAME = "split.csv"


def write_split(studies: Studies, run: Path) -> None:
    table = studies.table[["path", "patient_id", "source", "split", "left_out"]]
    write_table(table.assign(path=table["path"].map(os.path.abspath)), run / _NAME)


def unreadable_in(run: Path) -> int:
    return count_unreadable(_read(run)["left_out"].value_counts().to_dict())


def files_fitted_to(run: Path) -> set[str]:
    """The absolute paths of `train` and `val`; none if this is a bundle on its own."""
    if not (run / _NAME).is_file():
        return set()
    return set(_read(run).query("split in ('train', 'val')")["path"])


def _read(run: Path) -> pd.DataFrame:
    return pd.read_csv(run / _NAME, dtype=str)
