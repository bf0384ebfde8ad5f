"""Writes a study's report, without TensorFlow.

A grounded draft words the classifier's grades: present is stated, possible is raised, and absent is
denied. Each such sentence is the decoder's own beam search, held to a grammar that can only make
that one claim. Where the decoder finds all of its wordings unlikely, a fixed sentence stands in.
"""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property
from itertools import chain
from typing import NamedTuple

import numpy as np

from kit.datasets.identity import group_studies
from kit.datasets.inputs import Input
from kit.errors import KitError
from kit.files import PathLike
from kit.imaging.film import Film
from kit.parallel import in_chunks, ordered_map
from kit.serving import decisions
from kit.serving.anatomy import LIMIT, Segmenter
from kit.serving.bundle import Runner
from kit.serving.classifier import Classifier, open_encoder
from kit.serving.examination import Examination, Examiner
from kit.serving.findings import Finding, labels_with
from kit.serving.predictor import OK, Also, Cells, Outcome, Predictor, Reading
from kit.serving.quality import QualityChecker
from kit.serving.search import State, Step, beam_search
from kit.serving.study import StudyFilms, encode_study
from kit.text import grammar
from kit.text.sections import join_sections
from kit.text.words import NEVER_WRITTEN, STOP, UNKNOWN, Vocabulary, as_prose, clean

START_GRAPH, STEP_GRAPH, VOCABULARY_FILE = "start", "step", "vocabulary.json"
BEAM_WIDTH, MAX_BEAM_WIDTH = 5, 50
STUDIES_A_BATCH = 8

_EVIDENCE_LIMIT = 4.0
_MAX_LENGTH = 20
_LEAST_LIKELY = np.log(0.03)  # For the mean word of a sentence that counts as the decoder's.
_NONE_PRESENT = "None of the assessed findings is called."


class Facts(NamedTuple):
    """What a draft words."""

    findings: Sequence[Finding]
    ratio: float | None = None
    limits: Sequence[str] = ()  # Technical faults.

    @classmethod
    def of(cls, examination: Examination) -> "Facts":
        return cls(examination.findings, examination.ratio, examination.limits)

    def claims(self) -> list[grammar.Claim]:
        each = [grammar.Claim((found.label,), found.grade, found.side) for found in self.findings]
        if round(self.ratio or 0, 2) > LIMIT:  # The draft would contradict itself.
            each = [c for c in each if c != grammar.Claim(("cardiomegaly",), grammar.ABSENT)]
        return grammar.claims(each)


class Draft(NamedTuple):
    text: str
    facts: Facts
    sentences: int  # About findings,
    fixed: int  # and how many of those are not the decoder's.

    @property
    def indeterminate(self) -> list[str]:
        return labels_with(self.facts.findings, decisions.INDETERMINATE)

    @property
    def not_assessed(self) -> list[str]:
        return labels_with(self.facts.findings, decisions.NOT_VALIDATED)


def decoder_inputs(study: StudyFilms, encoder: Classifier) -> dict[str, np.ndarray]:
    """All that a decoder may take of a study. A lone image is used twice."""
    first = study.together()
    second = (study.second or first).features
    if first.feature_map is None:
        raise KitError(f"reports need a convolutional encoder, not {encoder.bundle.folder}")
    thresholds = np.array(
        [point.present_above or 0.5 for point in encoder.manifest.operating_points]
    )
    evidence = decisions.log_odds(first.probabilities) - decisions.log_odds(thresholds)
    evidence = evidence.clip(-_EVIDENCE_LIMIT, _EVIDENCE_LIMIT)
    said = np.array(first.calls)
    return {
        "features": np.r_[first.features, second],
        "grid": first.feature_map.reshape(-1, first.feature_map.shape[-1]),
        "second": second,
        "findings": np.c_[evidence / 2, said == decisions.PRESENT, said == decisions.ABSENT],
    }


