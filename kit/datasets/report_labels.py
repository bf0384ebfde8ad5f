"""Labels for data that has only reports."""

import logging
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import lru_cache

import pandas as pd

from kit.datasets.patient import is_placeholder
from kit.datasets.studies import Studies
from kit.labels import FINDINGS
from kit.text.labeller import NOT_ENGLISH, PRESENT, Labeller

log = logging.getLogger(__name__)

LABELS_FROM_REPORTS = "labels_from_reports"  # A column of the studies, where that is known.
EVIDENCE = "evidence"  # The last column of a table that `kit.label` wrote.
NO_REPORT = "the report is missing"

# The labeller knows these too, but a model learns them only if `labels` names them.
_ON_REQUEST = ("tuberculosis", "fracture", "support_devices")
_STAND_IN = re.compile(
    r"\W*(?:(?:formal |final )?(?:report|result|dictation)s? (?:is )?(?:pending|awaited|to follow"
    r"|missing|unavailable|not (?:yet )?available)|(?:no|awaiting|pending) report(?: available)?"
    r"|(?:un|not (?:yet )?)reported|see (?:attached|attachment|pacs|report|notes?|above|below)"
    r"|(?:(?:exam|study) )?cancell?ed|x+|0)\W*",
    re.IGNORECASE,
)


def why_unread(report: str, labeller: Labeller) -> str:
    """For a report that gave no labels. It is empty if the report just has nothing to say."""
    if _STAND_IN.fullmatch(report) or (is_placeholder(report) and "nil" not in report.lower()):
        return NO_REPORT
    return "" if labeller.is_english(report) else NOT_ENGLISH


def targets_from_reports(
    reports: pd.Series, name: str = "", labels: Sequence[str] = FINDINGS
) -> pd.DataFrame:
    """A finding that is not mentioned is absent; without a report in English, all are unknown.

    If the data's `name` is given, the user is told.
    """
    if name:
        log.warning("%s has no labels: taking the 14 findings from its reports, by rule.", name)
    targets = _labelled(tuple(reports.unique()), tuple(labels)).loc[reports].set_axis(reports.index)
    targets.attrs[LABELS_FROM_REPORTS] = True
    return targets


@lru_cache(4)  # A comparison loads its data for each side, and once more for both.
def _labelled(texts: tuple[str, ...], labels: tuple[str, ...]) -> pd.DataFrame:
    labeller = Labeller(only=labels)
    said = {text: labeller.values(text) for text in texts}
    unread = [text for text in said if not said[text] and why_unread(text, labeller)]
    targets = pd.DataFrame([*said.values()], pd.Index(texts, object), labeller.labels, dtype=float)
    targets = targets.fillna(0)
    targets.loc[unread] = float("nan")
    return targets


def stated_findings(reports: Iterable[str]) -> pd.DataFrame:
    """Whether each report says that each finding is present. Clinical F1 counts these."""
    return targets_from_reports(pd.Series(list(reports), dtype=object)) == PRESENT


def with_asked_labels(studies: Studies, asked: Sequence[str]) -> Studies:
    """Where the labeller made the labels: the 14 findings, and any other of its that is `asked`.

    That covers a table of reports and one that `kit.label` wrote. Reports that are missing or not
    in English are left out.
    """
    table, targets = studies.table, studies.targets
    if {EVIDENCE, *_ON_REQUEST} <= set(table):
        causes = table[EVIDENCE].where(table[EVIDENCE].isin((NO_REPORT, NOT_ENGLISH)), "")
        if unasked := [name for name in _ON_REQUEST if name in targets and name not in asked]:
            log.info("Not used unless --set labels names them: %s", ", ".join(unasked))
        targets = targets.drop(columns=unasked).mask(causes != "", axis=0)
    elif LABELS_FROM_REPORTS in table and tuple(targets) == FINDINGS:
        unread = table["report"][(table["report"] != "") & targets.isna().all(axis=1)]
        causes = unread.apply(why_unread, labeller=Labeller()).reindex(table.index, fill_value="")
        if more := [name for name in _ON_REQUEST if name in asked]:
            targets = targets.join(targets_from_reports(table["report"], labels=more))
    else:
        return studies
    studies = replace(studies, targets=targets.astype("float32"))
    # This cause says more than the "no label" that such a row may have already.
    return studies.assign(left_out=table["left_out"].mask(causes != "", causes))
