"""A draft that says what the classifier called, and nothing else, in the decoder's sentences.

Each sentence is a beam search that may use only the words of `grounding.toml`, and the labeller
must read it as it was meant. Where the decoder offers no such sentence, a fixed one stands in.
"""

import tomllib
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

import kit.text
from kit.serving import calls
from kit.serving.search import Hypothesis, State, Step, beam_search
from kit.text.labeller import DENIED, PRESENT, Labeller
from kit.text.sections import join_sections
from kit.text.words import COMMA, STOP, Vocabulary, as_prose

_WORDS = Path(kit.text.__file__).with_name("grounding.toml")
_MAX_LENGTH = 14
# Without a reward for naming a finding, every beam would fill with harmless words.
_NAMING_REWARD = 4.0
_LEAST_FLUENT = -1.0  # The lowest score, with those rewards, of a sentence that is used.
_NONE_PRESENT = "None of the assessed findings is called present."


class Draft(NamedTuple):
    text: str
    indeterminate: list[str]
    not_assessed: list[str]
    sentences: int  # Under Findings,
    fixed: int  # and how many of those are not the decoder's.


class _Claim(NamedTuple):
    labels: tuple[str, ...]
    value: int


class Grounder:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary, self._labeller = vocabulary, Labeller()
        content = tomllib.loads(_WORDS.read_text(encoding="utf-8"))
        self._words, self._findings = content["words"], content["findings"]
        self._groups = content["groups"]["together"]

    def draft(self, called: Mapping[str, str], step: Step, state: State, width: int) -> Draft:
        """`called` is each label's call; `state` is the decoder's at the start of one study."""
        claims = self._claims(called)
        if not claims or STOP not in self._vocabulary.ids:
            return self.fixed_draft(called)
        starts = {name: rows.repeat(len(claims), axis=0) for name, rows in state.items()}
        steer, end = partial(self._steer, *self._masks(claims)), self._vocabulary.ids[STOP]
        offers = beam_search(step, starts, width, _MAX_LENGTH, end, steer)
        return self._assemble(called, claims, list(map(self._first_true, claims, offers)))

    def fixed_draft(self, called: Mapping[str, str]) -> Draft:
        claims = self._claims(called)
        return self._assemble(called, claims, [""] * len(claims))

    def _assemble(self, called: Mapping[str, str], claims: list[_Claim], own: list[str]) -> Draft:
        sentences = [text or self._fixed(claim) for claim, text in zip(claims, own, strict=True)]
        present = [self._name(claim.labels[0]) for claim in claims if claim.value == PRESENT]
        impression = as_prose([_listed(present, "and"), STOP]) if present else _NONE_PRESENT
        return Draft(
            join_sections(" ".join(sentences) or _NONE_PRESENT, impression),
            [label for label, call in called.items() if call == calls.INDETERMINATE],
            [label for label, call in called.items() if call == calls.NOT_VALIDATED],
            len(claims),
            own.count(""),
        )

    def allowed_words(self) -> set[str]:
        """All that a draft of the 14 findings can hold."""
        every = _Claim(tuple(self._findings), DENIED)
        called = (word for entry in self._findings.values() for word in entry["called"].split())
        fixed = f"{_NONE_PRESENT} impression and".lower().replace(STOP, "").split()
        return {*self._usable(every), *called, *fixed, STOP}

    def _claims(self, called: Mapping[str, str]) -> list[_Claim]:
        """What is present, then what is absent, each from the heart outwards."""
        order = [label for label in (*self._findings, *called) if label in called]
        present, absent = (
            [label for label in dict.fromkeys(order) if called[label] == call]
            for call in (calls.PRESENT, calls.ABSENT)
        )
        groups = (next((g for g in self._groups if label in g), [label]) for label in absent)
        denials = dict.fromkeys(tuple(name for name in g if name in absent) for g in groups)
        return [
            *(_Claim((label,), PRESENT) for label in present),
            *(_Claim(g, DENIED) for g in denials),
        ]

    def _names(self, label: str, value: int) -> list[str]:
        entry = self._findings.get(label, {})
        return entry.get("names", []) + (entry.get("plurals", []) if value == DENIED else [])

    def _usable(self, claim: _Claim) -> list[str]:
        words = self._words["anywhere"] + (self._words["denial"] if claim.value == DENIED else [])
        for label in claim.labels:
            words += self._names(label, claim.value) + self._findings.get(label, {}).get("with", [])
        return words

    def _masks(self, claims: list[_Claim]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """By claim: the words that it may use, which finding each word names, and how many."""
        ids = self._vocabulary.ids
        usable = np.zeros((len(claims), len(ids)), bool)
        naming = np.zeros(usable.shape, np.int8)
        for row, claim in enumerate(claims):
            usable[row, [ids[word] for word in self._usable(claim) if word in ids]] = True
            for number, label in enumerate(claim.labels, start=1):
                naming[row, [ids[n] for n in self._names(label, claim.value) if n in ids]] = number
        return usable, naming, np.array([len(claim.labels) for claim in claims])

    def _steer(
        self,
        usable: np.ndarray,
        naming: np.ndarray,
        counts: np.ndarray,
        owners: np.ndarray,
        tokens: np.ndarray,
    ) -> np.ndarray:
        """No word but the comma comes twice, each finding is named once, and then it may end."""
        ids, rows = self._vocabulary.ids, np.arange(len(owners))[:, None]
        allowed, names = usable[owners], naming[owners]
        allowed[rows, tokens] &= tokens == ids.get(COMMA)
        named = names[rows, tokens]
        for number in range(1, counts.max() + 1):
            allowed &= ~((names == number) & (named == number).any(axis=1, keepdims=True))
        allowed[:, ids[STOP]] = (named > 0).sum(axis=1) == counts[owners]
        return np.where(allowed, np.float32(_NAMING_REWARD) * (names > 0), -np.inf)

    def _first_true(self, claim: _Claim, offers: list[Hypothesis]) -> str:
        for offer in offers:
            text = as_prose(self._vocabulary.decode(offer.tokens))
            as_meant = self._labeller.values(text) == dict.fromkeys(claim.labels, claim.value)
            if offer.score >= _LEAST_FLUENT and as_meant:
                return text
        return ""

    def _fixed(self, claim: _Claim) -> str:
        names = _listed([self._name(label) for label in claim.labels], "or")
        return f"There is {'no ' if claim.value == DENIED else ''}evidence of {names}."

    def _name(self, label: str) -> str:
        return self._findings.get(label, {}).get("called", label.replace("_", " "))


def _listed(names: list[str], joining: str) -> str:
    return f"{', '.join(names[:-1])} {joining} {names[-1]}" if len(names) > 1 else names[0]
