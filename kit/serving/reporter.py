"""Writes a study's report, without TensorFlow."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain

import numpy as np

from kit.datasets.inputs import Input
from kit.errors import KitError
from kit.files import PathLike
from kit.imaging.film import Film
from kit.parallel import in_chunks, ordered_map
from kit.serving import calls
from kit.serving.classifier import Classifier, open_encoder
from kit.serving.grounding import Draft, Grounder
from kit.serving.predictor import OK, Also, Cells, Outcome, Predictor
from kit.serving.reading import Reading
from kit.serving.runner import Runner
from kit.serving.search import State, beam_search
from kit.serving.study import StudyFilms, group_studies, look_at_study
from kit.text.words import NEVER_WRITTEN, Vocabulary, as_prose

START_GRAPH, STEP_GRAPH, VOCABULARY_FILE = "start", "step", "vocabulary.json"
BEAM_WIDTH, MAX_BEAM_WIDTH = 5, 50
STUDIES_A_BATCH = 8

_EVIDENCE_LIMIT = 4.0


def decoder_inputs(study: StudyFilms, encoder: Classifier) -> dict[str, np.ndarray]:
    """All that a decoder may take of a study. A lone image is used twice."""
    first = study.together()
    second = (study.second or first).features
    if first.grid is None:
        raise KitError(f"reports need a convolutional encoder, not {encoder.bundle.folder}")
    thresholds = np.array([rule.present_above or 0.5 for rule in encoder.manifest.rules])
    evidence = calls.log_odds(first.probabilities) - calls.log_odds(thresholds)
    evidence = evidence.clip(-_EVIDENCE_LIMIT, _EVIDENCE_LIMIT)
    said = np.array(first.calls)
    return {
        "features": np.r_[first.features, second],
        "grid": first.grid.reshape(-1, first.grid.shape[-1]),
        "second": second,
        "findings": np.c_[evidence / 2, said == calls.PRESENT, said == calls.ABSENT],
    }


def take_step(graph: Runner, tokens: np.ndarray, state: State) -> tuple[np.ndarray, State]:
    changed = graph.batch({"tokens": tokens[:, None], **state})
    return changed.pop("logits")[:, 0], changed


class Reporter(Predictor):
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
        beside = [] if self.ungrounded else ["findings", "indeterminate", "not_assessed"]
        return ["report", *beside]

    def identity(self) -> object:
        return super().identity(), self.encoder.identity()

    def draft(self, study: StudyFilms, beam: int | None = None) -> Draft:
        width = self.beam if beam is None else _checked_width(beam)
        return self._grounder.draft(study.together().called, self.step, self.start([study]), width)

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
                look_at_study(self.encoder, [inputs[at] for at in g], self.gate) for g in groups
            ]
            cells = iter(self._cells([study for study in studies if study.frontals]))
            found = []
            for group, study in zip(groups, studies, strict=True):
                shared = next(cells) if study.frontals else {}
                for position, outcome in zip(group, study.outcomes, strict=True):
                    if also and outcome.status == OK:
                        also(outcome)
                    found.append((position, _light(outcome, shared)))
            return found

        groups = [group for group in group_studies(inputs) if group[-1] >= first]
        batches = ordered_map(read_batch, in_chunks(groups, STUDIES_A_BATCH))
        waiting: dict[int, Outcome] = {}
        for position, outcome in chain.from_iterable(batches):
            waiting[position] = outcome
            while first in waiting:
                yield waiting.pop(first)
                first += 1

    def _cells(self, studies: Sequence[StudyFilms]) -> list[Cells]:
        if self.ungrounded:
            return [{"report": text} for text in self.free_text(studies)] if studies else []
        return [draft_cells(self.draft(study), study) for study in studies]


def draft_cells(draft: Draft, study: StudyFilms) -> Cells:
    return {
        "report": draft.text,
        "findings": "|".join(study.together().findings),
        "indeterminate": "|".join(draft.indeterminate),
        "not_assessed": "|".join(draft.not_assessed),
    }


def stacked(each: Sequence[Mapping[str, np.ndarray]], names: Sequence[str]) -> State:
    return {name: np.array([one[name] for one in each], np.float32) for name in names}


def _light(outcome: Outcome, cells: Cells) -> Outcome:
    """Without its pixels: it may wait long for its turn in the table."""
    if outcome.reading is None:
        return outcome
    return replace(outcome, film=None, reading=replace(outcome.reading, grid=None), cells=cells)


def _checked_width(beam: int) -> int:
    if not 1 <= beam <= MAX_BEAM_WIDTH:
        raise KitError(f"the beam's width is {beam}; it must be from 1 to {MAX_BEAM_WIDTH}")
    return beam
