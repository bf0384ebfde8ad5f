"""Encodes each study once, and fits the decoder to its report."""

import json
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import keras
import numpy as np

from kit.datasets.inputs import Input
from kit.datasets.pairing import findings_of, pools_of, whole_studies
from kit.datasets.scan import scan
from kit.datasets.studies import SPLITS, Studies
from kit.errors import KitError
from kit.files import sha256
from kit.imaging.preprocess import Preprocessing
from kit.parallel import ordered_map, progress
from kit.scoring import plots
from kit.scoring.metrics import Metrics
from kit.serving.bundle import WEIGHTS_FILE, Bundle
from kit.serving.classifier import Classifier
from kit.serving.report import VOCABULARY_FILE, Reporter, decoder_inputs
from kit.systems.report import embeddings
from kit.systems.report.evaluate import encode_pair, evaluate_pairs, findings_section, with_targets
from kit.systems.report.export import export_decoder
from kit.systems.report.model import CHEXNET_SHAPES, MaskedSparseCrossentropy, stack_layers
from kit.systems.report.plots import exploration
from kit.systems.report.presets import PRESETS, ReportSettings
from kit.text.wordpiece import padded
from kit.text.words import PADDING, clean
from kit.training import weights
from kit.training.bundling import Contents
from kit.training.callbacks import Pairs
from kit.training.paired import PairedRun, vocabulary_without_names
from kit.training.pipeline import ArrayFile
from kit.training.stage import LOGITS, Batch, SampleIds, Stage, first_draws, held_out_rows

log = logging.getLogger(__name__)


_CHECKED_STUDIES = 16
_OWN_FEATURES = "own_features"  # In full precision, for the nearest-neighbour baseline.


