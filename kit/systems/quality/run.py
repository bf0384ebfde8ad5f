"""Labels the films, fits the contrast, and bundles it with its advice."""

from collections.abc import Sequence
from pathlib import Path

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
from kit.systems.quality import films as fault_films
from kit.systems.quality import networks
from kit.systems.quality.networks import build_network
from kit.systems.quality.settings import QualitySettings
from kit.training import weights
from kit.training.calibration import stated_prevalence
from kit.training.classifier_run import ClassifierRun
from kit.training.films import PreparedFilms, prepare_films
from kit.training.network import Network
from kit.training.packaging import Trained, package
from kit.training.partition import partition
from kit.training.precision import dtype_policy
from kit.training.run import Data, split_to_score
from kit.training.text_model import TextModel, open_text_model


class QualityRun(ClassifierRun[QualitySettings]):
    usual_labels = FAULTS
    network = staticmethod(build_network)
    objective = staticmethod(networks.build_objective)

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
            networks.store_triplets(network, trained.network)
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
    triplets = networks.text_tower(settings, text, sentences) if text else None
    network = build_network(settings, len(labels), triplets)
    origin, start = weights.locate_start(settings)
    weights.load_start(network, settings.backbone, labels, origin, start)
    if text and text.spec.clip and text.folder and start:
        networks.load_clip_projections(network, start, text.folder)
    return network
