"""What the cells of a label table mean."""

from collections.abc import Callable, Collection
from pathlib import Path

import numpy as np
import pandas as pd

from kit.datasets.studies import UNCERTAIN
from kit.datasets.tables import cell_error
from kit.imaging.film import parse_age, parse_sex, parse_view
from kit.labels import FINDINGS, NORMAL, label_name

SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validate", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_UNKNOWN = ("na", "n/a", "#n/a", "nan", "null", "unknown")
_FLAGS = {
    **dict.fromkeys(("true", "yes", "y", "x", "positive", "present"), 1.0),
    **dict.fromkeys(("false", "no", "n", "negative", "absent", ""), 0.0),
    **dict.fromkeys(_UNKNOWN, np.nan),
}
_NOT_A_FLAG = 2.0


def each_distinct(cells: pd.Series, parse: Callable[[str], object]) -> pd.Series:
    return cells.map({cell: parse(cell) for cell in cells.unique()})


def blank_if_unknown(cells: pd.Series) -> pd.Series:
    return cells.mask(cells.str.lower().isin(_UNKNOWN), "")


def patient_facts(age: pd.Series, sex: pd.Series, view: pd.Series) -> dict[str, pd.Series]:
    return {
        "age": each_distinct(age, parse_age),
        "sex": each_distinct(sex, parse_sex),
        "view": each_distinct(view, parse_view),
    }


def read_splits(cells: pd.Series, path: Path) -> pd.Series:
    splits = cells.str.lower().map(SPLIT_NAMES | {"": ""})
    if splits.isna().any():
        raise cell_error(path, cells, splits.isna(), "a split is train, val or test")
    return splits


def read_history(cells: pd.Series, labels: Collection[str], path: Path) -> pd.Series:
    """Earlier findings joined by `|`, under our names. A misspelt one must not read as health."""

    def names(cell: str) -> set[str]:
        return {NORMAL if n == "none" else n for n in map(label_name, cell.split("|")) if n}

    wrong = each_distinct(cells, lambda cell: not names(cell) <= {*labels, *FINDINGS, NORMAL})
    if wrong.any():
        raise cell_error(path, cells, wrong, "it must be findings joined by |, 'none', or blank")
    return each_distinct(cells, lambda cell: "|".join(sorted(names(cell))))


def looks_like_flags(cells: pd.Series) -> bool:
    """Whether a column is meant as a label: nearly all that it holds is 0, 1 or the like."""
    flags = each_distinct(cells[cells != ""], _flag).dropna()
    wrong = int((flags == _NOT_A_FLAG).sum())
    return len(flags) > 0 and wrong <= max(1, len(flags) / 20) and wrong < len(flags) / 2


def read_flags(table: pd.DataFrame, columns: list[str], path: Path) -> pd.DataFrame:
    """One label a column: 1, 0, -1 for uncertain. Blank is "not mentioned", and so 0."""
    truth: dict[str, pd.Series] = {}
    for name in columns:
        flags = each_distinct(table[name], _flag)
        if (wrong := flags == _NOT_A_FLAG).any():
            raise cell_error(path, table[name], wrong, "a label is 1, 0, -1 (uncertain) or blank")
        truth[label_name(name)] = flags
    return pd.DataFrame(truth, index=table.index)


def read_label_lists(cells: pd.Series) -> pd.DataFrame:
    """Cells such as `Effusion|Mass` → one 0/1 column a label."""
    codes, distinct = pd.factorize(cells)
    lists = [{label_name(part) for part in cell.split("|")} - {""} for cell in distinct]
    labels = sorted(set().union(*lists))
    rows = np.array([[label in names for label in labels] for names in lists], np.float32)
    return pd.DataFrame(rows.reshape(len(lists), len(labels))[codes], cells.index, labels)


def _flag(cell: str) -> float:
    if cell.lower() in _FLAGS:
        return _FLAGS[cell.lower()]
    try:
        number = float(cell.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        return _NOT_A_FLAG
    return number if number in (0, 1, UNCERTAIN) else _NOT_A_FLAG
