"""Joins a PACS export to a table of reports or labels, by accession number or study UID.

Nothing that this module logs or raises holds an identifier.
"""

import logging
import re
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from decimal import Decimal
from functools import cache
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from kit.datasets import cells
from kit.datasets.archives import is_archive, unpack
from kit.datasets.identity import SPREADSHEET_DIGITS, clean_ids, read_headers, spelled_id
from kit.datasets.layouts import own_table
from kit.datasets.report_labels import LABELS_FROM_REPORTS
from kit.datasets.scan import components
from kit.datasets.studies import UNCERTAIN, Studies
from kit.datasets.tables import (
    HEADER_WITHIN,
    PATIENT_COLUMN,
    Row,
    read_rows,
    read_table,
    write_table,
)
from kit.errors import KitError
from kit.files import PathLike, as_paths
from kit.imaging.discovery import find_files, is_document, is_table
from kit.imaging.reader import HeaderIds
from kit.labels import snake_case
from kit.text.labeller import DENIED, nih_labeller
from kit.text.sections import FINDINGS, join_sections, section

log = logging.getLogger(__name__)

UNMATCHED_FILE = "unmatched.csv"
NO_KEY = "the file has no accession number or study UID"
NO_ROW = "no row of the table is the film's"
NO_FILM = "no film has the row's accession number or study UID"
OTHER_PATIENT = "the row's patient id is not that of its film"
AMBIGUOUS = "the row's number fits several studies, or a spreadsheet has rounded it"

# Headings, without their spaces. Of the keys, the first is the surest.
_NUMBER = "(id|no|nr|num|nbr|number)"
_KEYS = (
    r"(dicom|0020000d)?(study(instance)?i?uid|studyinstanceid|suid)|0020000d",
    rf"(dicom|ris|pacs|exam|study|order|00080050|n(um(ero)?)?d?)?(accession{_NUMBER}?|acc{_NUMBER}?"
    r"|accn)|00080050",
)
_LOOSE_KEY = rf"(study|exam(ination)?|order){_NUMBER}"  # Only where there is no other.
_PARTS = {
    "report": r"(rad(iology)?|final|full|diagnostic|exam)?(report|result)s?"
    r"(text|txt|body|content|narrative)?|(free|full)?text|narrative",
    "findings": r"(report)?findings(text)?",
    "impression": r"(report)?(impression|conclusion)s?(text)?",
    "addendum": r"(report)?addend(um|a)(text)?",
}
_STATUS = r"(report|result)?status|(report|result)type"
_SENTENCE = r"^[^|]*(?:\w \w+,? \w|[a-z]\.)[^|]*$"
_IS_DRAFT = r"prelim|draft|provisional|unsigned|unverified|^p$"
_IS_ADDENDUM = r"addend|amend|correct"
_ROUNDED = re.compile(r"[1-9]([.,]\d+)?e\+?\d\d?|[1-9]\d{15,63}")
_LONGEST_ID, _NAMED_ROWS = 64, 5


_Cell = tuple[str, bool, bool]  # An id; whether it is rounded; whether its column has kept zeros.


class Match(NamedTuple):
    """Films and rows that have the same `exam` belong together. The others have a `cause`."""

    table: Path
    cells: pd.DataFrame  # The table, with each exam's whole text under `report`.
    rows: pd.DataFrame  # `exam`, `cause` and `addendum`, for each of its rows.
    films: pd.DataFrame  # `path`, `exam`, `cause` and the fields of `HeaderIds`.

    def by_file(self, values: pd.Series) -> pd.Series:
        """For each film that has rows, the first one's value."""
        films = self.films[self.films["cause"] == ""]
        return films["exam"].map(values.groupby(self.rows["exam"]).first()).set_axis(films["path"])


