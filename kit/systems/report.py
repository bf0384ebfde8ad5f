"""Images to text: a decoder on what one pass of chexnet gives."""

import json
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import keras
import numpy as np
import safetensors.numpy
from keras import ops
from pydantic import Field

from kit.datasets.inputs import Input
from kit.datasets.loading import log_left_out
from kit.datasets.pairing import findings_of, pools_of
from kit.datasets.pairs import whole_studies
from kit.datasets.studies import Studies
from kit.datasets.survey import survey
from kit.files import sha256
from kit.labels import FINDINGS
from kit.networks.decoders import Decoder, lstm_decoder, transformer_decoder
from kit.networks.layers import Tensor, named_weights
from kit.parallel import ordered_map, progress
from kit.scoring import exploration, plots
from kit.scoring.report_evaluation import (
    evaluate_pairs,
    findings_section,
    look_at_pair,
    with_targets,
)
from kit.scoring.results import record_in_bundle
from kit.serving.bundle import MAIN_GRAPH, WEIGHTS_FILE, Bundle, write_bundle
from kit.serving.calls import activate
from kit.serving.classifier import Classifier
from kit.serving.manifest import Manifest, Origin
from kit.serving.reporter import (
    START_GRAPH,
    STEP_GRAPH,
    VOCABULARY_FILE,
    Reporter,
    decoder_inputs,
    take_step,
)
from kit.serving.runner import Runner
from kit.text import embeddings
from kit.text.pieces import padded
from kit.text.words import PADDING, Vocabulary, clean
from kit.training import weights
from kit.training.array_file import ArrayFile
from kit.training.export import describe_graphs, export_smallest, graph_files
from kit.training.paired_run import PairedRun, PairedSettings
from kit.training.partition import partition
from kit.training.provenance import versions
from kit.training.run import split_to_score
from kit.training.settings import Share
from kit.training.stage import Batch, Picks, Stage, first_draws, in_batches
from kit.training.system import System

log = logging.getLogger(__name__)

Size = Annotated[int, Field(ge=1)]
Shapes = Mapping[str, tuple[int, ...]]

_CHEXNET_SHAPES = {"features": (2048,), "grid": (49, 1024), "second": (1024,), "findings": (14, 3)}
_CHECKED_STUDIES = 16


class ReportSettings(PairedSettings):
    encoder: str = "chexnet"
    decoder: Literal["lstm", "transformer"]
    glove: str = ""
    max_words: Annotated[int, Field(ge=5)] = 4000
    least_patients: Size = 3
    max_length: Size = 153
    width: Annotated[int, Field(ge=8, multiple_of=8)]
    embedding_width: Size = 300
    depth: Size = 2
    dropout: Share = 0.1
    image_dropout: Share = 0.5


_FAST: dict[str, Any] = {
    "decoder": "transformer",
    "width": 128,
    "max_length": 100,
    "epochs": 10,
    "batch_size": 16,
    "learning_rate": 2e-3,
    "gradient_clip": 1.0,
    "precision": "float32",
}
PRESETS = {
    "fast": _FAST,
    "paper": {
        "decoder": "lstm",
        "width": 256,
        "max_words": 1437,
        "epochs": 20,
        "learning_rate": 1e-3,
        "schedule": "plateau",
        "keep": "val_loss",
        "precision": "float32",
    },
    "shipped": _FAST | {"epochs": 20},
    "tiny": _FAST
    | {"width": 32, "depth": 1, "max_length": 40, "learning_rate": 1e-2, "phantoms": 120},
}


def build_decoder(settings: ReportSettings, shapes: Shapes, words: int) -> Decoder:
    if settings.decoder == "lstm":
        return lstm_decoder(shapes, words, settings.width, settings.embedding_width)
    sizes = settings.width, settings.depth, 4, settings.max_length + 1
    return transformer_decoder(shapes, words, *sizes, settings.dropout, settings.image_dropout)


def masked_loss(words: Tensor, logits: Tensor) -> Tensor:
    """A report's mean cross-entropy, in which padding costs nothing."""
    counted = ops.cast(words != PADDING, logits.dtype)
    losses = ops.sparse_categorical_crossentropy(words, logits, from_logits=True)
    return ops.sum(losses * counted, axis=1) / ops.sum(counted, axis=1)


