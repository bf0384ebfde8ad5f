"""The 14 findings from a report's text, by the rules in `vocabulary.toml`."""

import re
import tomllib
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from kit.errors import KitError
from kit.text.sections import sentences

PRESENT, DENIED, UNCERTAIN = 1, 0, -1
VOCABULARY = Path(__file__).with_name("vocabulary.toml")

_STRONGEST_FIRST = (PRESENT, UNCERTAIN, DENIED)
# Earlier kinds win where two cues start at the same word.
_CUE_KINDS = (
    "neutral", "doubts_previous", "denies_previous", "alternative", "doubts_next",
    "ignores_next", "denies_next", "ends_clause",
)  # fmt: skip
_BESIDE = 40  # Characters, for the like of "atelectasis at the left base versus".
_CUES_IN_REACH = 20  # More than any clause holds; it keeps an endless one quick.
_FORWARD = {"denies_next": DENIED, "doubts_next": UNCERTAIN, "alternative": UNCERTAIN}
_BACKWARD = {"denies_previous": DENIED, "doubts_previous": UNCERTAIN}


class Statement(NamedTuple):
    """What a report says of one finding, and the words that decided it."""

    value: int
    words: str
    sentence: str


class _Finding(NamedTuple):
    terms: re.Pattern[str]
    denials: re.Pattern[str] | None


class Labeller:
    def __init__(self, vocabulary: Path = VOCABULARY) -> None:
        try:
            words = tomllib.loads(vocabulary.read_text(encoding="utf-8-sig"))
            self._findings = {name: _compile(entry) for name, entry in words["findings"].items()}
            kinds = (f"(?P<{kind}>{_any_of(words['cues'][kind])})" for kind in _CUE_KINDS)
            self._cues = re.compile(rf"\b(?:{'|'.join(kinds)})\b")
        except (ValueError, KeyError, re.error) as error:
            raise KitError(f"cannot read the vocabulary {vocabulary}: {error!r}") from error
        self.labels = list(self._findings)

    def label(self, report: str) -> dict[str, Statement]:
        """The findings that are mentioned. Present outweighs uncertain, and that denied."""
        said: dict[str, Statement] = {}
        for sentence in sentences(report):
            for name, statement in self._read(sentence):
                said[name] = min(said.get(name, statement), statement, key=_weakness)
        return said

    def values(self, report: str) -> dict[str, int]:
        return {name: statement.value for name, statement in self.label(report).items()}

    def _read(self, sentence: str) -> Iterator[tuple[str, Statement]]:
        text, cues = sentence.lower(), None
        for name, finding in self._findings.items():
            for term in finding.terms.finditer(text):
                if not term["look_alike"]:
                    cues = list(self._cues.finditer(text)) if cues is None else cues
                    if judged := _judge(term, cues):
                        yield name, Statement(*judged, sentence)
            if finding.denials and (denial := finding.denials.search(text)):
                yield name, Statement(DENIED, denial[0], sentence)


def _judge(term: re.Match[str], cues: list[re.Match[str]]) -> tuple[int, str] | None:
    """The value and its words, or `None` if the term is not said of this film."""
    # A cue inside a term, as in "heart is not enlarged", counts as before it.
    at = bisect_left(cues, term.end(), key=re.Match.start)
    before = _in_clause(reversed(cues[max(0, at - _CUES_IN_REACH) : at]))
    after = _in_clause(cues[at : at + 1])
    if any(cue.lastgroup == "ignores_next" for cue in before):
        return None
    forward = [cue for cue in before if cue.lastgroup in _FORWARD]
    if forward:
        # "No opacity that could be pneumonia" is a denial.
        cue = min(forward, key=lambda cue: cue.lastgroup != "denies_next")
        return _FORWARD[str(cue.lastgroup)], _words(term, cue)
    for cue in after:
        if cue.lastgroup in _BACKWARD:
            return _BACKWARD[str(cue.lastgroup)], _words(term, cue)
        if cue.lastgroup == "alternative" and cue.start() - term.end() < _BESIDE:
            return UNCERTAIN, _words(term, cue)
    return UNCERTAIN if term["hint"] else PRESENT, term[0]


def _in_clause(cues: Iterable[re.Match[str]]) -> list[re.Match[str]]:
    return list(takewhile(lambda cue: cue.lastgroup != "ends_clause", cues))


def _words(term: re.Match[str], cue: re.Match[str]) -> str:
    return term.string[min(term.start(), cue.start()) : max(term.end(), cue.end())]


def _weakness(statement: Statement) -> int:
    return _STRONGEST_FIRST.index(statement.value)


def _compile(entry: dict[str, list[str]]) -> _Finding:
    look_alikes, hints = (_any_of(entry.get(kind, ["(?!)"])) for kind in ("look_alikes", "hints"))
    terms = rf"\b(?:(?P<look_alike>{look_alikes})|(?P<hint>{hints})|{_any_of(entry['terms'])})\b"
    denials = re.compile(rf"\b(?:{_any_of(entry['denials'])})\b") if "denials" in entry else None
    return _Finding(re.compile(terms), denials)


def _any_of(patterns: list[str]) -> str:
    return "|".join(f"(?:{pattern})" for pattern in patterns)