class Export(tuple[Path, ...]):
    """Folders of DICOM files with their table. It passes for the list of folders."""

    match: Match

    def studies(self, asked: Collection[str] = (), labelled: bool = True) -> Studies:
        """A row for each file, and for each row of the table that has none."""
        path, texts, rows, films = self.match
        listed = own_table.read_rows(texts, path, asked, labelled)
        table, targets = listed.table, _without_retracted(listed, rows["addendum"])
        exams, causes = rows["exam"].to_numpy(), rows["cause"].to_numpy()
        differ = targets.groupby(exams).transform("nunique").gt(1).any(axis=1)
        table = listed.exclude(differ, "its study's rows differ in their labels").table
        usable_first = (table["left_out"] != "").sort_values(kind="stable").index
        found = films[films["cause"] == ""]
        chosen = found["exam"].map(usable_first.to_series().groupby(exams[usable_first]).first())
        joined = table.loc[chosen].set_axis(found.index)
        has_others = found["exam"].duplicated(keep=False)
        times = pd.to_numeric(found["study_time"], errors="coerce")
        joined = joined.assign(
            path=found["path"],
            # A header's id has lost no digit. `identify` reads it, with its issuer.
            patient_id=joined["patient_id"].where(_cleaned(found["patient_id"]) == "", ""),
            study_id=_first_written(found[["study_uid", "accession"]]),
            order=times if times.notna().any() else joined["order"],
            view=joined["view"].mask(has_others, ""),
            may_be_lateral=has_others,
        )
        lost = pd.DataFrame({"path": [f"{path}, row {n}" for n in rows.index], "cause": causes})
        lost = pd.concat([films[["path", "cause"]], lost]).query("cause != ''")
        lost = Studies.of(lost.rename(columns={"cause": "left_out"}), lost[[]]).table
        table = pd.concat([joined, lost], ignore_index=True)
        targets = targets.loc[chosen].reset_index(drop=True).reindex(table.index)
        return Studies(table, targets, listed.multiclass, (str(path),))


def join_export(
    data: PathLike | Sequence[PathLike], reports: PathLike | None, may_pair: bool = False
) -> tuple[PathLike | Sequence[PathLike], PathLike | None]:
    """An `Export` and `None`, if `reports` is a table that is keyed to the DICOM files of `data`.

    Otherwise they come back as they are, if the caller `may_pair` films with others' reports.
    """
    if not reports:
        return data, None
    table, files = Path(reports), list[str]()
    if not may_pair and not table.exists():
        raise KitError(f"no such table: {table}")
    if is_keyed := key_heading(table):
        folders = (unpack(p) if is_archive(p) else p for p in as_paths(data))
        files = [f for p in folders if p.is_dir() for f in find_files(p) if not is_document(f)]
    if headers := read_headers(files, range(len(files))):
        export = Export(as_paths(data))
        export.match = match_table(table, files, headers)
        return export, None
    if may_pair:
        return data, reports
    if is_keyed:
        raise KitError(f"{table} is joined to folders of DICOM files, and the data has none")
    raise KitError(
        f"{table} cannot be joined to the films: that takes a table with a column 'accession' or "
        "'study_uid', and none named 'path'. A table with paths is given as the data itself"
    )


def write_unmatched(data: object, folder: Path) -> None:
    """If `data` is an `Export`, list the rows and the files that found no partner."""
    if isinstance(data, Export):
        _, table, rows, films = data.match
        rows = rows.assign(
            row=rows.index.astype(str), key=_first_written(table[_key_columns(table)])
        )
        both = pd.concat([rows, films])[["row", "path", "key", "cause"]]
        write_table(both[both["cause"] != ""].fillna(""), folder / UNMATCHED_FILE)


def key_heading(path: Path) -> str:
    """The heading by which a table without paths is joined to films; empty for any other file."""

    def header(rows: Iterable[Row]) -> Row:
        top = (list(map(snake_case, row)) for row in islice(rows, HEADER_WITHIN))
        return max(filter(_key_columns, top), key=lambda row: sum(map(bool, row)), default=[])

    if not (is_table(path) and path.is_file()):
        return ""
    names = header(read_rows(path, lambda top: len(header(top))))
    return "" if "path" in names else next(iter(_key_columns(names)), "")


def match_table(
    path: Path, files: Sequence[str], headers: dict[int, HeaderIds] | None = None
) -> Match:
    """`path` has a `key_heading`. `headers` are those of `files`, if they have been read."""
    table = read_table(path, key_heading(path))
    headers = headers or read_headers(files, range(len(files)))
    found = [headers.get(at, HeaderIds()) for at in range(len(files))]
    films = pd.DataFrame(found, columns=HeaderIds._fields, dtype=object).assign(path=files)
    keys = films[["study_uid", "accession", "patient_id"]].map(_key)
    study_of_film = keys.groupby(list(keys), sort=False).ngroup().to_numpy()
    fitting, causes = _match_rows(table, keys.drop_duplicates(ignore_index=True))
    links = np.array([(min(some), one) for some in fitting for one in some], int).reshape(-1, 2)
    exams = components(study_of_film.max(initial=0) + 1, links)
    is_found = np.isin(study_of_film, links[:, 1])
    has_key = (keys[["study_uid", "accession"]] != "").any(axis=1)
    films["exam"] = np.where(is_found, exams[study_of_film], -1)
    films["cause"] = np.where(is_found, "", np.where(has_key, NO_ROW, NO_KEY))
    rows = pd.DataFrame({"cause": causes}, table.index, dtype=object)
    rows["exam"] = [exams[min(some)] if some else -1 for some in fitting]
    table, rows["addendum"] = _with_whole_reports(table, rows["exam"])
    _say_what_matched(path, rows, films)
    return Match(path, table, rows, films)


