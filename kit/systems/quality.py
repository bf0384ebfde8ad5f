"""Thirteen technical faults, from the contrast of a film's patches with each fault's triplet."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras

from kit.datasets.fault_data import LABELS_FROM, REPORTS, load_films
from kit.datasets.loading import log_left_out
from kit.datasets.splits import stop_on_leaks
from kit.datasets.studies import Studies
from kit.datasets.survey import survey
from kit.errors import KitError
from kit.files import fingerprint
from kit.quality.knowledge import KNOWLEDGE, Knowledge, read_knowledge
from kit.quality.settings import TripletSettings
from kit.scoring.faults import evaluate_faults
from kit.scoring.results import record_in_bundle
from kit.serving.bundle import describe
from kit.serving.manifest import Manifest
from kit.serving.quality import QualityChecker
from kit.simulation.simulator import FAULTS
from kit.training import fault_films, fault_network, weights
from kit.training.calibration import stated_prevalence
from kit.training.classifier_run import ClassifierRun
from kit.training.fault_network import QualitySettings, build_network
from kit.training.films import PreparedFilms, prepare_films
from kit.training.network import Network
from kit.training.packaging import Trained, package
from kit.training.partition import partition
from kit.training.precision import dtype_policy
from kit.training.run import Data, split_to_score
from kit.training.text_model import TextModel, open_text_model

_CLIP = "openai/clip-vit-base-patch16"
# A turn, zoom or shift would make or mend a fault. Here `specificity` is that of all the faults.
_ALL: dict[str, Any] = dict.fromkeys(("rotation", "zoom", "shift"), 0) | {
    "flip": False,
    "specificity": 0.93,
    "val_share": 0.1,
}
_FAST = _ALL | {
    "backbone": "densenet_context",
    "size": 160,
    "trim_borders": True,
    "trained_blocks": 1,
    "cached_views": 1,
    "box_weight": 0.3,
    "amount_weight": 1.0,
    "epochs": 4,
    "batch_size": 32,
    "learning_rate": 2e-4,
    "head_rate_factor": 10,
}
PRESETS = {
    "fast": _FAST,
    "shipped": _FAST | {"copies": 22, "held_out_copies": 4, "epochs": 5},
    "paper": _ALL
    | {
        "backbone": "clip_b16",
        "size": 512,
        "text_weights": "google-bert/bert-base-uncased",
        "contrast_weights": _CLIP,
        "train_text": True,
        "projection": 512,
        "gamma": 0,
        "contrast": 0,
        "optimizer": "sgd",
        "learning_rate": 2e-3,
        "epochs": 1000,
        "keep": "val_loss",
    },
    "tiny": _ALL
    | {
        "backbone": "tiny_context",
        "size": 64,
        "text_weights": "random",
        "projection": 32,
        "box_weight": 0.3,
        "held_out_copies": 4,
        "epochs": 10,
        "learning_rate": 3e-3,
        "precision": "float32",
        "phantoms": 120,
        "generated_sentences": 3000,
        "extractor_epochs": 5,
        "extractor_width": 32,
        "aligner_epochs": 4,
    },
}


class QualityRun(ClassifierRun[QualitySettings]):
    usual_labels = FAULTS
    network = staticmethod(build_network)
    objective = staticmethod(fault_network.build_objective)

    @classmethod
    def build_model(cls, settings: QualitySettings) -> keras.Model:
        faults = _faults(settings, _knowledge(settings))
        network = _starting_network(settings, faults)
        network.freeze(settings.trained_blocks)
        return network.probability_model()

    def load(self, data: Data, where: Sequence[str]) -> Studies:
        settings = self.settings
        faults = _faults(settings, _knowledge(settings))
        studies = load_films(data, faults, where, settings.uncertain, settings.labels_from)
        stop_on_leaks(studies.usable())
        return studies

    def open_sources(self) -> list[str]:
        self.knowledge = _knowledge(self.settings)
        self.faults = _faults(self.settings, self.knowledge)
        text = _text_model(self.settings, [])
        sources = [text.origin.sha256 if text else "", fingerprint(self.knowledge.model_dump())]
        return [*super().open_sources(), *sources]

    def build(self, cache: Path) -> None:
        studies, listed, films = self.prepare()
        fitted_on = studies.in_split("train", "val")
        prevalence = stated_prevalence(self.settings.prevalence, fitted_on, listed)
        network = self.starting_network(studies)
        self.fit("contrast", self.stage(network, studies, films, cache), self.settings)
        bundle = package(self.trained(network), studies, films, prevalence, self.folder.bundle)
        describe(bundle.folder, self._with_knowledge(bundle.manifest))
        checker = QualityChecker(bundle.folder)
        figures = evaluate_faults(checker, listed, split_to_score(studies), self.folder.path)
        record_in_bundle(checker.bundle, figures)

    def _with_knowledge(self, manifest: Manifest) -> Manifest:
        """Adds the advice. The extractor's settings stay only if it gave any labels."""
        faults = {
            label: self.knowledge.faults[label].model_dump(include={"advice", "posture"})
            for label in manifest.labels
        }
        read_reports = self.given and (self.given.table[LABELS_FROM] == REPORTS).any()
        unused = () if read_reports else TripletSettings.model_fields
        settings = {name: value for name, value in manifest.settings.items() if name not in unused}
        return manifest.model_copy(update={"details": {"faults": faults}, "settings": settings})

    def prepare(self) -> tuple[Studies, Studies, PreparedFilms]:
        settings, folder = self.settings, self.folder
        given = self.given or fault_films.phantoms(folder, settings, self.faults)
        originals = survey(given)
        log_left_out(originals.left_out_counts())
        originals = fault_films.with_labels_to_come(originals, self, self.knowledge)
        originals = partition(originals, settings, tuple(self.faults))
        self.record_split(originals)
        listed = fault_films.with_simulated(originals, folder, settings)
        listed, films = prepare_films(listed, settings.preprocessing(), folder.cache / "films")
        return listed.usable(), listed, films

    def starting_network(self, studies: Studies) -> Network:
        keras.utils.set_random_seed(self.settings.seed)
        with dtype_policy(self.settings.precision):
            return _starting_network(self.settings, studies.labels)

    def trained(self, network: Network) -> Trained:
        trained = super().trained(network)
        if self.settings.contrast_with != "none":
            fault_network.store_triplets(network, trained.network)
        return trained


