"""A draft that says what the classifier called, and nothing else.

Each sentence is the decoder's own beam search, held to a grammar that can only make that one claim.
Where the decoder finds all of its wordings unlikely, a fixed sentence stands in.
"""

from collections import defaultdict
from collections.abc import Mapping
from functools import cache
from typing import NamedTuple

import numpy as np

from kit.serving import calls
from kit.serving.search import State, Step, beam_search
from kit.text import grammar
from kit.text.sections import join_sections
from kit.text.words import STOP, UNKNOWN, Vocabulary, as_prose, clean

_MAX_LENGTH = 20
_LEAST_LIKELY = np.log(0.03)  # For the mean word of a sentence that counts as the decoder's.
_NONE_PRESENT = "None of the assessed findings is called present."


class Draft(NamedTuple):
    text: str
    indeterminate: list[str]
    not_assessed: list[str]
    sentences: int  # Under Findings,
    fixed: int  # and how many of those are not the decoder's.


class Grounder:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._next_words = cache(self._find_next_words)

    def draft(self, called: Mapping[str, str], step: Step, state: State, width: int) -> Draft:
        """`called` is each label's call; `state` is the decoder's at the start of one study."""
        claims = [claim for claim in _claims(called) if self._next_words(claim)]
        if not claims:
            return fixed_draft(called)
        trees = list(map(self._next_words, claims))

        def allowed(owners: np.ndarray, tokens: np.ndarray) -> np.ndarray:
            mask = np.zeros((len(owners), len(self._vocabulary)), bool)
            for row, owner, prefix in zip(mask, owners, tokens.tolist(), strict=True):
                row[trees[owner][tuple(prefix)]] = True
            return mask

        starts = {name: rows.repeat(len(claims), axis=0) for name, rows in state.items()}
        offers = beam_search(step, starts, width, _MAX_LENGTH, self._vocabulary.ids[STOP], allowed)
        own = {
            claim: self._vocabulary.decode(found[0].tokens)
            for claim, found in zip(claims, offers, strict=True)
            if found and found[0].score >= _LEAST_LIKELY
        }
        return _assemble(called, own)

    def _find_next_words(self, claim: grammar.Claim) -> dict[tuple[int, ...], list[int]]:
        """The words that may follow each beginning, in the wordings that the decoder can spell."""
        following = defaultdict(set)
        for wording in claim.wordings():
            ids = self._vocabulary.encode(clean(wording))[1:-1]
            for length in range(len(ids)) if UNKNOWN not in ids else ():
                following[tuple(ids[:length])].add(ids[length])
        return {prefix: list(words) for prefix, words in following.items()}


def fixed_draft(called: Mapping[str, str]) -> Draft:
    """With no decoder."""
    return _assemble(called, {})


def _labels(called: Mapping[str, str], wanted: str) -> list[str]:
    return [label for label, call in called.items() if call == wanted]


def _claims(called: Mapping[str, str]) -> list[grammar.Claim]:
    return grammar.claims(_labels(called, calls.PRESENT), _labels(called, calls.ABSENT))


def _assemble(called: Mapping[str, str], own: Mapping[grammar.Claim, list[str]]) -> Draft:
    claims = _claims(called)
    findings = " ".join(
        as_prose(own.get(claim) or [claim.fixed_wording(), STOP]) for claim in claims
    )
    present = [grammar.name_of(claim.labels[0]) for claim in claims if claim.present]
    impression = as_prose([grammar.listed(present, "and"), STOP]) if present else _NONE_PRESENT
    return Draft(
        join_sections(findings or _NONE_PRESENT, impression),
        _labels(called, calls.INDETERMINATE),
        _labels(called, calls.NOT_VALIDATED),
        len(claims),
        len(claims) - len(own),
    )
