"""Films together with reports: their own, or someone else's that has the same findings."""

import logging
import os
import re
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property

import numpy as np
import pandas as pd

from kit.datasets.inputs import Input
from kit.datasets.loading import LATERAL_VIEW, load_studies
from kit.datasets.relabel import as_findings
from kit.datasets.reports import with_report_files
from kit.datasets.studies import SPLITS, Studies
from kit.errors import KitError
from kit.files import PathLike
from kit.labels import FINDINGS
from kit.text.labeller import PRESENT, UNCERTAIN, nih_labeller
from kit.text.limits import check_report_size
from kit.text.sections import sentences

log = logging.getLogger(__name__)


MATCHED_WITH = "matched_with"  # A column of paired studies: the reports' source.
NO_TEXT = "no report of its split has one of its findings"

Findings = frozenset[str]

# What no report of a finding would also say.
_ALL_WELL = re.compile(
    r"\bclear\b|no (?:acute|active)|negative|(?:normal|unremarkable) (?:chest|exam|study)", re.I
)


class NoReports(KitError):
    """Labelled films that have none."""


class ReportPool:
    """The reports of one split. `part` picks what a model sees of each, such as one section."""

    def __init__(self, reports: Iterable[str], part: Callable[[str], str] = str) -> None:
        self._reports, self._part = list(dict.fromkeys(reports)), part
        self._labeller = nih_labeller()
        self._said: dict[str, dict[str, int]] = {}

    def draw(self, findings: Findings, random: np.random.Generator, composed: float = 0) -> str:
        """A report that states exactly these findings; empty if the pool cannot give one.

        It is a real one if there is any, except for the share `composed` of abnormal draws.
        """
        exact = self._by_findings.get(findings)
        if exact and not (findings and random.random() < composed):
            return _any(exact, random)
        return self._compose(findings, random) or (_any(exact, random) if exact else "")

    def has_exact(self, findings: Findings) -> bool:
        return findings in self._by_findings

    def stated(self, text: str) -> Findings | None:
        """What `text` says is present; `None` if it leaves a finding in doubt, or is not read."""
        said = self._labeller.values(text)
        if UNCERTAIN in said.values() or not (said or self._labeller.is_english(text)):
            return None
        return frozenset(name for name, value in said.items() if value == PRESENT)

    def _compose(self, findings: Findings, random: np.random.Generator) -> str:
        """A report without findings, less what contradicts these, plus a sentence for each."""
        plain = self._by_findings.get(frozenset())
        parts = [
            sentence
            for sentence in (sentences(_any(plain, random)) if plain else ())
            if not _ALL_WELL.search(sentence) and not findings & self._says(sentence).keys()
        ]
        lacking = set(findings)
        for name in random.permutation(sorted(findings)):
            if name in lacking:
                fitting = [pair for pair in self._sentences[name] if pair[0] <= findings]
                if not fitting:
                    return ""
                covered, sentence = fitting[random.integers(len(fitting))]
                parts.insert(int(random.integers(len(parts) + 1)), sentence)
                lacking -= covered
        return " ".join(f"{sentence}." for sentence in parts)

    def _says(self, sentence: str) -> dict[str, int]:
        if sentence not in self._said:
            self._said[sentence] = self._labeller.values(sentence)
        return self._said[sentence]

    @cached_property
    def _by_findings(self) -> dict[Findings, list[str]]:
        groups = defaultdict(list)
        for text in dict.fromkeys(map(self._part, self._reports)):
            if text and (findings := self.stated(text)) is not None:
                groups[findings].append(text)
        return dict(groups)

    @cached_property
    def _sentences(self) -> Mapping[str, list[tuple[Findings, str]]]:
        """For each finding, the sentences that state it and deny nothing."""
        by_finding: dict[str, list[tuple[Findings, str]]] = {name: [] for name in FINDINGS}
        for sentence in dict.fromkeys(s for report in self._reports for s in sentences(report)):
            said = self._says(sentence)
            for name in said if set(said.values()) == {PRESENT} else ():
                by_finding[name].append((frozenset(said), sentence))
        return by_finding


Pools = Mapping[str, ReportPool]