def take_step(graph: Runner, tokens: np.ndarray, state: State) -> tuple[np.ndarray, State]:
    changed = graph.batch({"tokens": tokens[:, None], **state})
    return changed.pop("logits")[:, 0], changed


class Reporter(Predictor):
    encoder: Classifier

    def __init__(
        self,
        model: PathLike,
        encoder: Classifier | PathLike | None = None,
        beam: int = BEAM_WIDTH,
        ungrounded: bool = False,
    ) -> None:
        super().__init__(model)
        self.encoder = open_encoder(self.bundle, encoder)
        self.beam, self.ungrounded = _checked_width(beam), ungrounded
        self.vocabulary = Vocabulary(json.loads(self.bundle.verified(VOCABULARY_FILE).read_bytes()))
        self._start, self._step = self.bundle.graph(START_GRAPH), self.bundle.graph(STEP_GRAPH)
        self._grounder = Grounder(self.vocabulary)

    @property
    def columns(self) -> list[str]:
        beside = (
            [] if self.ungrounded else ["findings", "possible", "indeterminate", "not_assessed"]
        )
        return ["report", *beside]

    def identity(self) -> object:
        return super().identity(), self.encoder.identity()

    def draft(
        self, study: StudyFilms, beam: int | None = None, facts: Facts | None = None
    ) -> Draft:
        """Without `facts`, the shipped quality and anatomy models help to find them."""
        width = self.beam if beam is None else _checked_width(beam)
        facts = facts or Facts.of(self._examiner.examine(study, self.encoder.manifest))
        return self._grounder.draft(facts, self.step, self.start([study]), width)

    @cached_property
    def _examiner(self) -> Examiner:
        return Examiner(QualityChecker(), Segmenter())

    def free_text(self, studies: Sequence[StudyFilms]) -> list[str]:
        """What the decoder writes when nothing holds it to the findings."""
        longest = self.manifest.settings["max_length"]
        found = beam_search(self.step, self.start(studies), self.beam, longest)
        return [as_prose(self.vocabulary.decode(best.tokens)) for best, *_ in found]

    def start(self, studies: Sequence[StudyFilms]) -> State:
        each = [decoder_inputs(study, self.encoder) for study in studies]
        return self._start.batch(stacked(each, self.manifest.details["inputs"]))

    def step(self, tokens: np.ndarray, state: State) -> tuple[np.ndarray, State]:
        logits, changed = take_step(self._step, tokens, state)
        logits[:, NEVER_WRITTEN] = -np.inf
        return logits, changed

    def predict(self, film: Film, given: Input) -> tuple[Reading, Cells]:
        reading = self.encoder.read(film)
        study = StudyFilms([Outcome(given.path, OK, film, reading)], None)
        return reading, self._cells([study])[0]

    def read_files(
        self, inputs: Sequence[Input], also: Also = None, first: int = 0
    ) -> Iterator[Outcome]:
        """Each frontal film has its study's report."""

        def read_batch(groups: Sequence[list[int]]) -> list[tuple[int, Outcome]]:
            studies = [
                encode_study(self.encoder, [inputs[at] for at in g], self.gate) for g in groups
            ]
            cells = iter(self._cells([study for study in studies if study.frontals]))
            found = []
            for group, study in zip(groups, studies, strict=True):
                shared = next(cells) if study.frontals else {}
                for position, outcome in zip(group, study.outcomes, strict=True):
                    if also and outcome.status == OK:
                        also(outcome)
                    found.append((position, self._light(outcome, inputs[position], shared)))
            return found

        groups = [group for group in group_studies(inputs) if group[-1] >= first]
        batches = ordered_map(read_batch, in_chunks(groups, STUDIES_A_BATCH))
        waiting: dict[int, Outcome] = {}
        for position, outcome in chain.from_iterable(batches):
            waiting[position] = outcome
            while first in waiting:
                yield waiting.pop(first)
                first += 1

    def _light(self, outcome: Outcome, given: Input, cells: Cells) -> Outcome:
        """Without its pixels: it may wait long for its turn in the table."""
        if outcome.reading is None or outcome.film is None:
            return outcome
        cautions = outcome.cautions + self.cautions(outcome.film, given.patient)
        reading = replace(outcome.reading, feature_map=None)
        return replace(outcome, film=None, reading=reading, cells=cells, cautions=cautions)

    def _cells(self, studies: Sequence[StudyFilms]) -> list[Cells]:
        if self.ungrounded:
            return [{"report": text} for text in self.free_text(studies)] if studies else []
        return [draft_cells(self.draft(study), study) for study in studies]


