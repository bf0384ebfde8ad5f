"""Who a patient is and what a study is, for splits, history, leaks, the bootstrap and the reader.

A patient is a source together with the table's id, or else the DICOM header's; a film with neither
is a patient of its own. A folder of films is read sooner without pandas, so this does not load it.
"""

import logging
import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from decimal import Decimal
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING

from kit.datasets.inputs import Input
from kit.datasets.patient import is_placeholder
from kit.imaging.discovery import is_table
from kit.imaging.reader import HeaderIds, read_ids
from kit.parallel import ordered_map, progress

if TYPE_CHECKING:
    import pandas as pd

log = logging.getLogger(__name__)

NAMESAKES = "namesakes"  # A column, equal where one table gives several sources the same id.

_NO_ID = re.compile(
    r"anon(ym[a-z]*)?( patient| id)?|de ?identified|redacted|removed|hidden|no (id|mrn)"
    r"|patient( ?id)?|x+|9{6,}"
)
_SCIENTIFIC = re.compile(r"\d(?:[.,](\d+)e\+?|e\+)(\d{1,3})", re.IGNORECASE)
SPREADSHEET_DIGITS = 15
_SPLIT_FOLDER = re.compile(r"(train(ing)?|val(id(ation)?)?|dev|test(ing)?)(\..*)?", re.IGNORECASE)
_PICTURES = (".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff")
_PICTURES_TRIED = 200


def clean_ids(cells: Sequence[str], name: str = "") -> list[str]:
    """Ids in one spelling; empty for placeholders, and for numbers that a spreadsheet rounded.

    If the column's `name` is given, the user is told of the latter.
    """
    ids = {cell: spelled_id(cell) for cell in set(cells)}
    numbers = {text for text in ids.values() if text.isascii() and text.isdigit()}
    lost = {text for text in ids.values() if _SCIENTIFIC.fullmatch(text)}
    long = {text for text in numbers if len(text) > SPREADSHEET_DIGITS}
    if not any(text[SPREADSHEET_DIGITS:].strip("0") for text in long):
        lost |= long
    if lost and name:
        log.warning(
            "%s: a spreadsheet has rounded ids, so they count as unknown. Export the column "
            "again, as text.",
            name,
        )
    # 0 stands for nobody, unless the ids are a count that starts there.
    zeros = {text for text in numbers if not text.strip("0")}
    if not any(len(text.lstrip("0")) <= 2 for text in numbers - zeros):
        lost |= zeros
    return ["" if ids[cell] in lost else ids[cell] for cell in cells]


def identify(
    tables: Sequence["pd.DataFrame"], paths: Sequence[Path], names: Sequence[str]
) -> list["pd.DataFrame"]:
    """The tables of the data at `paths`, with one `patient_id` a person across them all.

    An id is left as it is written, unless several sources have it: then it becomes `source:id`.
    Rows without a source get that of `names`.
    """

    def every(column: str) -> list[str]:
        return [cell for table in tables for cell in table[column].tolist()]

    parts = [at for at, table in enumerate(tables) for _ in range(len(table))]
    sources, ids, studies = every("source"), every("patient_id"), every("study_id")
    homes, first_names = [_home(path) for path in paths], dict[str, str]()
    owners = [
        source or first_names.setdefault(homes[part], names[part])
        for source, part in zip(sources, parts, strict=True)
    ]
    files = [
        "" if out else path for path, out in zip(every("path"), every("left_out"), strict=True)
    ]
    headers = read_headers(files, [row for row, known in enumerate(ids) if not known])
    if headers:  # The others' headers may tell that a film without an id is a listed patient's.
        headers |= read_headers(files, [row for row, known in enumerate(ids) if known])
        _fill_from_headers(headers, sources, owners, ids, studies)
    keys = [(owner, known.casefold()) for owner, known in zip(owners, ids, strict=True)]
    spelling = dict(zip(reversed(keys), reversed(ids), strict=True))
    holders = Counter(known for _, known in spelling)
    shared = {known for known, times in holders.items() if known and times > 1}
    columns = {
        "source": [source or names[part] for source, part in zip(sources, parts, strict=True)],
        "patient_id": [f"{k[0]}:{spelling[k]}" if k[1] in shared else spelling[k] for k in keys],
        "study_id": studies,
        NAMESAKES: [
            f"{part}/{known}" if known in shared and source else ""
            for part, source, (_, known) in zip(parts, sources, keys, strict=True)
        ],
    }
    identified, start = [], 0
    for table in tables:
        own = {name: cells[start : start + len(table)] for name, cells in columns.items()}
        identified.append(table.assign(**own).astype(dict.fromkeys(own, object)))
        start += len(table)
    return identified


def patient_keys(table: "pd.DataFrame") -> "pd.Series":
    """Equal for the rows of one patient, in a table that `identify` has seen."""
    ids = table["patient_id"]
    return ("id " + ids).where(ids != "", "file " + table["path"])