def pools_of(table: pd.DataFrame, part: Callable[[str], str] = str) -> Pools:
    """A pool for each split of a table with the columns `report` and `split`."""
    return {s: ReportPool(table.loc[table["split"] == s, "report"], part) for s in SPLITS}


def findings_of(studies: Studies) -> list[Findings]:
    """Each film's findings, of those that the labeller knows."""
    targets = studies.targets.reindex(columns=FINDINGS)
    return [frozenset(targets.columns[row]) for row in (targets == 1).to_numpy()]


def film_random(path: str, *numbers: int) -> np.random.Generator:
    """The same for a film wherever it is listed, so that an evaluation repeats a run's pairs."""
    return np.random.default_rng([zlib.crc32(os.fsencode(os.path.basename(path))), *numbers])


def pair(studies: Studies, pools: Pools, source: str) -> Studies:
    """Give each film a report from its own split; a film in none gets one from `test`."""
    table, findings = studies.table, findings_of(studies)
    usable = (table["left_out"] == "").to_numpy()
    own_pools = [pools.get(split, pools["test"]) for split in table["split"]]
    reports = [
        pool.draw(wanted, film_random(path)) if use else ""
        for pool, wanted, path, use in zip(own_pools, findings, table["path"], usable, strict=True)
    ]
    composed = list(map(lambda pool, wanted: not pool.has_exact(wanted), own_pools, findings))
    paired = studies.assign(report=reports, composed=composed, **{MATCHED_WITH: source})
    paired = paired.exclude(paired.table["report"] == "", NO_TEXT)
    log.info("Label-matched with %s. Distinct texts:\n%s", source, distinct_texts(paired))
    return paired


def distinct_texts(paired: Studies) -> pd.DataFrame:
    """For each finding: its films, how many of their reports are composed, and how many differ."""
    used = paired.usable()
    rows = {}
    for name in used.targets.columns.intersection(FINDINGS):
        films = used.table[used.targets[name] == 1]
        texts = films.groupby("split")["report"].nunique().reindex(SPLITS, fill_value=0)
        rows[name] = {"films": len(films), "composed": int(films["composed"].sum()), **texts}
    return pd.DataFrame(rows).T


def _any(texts: list[str], random: np.random.Generator) -> str:
    return texts[random.integers(len(texts))]


def load_pairs(
    data: PathLike | Sequence[PathLike],
    where: Sequence[str],
    uncertain: str,
    to_match: bool,
    asked: Sequence[str] = (),
) -> Studies:
    """Films with all their findings, and with reports of their own unless those are `to_match`."""
    studies = load_studies(data, where, uncertain, as_findings, asked=asked)
    if to_match:
        if not set(studies.labels) & set(FINDINGS):
            raise KitError(f"reports are matched by {', '.join(FINDINGS)}; the films have none")
        return studies
    studies = with_report_files(studies)
    if (studies.table["report"] == "").all():
        raise NoReports(
            "the data has no reports. Give a table with a 'report' column, or add --reports to "
            "pair each film with a report that has the same findings"
        )
    for report in studies.table["report"].unique():
        check_report_size(report)
    return studies


def with_texts(
    studies: Studies, reports: pd.DataFrame | None, part: Callable[[str], str], lacking: str
) -> Studies:
    """`report` becomes the `part` that a model sees: of one of `reports`, or of the film's own."""
    if reports is not None:
        return pair(studies, pools_of(reports, part), reports["source"].iloc[0])
    texts = studies.table["report"].map(part)
    return studies.assign(report=texts).exclude(texts == "", lacking)


def whole_studies(listed: Studies) -> tuple[Studies, list[list[Input]]]:
    """A row a study, and each one's films, the laterals among them."""
    causes, inputs = listed.table["left_out"], listed.inputs()
    keys = pd.Series([given.study or given.path for given in inputs])
    films: dict[str, list[Input]] = {}
    for row in causes.index[causes.isin(("", LATERAL_VIEW))]:
        films.setdefault(keys[row], []).append(inputs[row])
    firsts = (causes == "") & ~keys.where(causes == "").duplicated()
    return listed.select(firsts).usable(), [films[key] for key in keys[firsts]]
