"""Scores a film and its report together, and flags where they conflict, without TensorFlow."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
import safetensors.numpy

from kit.datasets.inputs import Input
from kit.errors import KitError, RefusedImage
from kit.files import PathLike
from kit.imaging.film import Film
from kit.serving import decisions
from kit.serving.bundle import Runner, open_bundle
from kit.serving.classifier import Classifier, base_model_of, open_encoder
from kit.serving.decisions import OperatingPoint, activate, calibrated, decide, log_odds
from kit.serving.manifest import Manifest
from kit.serving.predictor import Also, Cells, Outcome, Predictor, Reading, probability_cells
from kit.text.labeller import DENIED, PRESENT, Labeller, Statement
from kit.text.limits import check_report_size
from kit.text.sections import sentences
from kit.text.wordpiece import WordPieceTokenizer

TEXT_GRAPH, CONTEXT_GRAPH = "text_encoder", "context_lstm"
HEADS_FILE, TOKENIZER_FILE = "heads.safetensors", "tokenizer.json"
STATE = ("h0", "c0", "h1", "c1", "peak")  # What the LSTM graph carries between calls.
CHUNK = 16  # Tokens that the LSTM graph reads at a call.
Window = tuple[int, ...]
_REMEMBERED_WINDOWS = 4096
_PUNCTUATION = re.compile(r"[^\w\s]|_")


class Disagreement(NamedTuple):
    label: str
    report_says: str  # `present` or `absent`; the film suggests the other.
    words: str  # Only those that decided: the rest of a sentence may name the patient.
    strength: float  # How far past its threshold the film is, in log odds.


class _Shift(NamedTuple):
    at: int  # Among the fusion's labels,
    source: int  # and among the encoder's.
    scale: float
    bias: float


def find_disagreements(
    said: Mapping[str, Statement],
    probabilities: np.ndarray,
    points: Sequence[OperatingPoint],
) -> list[Disagreement]:
    """`probabilities` come from the film alone. The strongest conflict is first.

    Only what a report states or denies can conflict: radiologists leave much unmentioned.
    """
    found = []
    called = decide(probabilities, points, multiclass=False)
    for point, probability, call in zip(points, probabilities, called, strict=True):
        statement = said.get(point.label)
        if statement is None:
            continue
        if (statement.value, call) == (DENIED, decisions.PRESENT):
            says, threshold = decisions.ABSENT, point.present_above
        elif (statement.value, call) == (PRESENT, decisions.ABSENT):
            says, threshold = decisions.PRESENT, point.absent_below
        else:
            continue
        strength = abs(log_odds(probability) - log_odds(threshold or 0))
        found.append(Disagreement(point.label, says, statement.words, float(strength)))
    return sorted(found, key=lambda disagreement: -disagreement.strength)


def report_windows(report: str, tokenizer: WordPieceTokenizer, by_sentence: bool) -> list[Window]:
    """All of a report, without punctuation, in the stretches that the text encoder reads."""
    parts = [
        _PUNCTUATION.sub(" ", part) for part in (sentences(report) if by_sentence else [report])
    ]
    return [tuple(ids) for part in parts if part.strip() for ids in tokenizer.windows(part)]


def encode_window(graph: Runner, window: Window) -> np.ndarray:
    return graph.batch({"ids": np.array([window], np.int32)})["vectors"][0].astype(np.float16)


def read_vectors(graph: Runner, vectors: np.ndarray, width: int, neighbours: int) -> np.ndarray:
    """What a report of any length adds to the logits."""
    state = {name: np.zeros((1, width), np.float32) for name in STATE}
    starts = range(0, len(vectors) or 1, CHUNK)
    whole = np.zeros((1, starts[-1] + CHUNK + neighbours, vectors.shape[1]), np.float32)
    whole[0, : len(vectors)] = vectors
    for start in starts:
        state = graph.batch({"vectors": whole[:, start : start + CHUNK + neighbours], **state})
        logits = state.pop("logits")
    return logits[0]


@dataclass(frozen=True)
class Fused:
    reading: Reading  # Its probabilities, calls and maps are the fusion's, the rest the encoder's.
    disagreements: list[Disagreement]
    said: Mapping[str, Statement]  # What the labeller read in the report,
    film_calls: Mapping[str, str]  # and what that was held against.
    unread: str = ""  # Why the labeller could read none of the report.

    @property
    def not_compared(self) -> dict[str, str]:
        """Why, for each other finding of the report or of the film."""
        reasons = {label: self._why_not(label) for label in {**self.film_calls, **self.said}}
        return {label: reason for label, reason in reasons.items() if reason}

    @property
    def compared(self) -> list[str]:
        return [label for label in self.said if not self._why_not(label)]

    @property
    def cautions(self) -> list[str]:
        """An empty list of disagreements must not pass for agreement."""
        cause = self.unread or "it states or denies no finding that the film's reading settles"
        return [] if self.compared else [f"Nothing in the report was compared: {cause}."]

    def _why_not(self, label: str) -> str:
        call = self.film_calls.get(label, decisions.NOT_VALIDATED)
        if label not in self.said:
            raised = "raised on the film, but " if call == decisions.PRESENT else ""
            return f"{raised}not in what was read of the report"
        if call == decisions.NOT_VALIDATED:
            return "not assessed by the model"
        if self.said[label].value not in (PRESENT, DENIED):
            return "uncertain in the report"
        return "indeterminate on the film" if call == decisions.INDETERMINATE else ""

    def cells(self) -> Cells:
        found = self.disagreements
        return {
            "disagreements": "|".join(one.label for one in found),
            "disagreement_sentences": "|".join(one.words.replace("|", "/") for one in found),
            "disagreement_strength": round(found[0].strength, 3) if found else 0.0,
        }


class Fusion(Predictor):
    encoder: Classifier

    def __init__(self, model: PathLike, encoder: Classifier | PathLike | None = None) -> None:
        super().__init__(model)
        bundle, details = self.bundle, self.manifest.details
        self.encoder = open_encoder(bundle, encoder)
        self.image_points = [OperatingPoint(**point) for point in details["image_rules"]]
        # An encoder with another calibration than in training moves each label's log odds.
        self._shifts: list[_Shift] = []
        if encoder is not None and not self.encoder.partners:
            self._follow(open_bundle(base_model_of(bundle)).manifest, self.encoder.manifest)
        self._heads = safetensors.numpy.load_file(bundle.verified(HEADS_FILE))
        tokenizer = bundle.verified(TOKENIZER_FILE).read_text(encoding="utf-8")
        self._tokenizer, self._labeller = (
            WordPieceTokenizer(tokenizer, details["text_positions"]),
            Labeller(),
        )
        self._text, self._context = bundle.graph(TEXT_GRAPH), bundle.graph(CONTEXT_GRAPH)
        # Radiologists repeat their sentences.
        self._vectors = lru_cache(_REMEMBERED_WINDOWS)(partial(encode_window, self._text))

    @property
    def columns(self) -> list[str]:
        return [
            *super().columns,
            "disagreements",
            "disagreement_sentences",
            "disagreement_strength",
        ]

    def identity(self) -> object:
        return super().identity(), self.image_points, self._shifts

    def image_logits(self, image: Reading, head: str) -> np.ndarray:
        """The `image` classifier's, or the image's part of the `fusion`."""
        if image.main_logits is not None:  # Of an ensemble, it learned from that network alone.
            image = replace(image, logits=image.main_logits)
        logits = getattr(image, self.manifest.details["image_vector"]) @ self._heads[head]
        points = self.image_points if head == "image" else self.manifest.operating_points
        for at, source, scale, bias in self._shifts:
            logits[at] += (scale * image.logits[source] + bias) / points[at].scale
        return logits

    def text_logits(self, report: str) -> np.ndarray:
        """The report's part of the fusion. An empty report is one that is missing."""
        settings = self.manifest.settings
        windows = report_windows(report, self._tokenizer, settings["by_sentence"])
        none = np.zeros((0, self.manifest.details["text_width"]), np.float16)
        vectors = np.concatenate([none, *map(self._vectors, windows)])
        return read_vectors(self._context, vectors, settings["lstm_width"], settings["neighbours"])

    def fuse(self, images: Sequence[Reading], report: str) -> Fused:
        """`images` are the encoder's readings of one study's frontal films.

        Each finding is taken from the film that shows it most.
        """
        check_report_size(report)
        part, alone = (
            np.max([self.image_logits(image, head) for image in images], axis=0)
            for head in ("fusion", "image")
        )
        points, first = self.manifest.operating_points, images[0]
        probabilities = calibrated(part + self.text_logits(report), points, False)
        calls = decide(probabilities, points, False)
        reading = replace(
            first, labels=self.labels, probabilities=probabilities, calls=calls, abnormality=None
        )
        by_features = self.manifest.details["image_vector"] == "features"
        cells = first.feature_map if by_features else first.activation_maps
        if cells is not None and cells.shape[-1] == len(self._heads["fusion"]):
            reading = replace(reading, activation_maps=cells @ self._heads["fusion"])
        said, alone = self._labeller.label(report), calibrated(alone, self.image_points, False)
        flags = find_disagreements(said, alone, self.image_points)
        film_calls = dict(zip(self.labels, decide(alone, self.image_points, False), strict=True))
        return Fused(reading, flags, said, film_calls, "" if said else self._why_unread(report))

    def _why_unread(self, report: str) -> str:
        if not sentences(report):
            return "all of it was taken for history, comparison, technique or advice"
        return "" if self._labeller.is_english(report) else "it is not in English"

    def predict(self, film: Film, given: Input) -> tuple[Reading, Cells]:
        image = self.encoder.read(film)
        try:
            fused = self.fuse([image], given.report or "")
        except KitError as cause:
            raise RefusedImage(str(cause)) from cause
        return fused.reading, probability_cells(fused.reading) | fused.cells()

    def read_files(
        self, inputs: Sequence[Input], also: Also = None, first: int = 0
    ) -> Iterator[Outcome]:
        if any(given.report is None for given in inputs):
            raise KitError("fusion reads a table with the columns 'path' and 'report'")
        return super().read_files(inputs, also, first)

    def _follow(self, trained_with: Manifest, site: Manifest) -> None:
        """Move the probabilities and thresholds as far as the site moved the encoder's."""
        points = list(self.manifest.operating_points)
        pairs = zip(trained_with.operating_points, site.operating_points, strict=True)
        for source, (old, new) in enumerate(pairs):
            if old != new and old.label in self.labels and not site.multiclass:
                at = self.labels.index(old.label)
                self._shifts.append(_Shift(at, source, new.scale - old.scale, new.bias - old.bias))
                points[at] = _moved(points[at], old, new)
                self.image_points[at] = _moved(self.image_points[at], old, new)
        self.manifest = self.manifest.model_copy(update={"operating_points": points})


def _moved(point: OperatingPoint, old: OperatingPoint, new: OperatingPoint) -> OperatingPoint:
    changes: dict[str, object] = {"prevalence": new.prevalence}
    for name in ("present_above", "absent_below"):
        own, before, after = (getattr(one, name) for one in (point, old, new))
        if None not in (own, before, after):
            moved = log_odds(own) + log_odds(after) - log_odds(before)
            changes[name] = float(activate(moved, multiclass=False))
    if not new.validated:
        changes |= {"validated": False, "not_validated_because": new.not_validated_because}
    return point.model_copy(update=changes)