def draft_cells(draft: Draft, study: StudyFilms) -> Cells:
    def in_order(*grades: str) -> str:
        graded = labels_with(draft.facts.findings, *grades)
        return "|".join(label for label in study.readings[0].labels if label in graded)

    return {
        "report": draft.text,
        "findings": in_order(decisions.PRESENT, decisions.POSSIBLE),
        "possible": in_order(decisions.POSSIBLE),
        "indeterminate": in_order(decisions.INDETERMINATE),
        "not_assessed": in_order(decisions.NOT_VALIDATED),
    }


def stacked(each: Sequence[Mapping[str, np.ndarray]], names: Sequence[str]) -> State:
    return {name: np.array([one[name] for one in each], np.float32) for name in names}


def _checked_width(beam: int) -> int:
    if not 1 <= beam <= MAX_BEAM_WIDTH:
        raise KitError(f"the beam's width is {beam}; it must be from 1 to {MAX_BEAM_WIDTH}")
    return beam


class Grounder:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._next_words = cache(self._find_next_words)

    def draft(self, facts: Facts, step: Step, state: State, width: int) -> Draft:
        """`state` is the decoder's at the start of one study."""
        claims = [claim for claim in facts.claims() if self._next_words(claim)]
        if not claims:
            return fixed_draft(facts)
        trees = list(map(self._next_words, claims))

        def allowed(owner: int, prefix: tuple[int, ...]) -> list[int]:
            return trees[owner][prefix]

        starts = {name: rows.repeat(len(claims), axis=0) for name, rows in state.items()}
        offers = beam_search(step, starts, width, _MAX_LENGTH, self._vocabulary.ids[STOP], allowed)
        own = {
            claim: self._vocabulary.decode(found[0].tokens)
            for claim, found in zip(claims, offers, strict=True)
            if found and found[0].score >= _LEAST_LIKELY
        }
        return _assemble(facts, own)

    def _find_next_words(self, claim: grammar.Claim) -> dict[tuple[int, ...], list[int]]:
        """The words that may follow each beginning, in the wordings that the decoder can spell."""
        following = defaultdict(set)
        for wording in claim.wordings():
            ids = self._vocabulary.encode(clean(wording))[1:-1]
            for length in range(len(ids)) if UNKNOWN not in ids else ():
                following[tuple(ids[:length])].add(ids[length])
        return {prefix: sorted(words) for prefix, words in following.items()}


def fixed_draft(facts: Facts) -> Draft:
    """With no decoder."""
    return _assemble(facts, {})


def _assemble(facts: Facts, own: Mapping[grammar.Claim, list[str]]) -> Draft:
    def sentence(wording: str) -> str:
        return as_prose([wording, STOP])

    claims = facts.claims()
    said = [as_prose(own[c]) if c in own else sentence(c.fixed_wording()) for c in claims]
    raised = [sentence(claim.in_brief()) for claim in claims if claim.grade != grammar.ABSENT]
    ratio = [f"The cardiothoracic ratio is estimated at {facts.ratio:.2f}."] if facts.ratio else []
    limits = [sentence(grammar.limitation(facts.limits))] if facts.limits else []
    sections = (said or [_NONE_PRESENT]) + ratio, (raised or [_NONE_PRESENT]) + limits
    return Draft(
        join_sections(*map(" ".join, sections)), facts, len(claims), len(claims) - len(own)
    )