def study_keys(table: "pd.DataFrame") -> "pd.Series":
    """Equal for the rows of one study, and empty without one. Two patients may have a study 1."""
    keys = table["source"] + "/" + table["patient_id"] + "/" + table["study_id"]
    return keys.where(table["study_id"] != "", "")


def group_studies(inputs: Sequence[Input]) -> list[list[int]]:
    """The positions of each study's files: by the table, or else by their DICOM headers."""

    def study(given: Input) -> object:
        if given.study or given.problem:
            return given.study
        return study_of(read_ids(given.source))

    groups: dict[object, list[int]] = {}
    for position, key in enumerate(ordered_map(study, inputs)):
        groups.setdefault(key or position, []).append(position)
    return list(groups.values())


def study_of(ids: HeaderIds) -> tuple[str, str] | None:
    """Equal for the DICOM files of one study. `None` for a file that is a study of its own."""
    return (ids.study_uid, ids.patient_id) if _is_uid(ids.study_uid) else None


def read_headers(files: Sequence[str], rows: Iterable[int]) -> dict[int, HeaderIds]:
    """The ids of those `rows` of `files` that have any."""
    rows = may_be_dicom(files, rows)
    found = progress(ordered_map(read_ids, (files[r] for r in rows)), "Reading headers", len(rows))
    return {row: ids for row, ids in zip(rows, found, strict=True) if any(ids)}


def may_be_dicom(files: Sequence[str], rows: Iterable[int]) -> list[int]:
    """Those `rows` of `files`, less the ones named as pictures unless a sample has a header."""
    listed = [row for row in rows if files[row]]
    pictures = [row for row in listed if files[row].lower().endswith(_PICTURES)]
    sample = pictures[:: len(pictures) // _PICTURES_TRIED + 1]
    if any(any(read_ids(files[row])) for row in sample):
        return listed
    return sorted(set(listed).difference(pictures))


def _fill_from_headers(
    headers: dict[int, HeaderIds],
    sources: list[str],
    owners: list[str],
    ids: list[str],
    studies: list[str],
) -> None:
    """A header's id is one person's in any folder, unless the source or the issuer differs."""
    written = _pseudonyms(clean_ids([header.patient_id for header in headers.values()]), ids)
    issuers: dict[str, set[str]] = defaultdict(set)
    for known, header in zip(written, headers.values(), strict=True):
        issuers[known.casefold()] |= {header.issuer.casefold()} - {""}
    people: dict[tuple[str, str, str], tuple[str, str]] = {}
    listed_first = sorted(zip(headers, written, strict=True), key=lambda pair: not ids[pair[0]])
    for row, known in listed_first:
        header = headers[row]
        if not studies[row] and _is_uid(header.study_uid):
            studies[row] = header.study_uid
        if not known:
            continue
        issuer = header.issuer.casefold() if len(issuers[known.casefold()]) > 1 else ""
        own = (owners[row], ids[row]) if ids[row] else (f"{owners[row]} {issuer}".strip(), known)
        person = people.setdefault((sources[row], issuer, known.casefold()), own)
        if not ids[row]:
            owners[row], ids[row] = person


def _pseudonyms(in_headers: list[str], in_tables: list[str]) -> list[str]:
    """An id that no table gives becomes a running number, so that no output can repeat it."""
    listed = {"", *map(str.casefold, in_tables)}
    free = (name for number in count(1) if (name := f"dicom_{number}") not in listed)
    names: dict[str, str] = defaultdict(free.__next__)
    return [
        known if known.casefold() in listed else names[known.casefold()] for known in in_headers
    ]


def _home(path: Path) -> str:
    """Tables side by side are one hospital's, as are `train/` and `test/`."""
    home = Path(os.path.realpath(path.parent if is_table(path) else path))
    return str(home.parent if _SPLIT_FOLDER.fullmatch(home.name) else home)


def _is_uid(text: str) -> bool:
    return bool(spelled_id(text).strip("0."))


def spelled_id(cell: str) -> str:
    """Without what spreadsheets add: `'007`, `="007"`, `7.0`, `12,345` and `1.2345E+04`."""
    if cell.isascii() and cell.isdigit() and not cell.startswith("999999"):
        return cell
    text = unicodedata.normalize("NFKC", cell).removeprefix("'")
    text = re.sub(r'^="(.*)"$|^(-?\d+)\.0$', lambda m: m[1] or m[2] or "", text)
    if re.fullmatch(r"[1-9]\d{0,2}([,. ])\d{3}(\1\d{3})*", text):
        return re.sub(r"\D", "", text)
    if (number := _SCIENTIFIC.fullmatch(text)) and len(number[1] or "") == int(number[2]):
        return f"{Decimal(text.replace(',', '.')):f}"
    words = re.sub(r"[\W_]+", " ", text.lower()).strip()
    is_nobody = is_placeholder(text) or _NO_ID.fullmatch(words) or re.fullmatch("-(1|9+)", text)
    return "" if is_nobody else text