class _Ids:
    """The studies that have each id of the headers, also by what a spreadsheet makes of it."""

    def __init__(self, *columns: pd.Series) -> None:
        self.studies: dict[str, set[int]] = defaultdict(set)
        for study, known in pd.concat(columns).items():
            self.studies[known].add(study)
        self.without = self.studies.pop("", set())
        digits = (known for known in self.studies if known.isascii() and known.isdigit())
        self._numbers = sorted((known for known in digits if len(known) <= _LONGEST_ID), key=int)
        self.fitting = cache(self._fitting)

    def _fitting(self, cell: str, is_rounded: bool, has_zeros: bool) -> frozenset[int]:
        """`has_zeros` says that the column has kept its leading zeros, so 7 is not also 007."""
        is_number = is_rounded or re.fullmatch(rf"[1-9][0-9]{{0,{_LONGEST_ID - 1}}}", cell)
        if not is_number or (has_zeros and not is_rounded and cell in self.studies):
            return frozenset(self.studies.get(cell, ()))
        number, margin = Decimal(cell.replace(",", ".")), 0
        if is_rounded:  # It is shown rounded, but cut off after the digits that a sheet holds.
            digits = min(len(number.as_tuple().digits), SPREADSHEET_DIGITS)
            margin = 10 ** max(0, number.adjusted() + 1 - digits)
            margin = margin - 1 if digits == SPREADSHEET_DIGITS else margin // 2
        first = bisect_left(self._numbers, int(number) - margin, key=int)
        last = bisect_right(self._numbers, int(number) + margin, key=int)
        return frozenset().union(*(self.studies[known] for known in self._numbers[first:last]))


def _match_rows(table: pd.DataFrame, studies: pd.DataFrame) -> tuple[list[set[int]], list[str]]:
    """Each row's studies, or why it has none. `studies` are the distinct ids of the headers."""
    by_key, by_patient = _Ids(studies["study_uid"], studies["accession"]), _Ids(studies.patient_id)
    people = _first_written(studies[["patient_id", "study_uid"]]).tolist()
    uids, accessions = studies["study_uid"].tolist(), studies["accession"].tolist()

    @cache
    def resolve(keys: tuple[_Cell, ...], ids: tuple[_Cell, ...]) -> tuple[set[int], str, _Cell]:
        key = next((key for key in keys if by_key.fitting(*key)), keys[0])
        own = found = by_key.fitting(*key)
        if stated := [known for known in ids if known[0]]:
            own = (found & by_patient.without).union(
                *(found & by_patient.fitting(*known) for known in stated)
            )
        if not own:
            return set(), OTHER_PATIENT if found else NO_FILM, key
        # One order may give several studies, but of one patient.
        orders = {(people[at], uids[at] == key[0] or accessions[at]) for at in own}
        return (set(own), "", key) if len(orders) == 1 else (set(), AMBIGUOUS, key)

    patients = [table[name] for name in _named(table, PATIENT_COLUMN)]
    patients = [c.mask(c.str.fullmatch(r"\D+[ ,^]\D+"), "") for c in patients]  # Names.
    keys = zip(*(_cells(table[name]) for name in _key_columns(table)), strict=True)
    ids = list(zip(*map(_cells, patients), strict=True)) or [()] * len(table)
    resolved = list(map(resolve, keys, ids))
    claims = defaultdict(list)
    for found, _, key in resolved:
        for study in found:
            claims[study].append(key)

    def has_rival(found: set[int], key: _Cell) -> bool:
        """A number that has lost digits takes no study that another row may mean."""
        inexact = (at for at in found if key[0] not in (uids[at], accessions[at]) or key[1])
        return any(len(claims[at] if key[1] else set(claims[at])) > 1 for at in inexact)

    causes = [AMBIGUOUS if has_rival(found, key) else cause for found, cause, key in resolved]
    return [set() if cause else r[0] for r, cause in zip(resolved, causes, strict=True)], causes


def _key(cell: str) -> str:
    known = spelled_id(cell).casefold()
    return known if known.strip("0.") else ""


def _cleaned(ids: pd.Series) -> pd.Series:
    return pd.Series(clean_ids(ids.tolist()), ids.index, object)


def _cells(column: pd.Series) -> list[_Cell]:
    keys = cells.each_distinct(column, _key).tolist()
    has_zeros = any(key.startswith("0") and key.isdigit() for key in keys)
    pairs = zip(keys, _cleaned(column), strict=True)
    return [(key, not whole and bool(_ROUNDED.fullmatch(key)), has_zeros) for key, whole in pairs]


