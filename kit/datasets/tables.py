"""CSV, TSV and Excel tables as people save them → text cells under snake-case column names."""

import csv
import gzip
import re
import zipfile
from collections.abc import Collection, Iterable
from itertools import islice
from pathlib import Path

import pandas as pd

from kit.errors import KitError
from kit.files import FORMULA_STARTS, replacing
from kit.labels import snake_case

_SEPARATORS = ",;\t|"
_HEADER_WITHIN = 30

Rows = list[list[str]]


class MissingColumn(KitError):
    """The table has no header with the column that was asked for."""


def read_table(path: Path, key_column: str) -> pd.DataFrame:
    """The rows under the header that holds `key_column`, indexed by their row in the file.

    `attrs["headings"]` maps each column's name back to its heading as typed.
    """
    try:
        find_rows = _sheet_rows if path.suffix.lower() == ".xlsx" else _text_rows
        rows = find_rows(path, key_column)
    except UnicodeDecodeError as error:
        raise KitError(f"{path} is not UTF-8 text; save it as 'CSV UTF-8' or .xlsx") from error
    except csv.Error as error:
        raise KitError(f"{path} has a stray or unclosed quotation mark ({error})") from error
    except (OSError, EOFError, zipfile.BadZipFile) as error:
        raise KitError(f"cannot read {path}: {error}") from error
    header_at = _find_header(rows, key_column)
    if header_at is None:
        raise MissingColumn(f"{path} has no column named {key_column!r}")
    return _frame(path, rows, header_at, key_column)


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


def _sheet_rows(path: Path, key_column: str) -> Rows:
    """The first sheet that has the column."""
    sheets = pd.read_excel(path, sheet_name=None, header=None, dtype=str, keep_default_na=False)
    tables = (sheet.fillna("").to_numpy().tolist() for sheet in sheets.values())
    return next((rows for rows in tables if _find_header(rows, key_column) is not None), [])


def _text_rows(path: Path, key_column: str) -> Rows:
    """Split at whichever separator makes the column appear."""
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    with opener(path, "rt", encoding="utf-8-sig", newline="") as file:
        lines = list(file)
    for separator in _SEPARATORS:
        top = csv.reader(lines[:_HEADER_WITHIN], delimiter=separator)
        if _find_header(top, key_column) is not None:
            return list(csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True))
    return []


def _find_header(rows: Iterable[list[str]], key_column: str) -> int | None:
    top = enumerate(islice(rows, _HEADER_WITHIN))
    return next((at for at, row in top if any(_is_name(cell, key_column) for cell in row)), None)


def _is_name(cell: str, name: str) -> bool:
    return snake_case(cell).replace("_", "") == name.replace("_", "")


def _frame(path: Path, rows: Rows, header_at: int, key_column: str) -> pd.DataFrame:
    names = [key_column if _is_name(c, key_column) else snake_case(c) for c in rows[header_at]]
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise KitError(f"{path} has two columns named {repeated[0]!r}")
    numbers, body = [], []
    for number, row in enumerate(rows[header_at + 1 :], start=header_at + 2):
        cells = [cell.strip() for cell in row]
        if any(cells[len(names) :]):
            raise KitError(f"{path}, row {number}: more cells than the header has columns")
        if any(cells) and row != rows[header_at]:
            numbers.append(number)
            body.append(cells[: len(names)] + [""] * (len(names) - len(cells)))
    table = pd.DataFrame(body, index=numbers, columns=names, dtype=object)
    table.attrs["headings"] = dict(zip(names, map(str.strip, rows[header_at]), strict=True))
    return table.drop(columns="", errors="ignore")
