"""CSV, TSV and Excel tables as people save them → text cells under snake-case column names."""

import re
from collections import Counter
from collections.abc import Collection, Iterable
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from kit.datasets.table_files import HEADER_WITHIN, Row, read_rows
from kit.errors import KitError
from kit.files import FORMULA_STARTS, replacing
from kit.labels import snake_case

_UNNAMED = "Unnamed "
_BLANKS = " \t\r\n\v\f\xa0\u2007\u2009\u202f\u3000\u200b\u200e\u200f\ufeff"


class _Header(NamedTuple):
    at: int
    width: int


class MissingColumn(KitError):
    """The table has no header with the column that was asked for."""


def read_table(path: Path, key_column: str, keep_unnamed: bool = False) -> pd.DataFrame:
    """The rows under the header that holds `key_column`, indexed by their row in the file.

    `attrs["headings"]` maps each column's name back to its heading as typed.
    """
    rows = list(read_rows(path, lambda top: _find_header(top, key_column).width))
    header = _find_header(rows, key_column)
    if not header.width:
        raise MissingColumn(f"{path} has no column named {key_column!r}")
    table = _frame(path, rows, header.at, key_column)
    unnamed = [name for name in table if name.startswith(_UNNAMED)]
    return table.drop(columns=[n for n in unnamed if not (keep_unnamed and table[n].any())])


def write_table(table: pd.DataFrame, path: Path) -> None:
    """Write a CSV in which a spreadsheet runs no cell as a formula."""

    def as_text(cell: object) -> object:
        is_formula = isinstance(cell, str) and cell.startswith(FORMULA_STARTS)
        return f"'{cell}" if is_formula and not re.fullmatch(r"-[\d.]+", str(cell)) else cell

    with replacing(path) as partial:
        texts = {name: table[name].map(as_text) for name in table.select_dtypes(exclude="number")}
        safe = table.assign(**texts).rename(columns=as_text)
        safe.to_csv(partial, index=False, errors="backslashreplace")


def column(table: pd.DataFrame, *names: str) -> pd.Series:
    """The first of these columns that the table has, or else blanks."""
    present = next((name for name in names if name in table), None)
    return table[present] if present else pd.Series("", table.index, dtype=object)


def require_columns(table: pd.DataFrame, names: Collection[str], path: Path) -> None:
    if missing := [name for name in names if name not in table]:
        raise MissingColumn(f"{path} has no column named {missing[0]!r}")


def cell_error(path: Path, cells: pd.Series, wrong: pd.Series, rule: str) -> KitError:
    row = wrong.idxmax()
    return KitError(f"{path}, row {row}: {cells.name} is {cells[row]!r}; {rule}")


def _find_header(rows: Iterable[Row], key_column: str) -> _Header:
    """The first row that names the column, unless that is a title and the header follows."""
    found = [
        _Header(at, sum(bool(cell.strip()) for cell in row))
        for at, row in enumerate(islice(rows, HEADER_WITHIN))
        if any(_is_name(cell, key_column) for cell in row)
    ]
    return min(found, key=lambda header: header.width == 1, default=_Header(0, 0))


def _is_name(cell: str, name: str) -> bool:
    return snake_case(cell).replace("_", "") == name.replace("_", "")


def _frame(path: Path, rows: list[Row], header_at: int, key_column: str) -> pd.DataFrame:
    headings = _trimmed(rows[header_at])
    names = [key_column if _is_name(cell, key_column) else snake_case(cell) for cell in headings]
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
        raise KitError(f"{path} has two columns named {repeated[0]!r}")
    numbers, body = [], []
    for number, row in enumerate(islice(rows, header_at + 1, None), start=header_at + 2):
        cells = _trimmed(row)
        if any(cells[len(names) :]):
            raise KitError(f"{path}, row {number}: more cells than the header has columns")
        if any(cells) and cells != headings:
            numbers.append(number)
            body.append(cells[: len(names)] + [""] * (len(names) - len(cells)))
    names = [name or f"{_UNNAMED}{at}" for at, name in enumerate(names, start=1)]
    table = pd.DataFrame(body, index=numbers, columns=names, dtype=object)
    table.attrs["headings"] = {n: text or n for n, text in zip(names, headings, strict=True)}
    return table


def _trimmed(row: Row) -> Row:
    return [cell.strip(_BLANKS) for cell in row]