def _named(headings: Iterable[str], pattern: str) -> list[str]:
    return [name for name in headings if re.fullmatch(pattern, name.replace("_", ""))]


def _key_columns(headings: Collection[str]) -> list[str]:
    return [n for key in _KEYS for n in _named(headings, key)] or _named(headings, _LOOSE_KEY)


def _first_written(columns: pd.DataFrame) -> pd.Series:
    firsts = [next(filter(None, row), "") for row in columns.itertuples(index=False)]
    return pd.Series(firsts, columns.index, object)


def _with_whole_reports(table: pd.DataFrame, exams: pd.Series) -> tuple[pd.DataFrame, pd.Series]:
    """Each row with all that was signed for its exam as `report`; and the addenda among that."""
    parts = {}
    for part, pattern in _PARTS.items():
        texts = [name for name in _named(table, pattern) if _holds_text(table, name)]
        if name := max(texts, key=lambda n: table[n].str.len().sum(), default=None):
            parts[part], table = cells.blank_if_unknown(table[name]), table.drop(columns=name)
    table = table.drop(columns="history", errors="ignore")  # The referrer's words, not findings.
    blank = pd.Series("", table.index, object)
    if not parts:
        return table, blank
    status = _first_written(table[_named(table, _STATUS)]).str.lower()
    each = zip(exams, status, *(parts.get(part, blank) for part in _PARTS), strict=True)
    drafts, signed, addenda = (defaultdict[int, dict[str, None]](dict) for _ in range(3))
    for exam, state, text, findings, impression, addendum in each:
        if "cancel" in state:
            continue
        sections = join_sections(*("" if s in text else s for s in (findings, impression)))
        text = "\n\n".join(filter(None, (_headed(text) if sections else text, sections)))
        is_addendum = re.search(_IS_ADDENDUM, state) or re.match(r"\W*addend", text, re.I)
        kind = drafts if re.search(_IS_DRAFT, state) else addenda if is_addendum else signed
        kind[exam] |= dict.fromkeys(filter(None, [text]))
        addenda[exam] |= dict.fromkeys(filter(None, [addendum]))
    reports, added = {-1: ""}, {-1: ""}
    for exam in set(exams) - {-1}:
        first, later = "\n".join(signed[exam] or drafts[exam]), "\n\n".join(addenda[exam])
        added[exam] = later.replace(first, "") if first else ""  # It may repeat the report.
        said = re.sub(r"(?i)^\W*addendum\W*", "", added[exam]).strip()
        reports[exam] = f"{_headed(first)}\n\nAddendum: {said}" if said else first or later
    return table.assign(report=exams.map(reports).astype(object)), exams.map(added)


def _holds_text(table: pd.DataFrame, name: str) -> bool:
    """Under such a heading may also stand a report's number, "abnormal", or a list of labels."""
    is_section = name == "findings" and _named(table, _PARTS["impression"])
    is_vague = name in ("result", "results", "findings", "text") and not is_section
    return table[name].str.contains(_SENTENCE if is_vague else r"[^\W\d]{4}").any()


def _headed(text: str) -> str:
    """A text without headings counts as findings, and must still do so when one follows it."""
    return join_sections(text, "") if section(text, FINDINGS) == " ".join(text.split()) else text


def _without_retracted(listed: Studies, addenda: pd.Series) -> pd.DataFrame:
    """An addendum that denies a finding may retract it, or speak of the other side."""
    targets = listed.targets.copy()
    if LABELS_FROM_REPORTS in listed.table:
        for row in np.flatnonzero(addenda != ""):
            said = nih_labeller().values(addenda.iloc[row])
            denied = [name for name in said if said[name] == DENIED and targets[name][row] == 1]
            targets.loc[row, denied] = UNCERTAIN
    return targets


def _say_what_matched(path: Path, rows: pd.DataFrame, films: pd.DataFrame) -> None:
    lines = []
    for cause, numbers in rows[rows["cause"] != ""].groupby("cause").groups.items():
        first = ", ".join(map(str, numbers[:_NAMED_ROWS])) + ", …" * (len(numbers) > _NAMED_ROWS)
        lines.append(f"  {len(numbers):,} rows ({first}): {cause}")
    counts = films["cause"].value_counts()
    lines += [f"  {count:,} files: {cause}" for cause, count in counts.items() if cause]
    if "" not in counts:
        raise KitError("\n".join([f"no row of {path} matches a film:", *lines]))
    joined = f"{(rows['cause'] == '').sum():,} rows of {path.name} to {counts['']:,} files"
    if lines:
        note = f"Joined {joined}. Not matched, as kit.audit lists in {UNMATCHED_FILE}:"
        log.warning("%s", "\n".join([note, *lines]))
    else:
        log.info("Joined all %s.", joined)
