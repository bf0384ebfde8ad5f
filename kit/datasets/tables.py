"""CSV, TSV and Excel tables as people save them → text cells under snake-case column names."""

import csv
import gzip
import io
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
    """The rows under the header that holds `key_column`, indexed by their row in the file."""
    try:
        readings = _sheets(path) if path.suffix.lower() == ".xlsx" else _separations(path)
        for rows in readings:
            top = list(islice(rows, _HEADER_WITHIN))
            header_at = _find_header(top, key_column)
            if header_at is not None:
                return _frame(path, [*top, *rows], header_at, key_column)
    except UnicodeDecodeError as error:
        raise KitError(f"{path} is not UTF-8 text; save it as 'CSV UTF-8' or .xlsx") from error
    except csv.Error as error:
        raise KitError(f"{path} has a quotation mark that is not closed ({error})") from error
    except (OSError, EOFError, zipfile.BadZipFile) as error:
        raise KitError(f"cannot read {path}: {error}") from error
    raise MissingColumn(f"{path} has no column named {key_column!r}")


def write_table(table: pd.DataFrame, path: Path) -> None:
    """Write a CSV in which a spreadsheet runs no cell as a formula."""

    def as_text(cell: object) -> object:
        return f"'{cell}" if isinstance(cell, str) and cell.startswith(FORMULA_STARTS) else cell

    with replacing(path) as partial:
        table.map(as_text).to_csv(partial, index=False, errors="backslashreplace")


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


def _sheets(path: Path) -> Iterable[Iterable[list[str]]]:
    sheets = pd.read_excel(path, sheet_name=None, header=None, dtype=str, keep_default_na=False)
    return (iter(sheet.fillna("").to_numpy().tolist()) for sheet in sheets.values())


def _separations(path: Path) -> Iterable[Iterable[list[str]]]:
    content = path.read_bytes()
    text = (gzip.decompress(content) if path.suffix.lower() == ".gz" else content).decode(
        "utf-8-sig"
    )

    def rows(separator: str, strict: bool) -> Iterable[list[str]]:
        lines = io.StringIO(text, newline="")
        return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)

    # Only the separator that reveals a header has to make sense of every quotation mark.
    return (_strictly(rows(s, False), rows(s, True)) for s in _SEPARATORS)


def _strictly(lenient: Iterable[list[str]], strict: Iterable[list[str]]) -> Iterable[list[str]]:
    yield from islice(lenient, _HEADER_WITHIN)
    yield from islice(strict, _HEADER_WITHIN, None)


def _find_header(rows: Rows, key_column: str) -> int | None:
    wanted = key_column.replace("_", "")
    for position, row in enumerate(rows):
        if wanted in (snake_case(cell).replace("_", "") for cell in row):
            return position
    return None


def _frame(path: Path, rows: Rows, header_at: int, key_column: str) -> pd.DataFrame:
    names = [snake_case(cell) for cell in rows[header_at]]
    names = [key_column if n.replace("_", "") == key_column.replace("_", "") else n for n in names]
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
    return table.drop(columns="", errors="ignore")