class ReportRun(PairedRun[ReportSettings]):
    def open_sources(self) -> list[str]:
        self.encoder, glove = Classifier(self.settings.encoder), self.settings.glove
        return [
            str(self.encoder.identity()),
            self.reports_checksum(),
            glove and sha256(Path(glove)),
        ]

    def build(self, cache: Path) -> None:
        settings, listed = self.settings, survey(self.studies())
        listed = with_targets(partition(listed, settings, FINDINGS), self.reports)
        log_left_out(listed.left_out_counts())
        self.record_split(listed)
        plots.save(exploration.figure(listed, self.title), self.folder.path / "exploration.png")
        studies, films = whole_studies(listed)
        vocabulary = self._vocabulary(studies.in_split("train"))
        stored = self._encode(studies, films)
        shapes = {name: file.shape for name, file in stored.items()}
        keras.utils.set_random_seed(settings.seed)
        decoder = build_decoder(settings, shapes, len(vocabulary))
        stage = self._stage(decoder, studies, vocabulary, stored)
        self.fit("decoder", stage, settings)
        example, _ = stage.batch(first_draws(studies.rows_in("val")[:_CHECKED_STUDIES]))
        bundle = self._package(decoder, vocabulary, shapes, studies, example)
        reporter, split = Reporter(bundle.folder), split_to_score(studies)
        record_in_bundle(bundle, evaluate_pairs(reporter, listed, split, self.folder.path))

    def _training_texts(self, training: Studies) -> list[str]:
        """One a patient."""
        table = training.table.assign(patient=training.patients())
        if self.reports is not None:
            table = self.reports.query("split == 'train'")
            table = table.assign(patient=table["patient_id"].replace("", None).fillna(table["id"]))
        return table.groupby("patient")["report"].agg(" ".join).tolist()

    def _vocabulary(self, training: Studies) -> Vocabulary:
        texts = map(clean, self._training_texts(training))
        return Vocabulary.of_patients(texts, self.settings.least_patients, self.settings.max_words)

    def _encode(self, studies: Studies, films: Sequence[list[Input]]) -> dict[str, ArrayFile]:
        """What the encoder gives for each study that is fitted to, by row."""

        def inputs(row: int) -> dict[str, np.ndarray]:
            return decoder_inputs(look_at_pair(self.encoder, films[row]), self.encoder)

        stored = {
            name: ArrayFile(self.folder.cache / name, array.shape, np.float16)
            for name, array in inputs(0).items()
        }
        rows = np.flatnonzero(studies.table["split"].isin(("train", "val")))
        left = rows[rows >= min(map(len, stored.values()))].tolist()
        encoded = progress(ordered_map(inputs, left), "Encoder", len(left), unit="study")
        for row, arrays in zip(left, encoded, strict=True):
            for name, array in arrays.items():
                stored[name].write(row, array)
        return stored

    def _stage(
        self,
        decoder: Decoder,
        studies: Studies,
        vocabulary: Vocabulary,
        stored: Mapping[str, ArrayFile],
    ) -> Stage:
        settings, model, training = self.settings, decoder.model(), studies.rows_in("train")
        if settings.decoder == "lstm":
            decoder.advance.embedding.set_weights([self._word_vectors(studies, vocabulary)])
        pool = None if self.reports is None else pools_of(self.reports, findings_section)["train"]
        texts, splits = studies.table["report"].tolist(), studies.table["split"].tolist()
        findings = findings_of(studies)
        if long := sum(len(clean(texts[row])) >= settings.max_length for row in training):
            log.warning("%d training reports are cut at max_length=%d.", long, settings.max_length)

        def words(row: int, draw: int) -> list[int]:
            """A film gets another matching report each time, so no pair can be learned by heart."""
            text = texts[row]
            if pool and splits[row] == "train":
                random = np.random.default_rng([settings.seed, row, draw])
                text = pool.draw(findings[row], random, settings.composed_share)
            return vocabulary.encode(clean(text))[: settings.max_length + 1]

        def batch(picks: Picks) -> Batch:
            ids = [words(*pick) for pick in picks]
            study = {n: stored[n].read(picks[:, 0]).astype(np.float32) for n in decoder.start.input}
            tokens, after = (
                padded([report[part] for report in ids])[:, : settings.max_length]
                for part in (slice(-1), slice(1, None))
            )
            return study | {"tokens": tokens}, {"logits": after}

        def validate() -> dict[str, float]:
            losses, right = [], []
            for picks in in_batches(first_draws(studies.rows_in("val")), settings.batch_size):
                inputs, targets = batch(picks)
                truth, logits = targets["logits"], model.predict_on_batch(inputs)["logits"]
                losses += np.asarray(masked_loss(truth, logits)).tolist()
                right += (logits.argmax(axis=-1) == truth)[truth != PADDING].tolist()
            return {"val_loss": float(np.mean(losses)), "val_accuracy": float(np.mean(right))}

        return Stage(model, {"logits": masked_loss}, lambda _: training, batch, validate)

    def _word_vectors(self, studies: Studies, vocabulary: Vocabulary) -> np.ndarray:
        width = self.settings.embedding_width
        if self.settings.glove:
            return embeddings.read_glove(Path(self.settings.glove), vocabulary, width)
        texts = self._training_texts(studies.in_split("train"))
        return embeddings.derive(
            (vocabulary.encode(clean(t)) for t in texts), len(vocabulary), width
        )

    def _package(
        self,
        decoder: Decoder,
        vocabulary: Vocabulary,
        shapes: Shapes,
        studies: Studies,
        example: Mapping[str, np.ndarray],
    ) -> Bundle:
        model, encoder = decoder.model(), self.encoder
        study = {name: example[name] for name in decoder.start.input}
        start, whole = decoder.start.predict_on_batch(study), model.predict_on_batch(example)

        def start_gaps(run: Runner) -> np.ndarray:
            return np.array(
                [np.abs(v - start[name]).mean() for name, v in run.batch(study).items()]
            )

        def word_by_word(run: Runner) -> np.ndarray:
            state, steps = start, []
            for tokens in example["tokens"].T:
                logits, changed = take_step(run, tokens, state)
                state = state | changed
                steps.append(logits)
            return np.stack(steps, axis=1)

        def step_gap(logits: np.ndarray) -> float:
            ours, floats = activate(np.array([logits, whole["logits"]]), exclusive=True)
            return float(np.abs(ours - floats).sum(axis=-1).mean())

        # Any rounding would change which words a search picks.
        graphs = {
            START_GRAPH: export_smallest(
                decoder.start, start_gaps, lambda g: float(g.max()), ["float32"]
            ),
            STEP_GRAPH: export_smallest(decoder.step_model(), word_by_word, step_gap, ["float32"]),
        }
        tensors = {name: weight.numpy() for name, weight in named_weights(model).items()}
        files = graph_files(graphs) | encoder.bundle.as_encoder()
        files[VOCABULARY_FILE] = json.dumps(vocabulary.words).encode()
        files[WEIGHTS_FILE] = safetensors.numpy.save(tensors)
        manifest = Manifest(
            system=self.system.name,
            preset=self.preset,
            settings=self.settings.without_paths(),
            preprocessing=encoder.manifest.preprocessing,
            graphs=describe_graphs(graphs),
            origin=Origin(kind="random"),
            stands_on=weights.bundle_origin(
                encoder.bundle, encoder.manifest.graphs[MAIN_GRAPH].file
            ),
            details={
                "inputs": {name: shapes[name] for name in study},
                "words": len(vocabulary),
                "matched_with": self.matched_with(),
            },
            sources=self.sources(studies),
            versions=versions(),
        )
        return write_bundle(self.folder.bundle, manifest, files)


def build_model(settings: ReportSettings) -> keras.Model:
    return build_decoder(settings, _CHEXNET_SHAPES, settings.max_words).model()


def load_model(settings: ReportSettings, bundle: Bundle) -> keras.Model:
    details = bundle.manifest.details
    shapes = {name: tuple(shape) for name, shape in details["inputs"].items()}
    model = build_decoder(settings, shapes, details["words"]).model()
    weights.assign(model, weights.read_stored(bundle))
    return model


SYSTEM = System("report", ReportSettings, PRESETS, ReportRun, build_model, load_model)
