"""The run of a system that is one image network."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Generic, TypeVar

import keras

from kit.datasets.studies import Studies
from kit.imaging.preprocess import Preprocessing
from kit.networks.backbones import find_backbone
from kit.networks.layers import named_weights
from kit.scoring.calibration import fit_operating_points, stated_prevalence
from kit.scoring.evaluation import evaluate_studies
from kit.scoring.metrics import Metrics
from kit.serving.bundle import WEIGHTS_FILE, Bundle
from kit.serving.classifier import Classifier
from kit.serving.decisions import OperatingPoint
from kit.training import weights
from kit.training.bundling import Contents, export_classifier
from kit.training.losses import findings_objective
from kit.training.network import Network, Objective
from kit.training.optimizers import dtype_policy
from kit.training.pipeline import Pipeline, prepare_films
from kit.training.run import Run
from kit.training.settings import FindingSettings, Settings
from kit.training.stage import Stage
from kit.training.teachers import Distiller, open_teachers

ImageSettings = TypeVar("ImageSettings", bound=Settings)


class ClassifierRun(Run[ImageSettings], Generic[ImageSettings]):
    """A system gives `stack_layers`, and overrides what it does otherwise."""

    stage_names = ("classifier",)
    stack_layers: Callable[[ImageSettings, int], Network]  # Takes the count of labels.
    objective: Callable[..., Objective] = staticmethod(findings_objective)
    fit_points: Callable[..., list[OperatingPoint]] = staticmethod(fit_operating_points)
    scores_abnormality = False

    @classmethod
    def build_model(cls, settings: ImageSettings) -> keras.Model:
        labels = settings.labels or cls.default_labels
        return weights.pretrained(cls.stack_layers, settings, labels).probability_model()

    @classmethod
    def load_model(cls, settings: ImageSettings, bundle: Bundle) -> keras.Model:
        network = cls.stack_layers(settings, len(bundle.manifest.labels))
        weights.restore(network, bundle)
        network.freeze(settings.trained_blocks)
        return network.probability_model(bundle.manifest.operating_points)

    @property
    def preprocessing(self) -> Preprocessing:
        return self.settings.preprocessing()

    def open_sources(self) -> list[str]:
        find_backbone(self.settings.backbone)
        self.start = weights.locate_start(self.settings)
        self.teachers = open_teachers(self.settings, self.multiclass)
        self.parents += [*self.start.bundles, *(teacher.bundle for teacher in self.teachers)]
        return [self.start.origin.sha256, *(teacher.checksum for teacher in self.teachers)]

    def stages(self) -> Iterator[Stage]:
        scanned, self.films = prepare_films(
            self.studies(), self.preprocessing, self.cache / "films"
        )
        listed = self.with_learnable_labels(self.split(scanned))
        further = self.further_targets(listed)
        served = [label for label in listed.labels if label not in further]
        self.listed = listed.with_labels([*served, *further])
        self.record_split(self.listed)
        yield self.image_stage()

    def further_targets(self, studies: Studies) -> list[str]:
        """Those of the labels that are learned, but not served. They come last."""
        named = self.settings.further_targets if isinstance(self.settings, FindingSettings) else []
        further = [label for label in studies.labels if label in named]
        return further if len(further) < len(studies.labels) else []

    def image_stage(self) -> Stage:
        settings, studies, distiller = self.settings, self.listed.usable(), None
        self.prevalence = stated_prevalence(
            settings.prevalence, studies.in_split("train", "val"), self.listed
        )
        keras.utils.set_random_seed(settings.seed)
        with dtype_policy(settings.precision):
            self.network = self.starting_network(studies)
        if self.teachers:
            further = self.further_targets(studies)
            distiller = Distiller(self.teachers, studies, settings.teacher_weight, further)
        objective = self.objective(settings, studies, self.network)
        pipeline = Pipeline(studies, self.films, objective, settings, distiller)
        return pipeline.stage(self.stage_names[0], self.network)

    def starting_network(self, studies: Studies) -> Network:
        return weights.pretrained(self.stack_layers, self.settings, studies.labels, self.start)

    def served_network(self, without: int = 0) -> Network:
        """In float32, whatever it was trained in, and `without` that many of the last labels."""
        with dtype_policy("float32"):
            served = self.stack_layers(self.settings, len(self.listed.labels) - without)
        trained = self.trained_weights()
        if without:
            trained = weights.without_last_labels(trained, served.model(), without)
        weights.assign(served.model(), trained)
        return served

    def trained_weights(self) -> dict[str, keras.Variable]:
        return named_weights(self.network.model())

    def export(self) -> Contents:
        whole, settings = self.served_network(), self.settings
        further = self.further_targets(self.listed)
        network = self.served_network(without=len(further)) if further else whole
        contents = self.export_model(whole.served_model(len(further)), network.auxiliary, further)
        # With `model.fit`, a user may have thawed what the settings freeze.
        if settings.epochs and not self.stage_for_fit:
            network.freeze(settings.trained_blocks)
        stored = weights.to_store(network.model(), without_frozen=self.start.origin.kind == "hub")
        teachers = [teacher.bundle for teacher in self.teachers]
        files = {WEIGHTS_FILE: stored}
        return replace(contents, files=files, origin=self.start.origin, teachers=teachers)

    def export_model(
        self, model: keras.Model, patient: keras.Model | None = None, further: Sequence[str] = ()
    ) -> Contents:
        """Any model that gives `logits` for this run's films and labels, less the `further`."""
        labels = [label for label in self.listed.labels if label not in further]
        data = self.listed.usable().with_labels(labels), self.films, self.prevalence
        return export_classifier(
            model, self.settings, *data, self.fit_points, patient, further, self.scores_abnormality
        )

    def evaluate(self, bundle: Bundle, split: str, out: Path | None) -> Metrics:
        return evaluate_studies(Classifier(bundle.folder), self.listed, split, out, self.where)