def _knowledge(settings: QualitySettings) -> Knowledge:
    return read_knowledge(settings.knowledge or KNOWLEDGE)


def _faults(settings: QualitySettings, knowledge: Knowledge) -> list[str]:
    if unknown := [label for label in settings.labels if label not in knowledge.faults]:
        raise KitError(f"labels names {unknown[0]!r}, which the knowledge file does not have")
    return settings.labels or knowledge.labels


def _text_model(settings: QualitySettings, sentences: list[str]) -> TextModel | None:
    if settings.contrast_with == "none":
        return None
    return open_text_model(settings.contrast_weights or settings.text_weights, sentences)


def _starting_network(settings: QualitySettings, labels: list[str]) -> Network:
    faults = [_knowledge(settings).faults[label] for label in labels]
    sentences = [" ".join(f.triplet) for f in faults] + [" ".join(f.opposite) for f in faults]
    text = _text_model(settings, sentences)
    triplets = fault_network.text_tower(settings, text, sentences) if text else None
    network = build_network(settings, len(labels), triplets)
    origin, start = weights.locate_start(settings)
    weights.load_start(network, settings.backbone, labels, origin, start)
    if text and text.spec.clip and text.folder and start:
        fault_network.load_clip_projections(network, start, text.folder)
    return network


SYSTEM = QualityRun.as_system("quality", QualitySettings, PRESETS)