class ReportRun(PairedRun[ReportSettings]):
    name, settings_type, presets = "report", ReportSettings, PRESETS
    stage_names = ("decoder",)

    @classmethod
    def build_model(cls, settings: ReportSettings) -> keras.Model:
        return stack_layers(settings, CHEXNET_SHAPES, settings.max_words).model()

    @classmethod
    def load_model(cls, settings: ReportSettings, bundle: Bundle) -> keras.Model:
        details = bundle.manifest.details
        shapes = {name: tuple(shape) for name, shape in details["inputs"].items()}
        model = stack_layers(settings, shapes, details["words"]).model()
        weights.assign(model, weights.read_stored(bundle))
        return model

    @property
    def preprocessing(self) -> Preprocessing:
        return self.encoder.manifest.preprocessing

    def open_sources(self) -> list[str]:
        self.encoder, glove = Classifier(self.settings.encoder), self.settings.glove
        self.parents.append(self.encoder.bundle)
        encoder = str(self.encoder.identity())
        return [encoder, self.reports_checksum(), glove and sha256(Path(glove))]

    def stages(self) -> Iterator[Stage]:
        settings, split = self.settings, self.split(scan(self.studies()))
        self.listed = with_targets(self.with_learnable_labels(split), self.reports)
        self.record_split(self.listed)
        plots.save(exploration(self.listed, self.title), self.folder.path / "exploration.png")
        studies, films = whole_studies(self.listed)
        if empty := [split for split in ("train", "val") if not len(studies.rows_in(split))]:
            raise KitError(f"no study of {empty[0]} has a report with a Findings section")
        texts = (studies.table if self.reports is None else self.reports).query("split == 'train'")
        limits = settings.least_patients, settings.max_words
        self.vocabulary = vocabulary_without_names(texts, *limits)
        stored = self._encode(studies, films)
        self._features = stored.pop(_OWN_FEATURES)
        self._training_rows = {_paths(films[row]): row for row in studies.rows_in("train")}
        self.shapes = {name: file.shape for name, file in stored.items()}
        keras.utils.set_random_seed(settings.seed)
        self.decoder = stack_layers(settings, self.shapes, len(self.vocabulary))
        stage = self._stage(studies, stored)
        if settings.decoder == "lstm":
            self.decoder.decode_step.embedding.set_weights([self._word_vectors(texts["report"])])
        self.example = stage.batch(first_draws(studies.rows_in("val")[:_CHECKED_STUDIES]))[0]
        yield stage

    def export(self) -> Contents:
        studies = whole_studies(self.listed)[0]
        return Contents(
            self.settings.without_paths(),
            self.preprocessing,
            studies,
            export_decoder(self.decoder, self.example),
            {
                VOCABULARY_FILE: json.dumps(self.vocabulary.words).encode(),
                WEIGHTS_FILE: weights.to_store(self.decoder.model()),
            },
            details={
                "inputs": {name: self.shapes[name] for name in self.decoder.start.input},
                "words": len(self.vocabulary),
                "matched_with": self.matched_with(),
            },
            base_model=self.encoder.bundle,
            other_sources=self.report_sources(studies),
            originals=self.listed.usable(),
        )

    def evaluate(self, bundle: Bundle, split: str, out: Path | None) -> Metrics:
        reporter = Reporter(bundle.folder)
        return evaluate_pairs(reporter, self.listed, split, out, self.where, self.encoded)

    def encoded(self, films: list[Input]) -> np.ndarray | None:
        """The features of a study that was encoded for training."""
        row = self._training_rows.get(_paths(films))
        return None if row is None else self._features.read([row])[0]

    def _encode(self, studies: Studies, films: Sequence[list[Input]]) -> dict[str, ArrayFile]:
        """What the encoder gives for each study that batches hold, by row."""

        def inputs(row: int) -> dict[str, np.ndarray]:
            study = encode_pair(self.encoder, films[row])
            return decoder_inputs(study, self.encoder) | {_OWN_FEATURES: study.readings[0].features}

        stored = {
            name: ArrayFile(self.cache / name, array.shape, "f4" if name == _OWN_FEATURES else "f2")
            for name, array in inputs(0).items()
        }
        splits = SPLITS if self.stage_for_fit else ("train", "val")
        rows = np.flatnonzero(studies.table["split"].isin(splits))
        left = rows[rows >= min(map(len, stored.values()))].tolist()
        encoded = progress(ordered_map(inputs, left), "Encoder", len(left), unit="study")
        for row, arrays in zip(left, encoded, strict=True):
            for name, array in arrays.items():
                stored[name].write(row, array)
        return stored

    def _stage(self, studies: Studies, stored: Mapping[str, ArrayFile]) -> Stage:
        settings, decoder, training = self.settings, self.decoder, studies.rows_in("train")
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
            return self.vocabulary.encode(clean(text))[: settings.max_length + 1]

        def batch(ids: SampleIds) -> Batch:
            encoded = [words(*sample) for sample in ids]
            study = {n: stored[n].read(ids[:, 0]).astype(np.float32) for n in decoder.start.input}
            tokens, after = (
                padded([report[part] for report in encoded])[:, : settings.max_length]
                for part in (slice(-1), slice(1, None))
            )
            return study | {"tokens": tokens}, {LOGITS: after}

        return Stage(
            self.stage_names[0],
            settings,
            decoder.model(),
            {LOGITS: MaskedSparseCrossentropy()},
            lambda _: training,
            batch,
            held_out_rows(studies),
            _word_accuracy,
            held_out_batch_size=settings.batch_size,
        )

    def _word_vectors(self, texts: Iterable[str]) -> np.ndarray:
        vocabulary, width = self.vocabulary, self.settings.embedding_width
        if self.settings.glove:
            return embeddings.read_glove(Path(self.settings.glove), vocabulary, width)
        encoded = (vocabulary.encode(clean(text)) for text in texts)
        return embeddings.derive(encoded, len(vocabulary), width)


def _paths(films: Sequence[Input]) -> tuple[str, ...]:
    return tuple(given.path for given in films)


def _word_accuracy(pairs: Pairs) -> dict[str, float]:
    right = [(logits.argmax(axis=-1) == words)[words != PADDING] for words, logits in pairs]
    return {"accuracy": float(np.concatenate(right).mean())}


SYSTEM = ReportRun
