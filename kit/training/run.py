"""One training run, from the user's data to a scored bundle."""

import json
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras
import pandas as pd

from kit.datasets.loading import load_for_model, log_left_out
from kit.datasets.phantoms import write_phantoms
from kit.datasets.split_file import unreadable_in, write_split
from kit.datasets.splits import stop_on_leaks
from kit.datasets.studies import Studies
from kit.datasets.tables import write_table
from kit.errors import KitError
from kit.files import PathLike, fingerprint
from kit.labels import snake_case
from kit.networks.backbones import find_backbone
from kit.scoring import plots
from kit.scoring.evaluation import METRICS_FILE, evaluate_studies, record_in_bundle
from kit.serving.bundle import MAIN_GRAPH
from kit.serving.classifier import Classifier
from kit.systems import find_system
from kit.training import weights
from kit.training.calibration import stated_prevalence
from kit.training.films import PreparedFilms, prepare_films
from kit.training.fit import fit, sweep_learning_rate
from kit.training.learner import Learner
from kit.training.packaging import Trained, package
from kit.training.partition import partition
from kit.training.pipeline import Pipeline
from kit.training.precision import dtype_policy
from kit.training.run_folder import RUNS, RunFolder, data_fingerprint
from kit.training.stage import Network
from kit.training.teachers import Distiller, open_teachers

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunResult:
    folder: Path
    history: pd.DataFrame
    metrics: dict[str, Any]
    unreadable: int


class Run:
    def __init__(
        self,
        system: str,
        data: PathLike | Sequence[PathLike],
        preset: str,
        changes: Mapping[str, Any] | None,
        out: PathLike | None,
        where: Sequence[str],
        runs: Path = RUNS,
    ) -> None:
        self.system, self.preset = find_system(system), preset
        self.settings = self.system.configure(preset, changes)
        find_backbone(self.settings.backbone)
        self.given = self._load(data, where) if data else None
        if self.given is None:
            if not self.settings.epochs:
                raise KitError("with epochs=0 the weights are only calibrated, which needs --data")
            log.warning("No --data: training on synthetic phantoms, which are not real films.")
        self.origin, self.start = weights.locate_start(self.settings)
        self.teachers = open_teachers(self.settings, self.system.exclusive)
        self.teacher_origins = [
            weights.bundle_origin(teacher.bundle, teacher.manifest.graphs[MAIN_GRAPH].file)
            for teacher in self.teachers
        ]
        identity = fingerprint(
            system,
            self.settings.without_paths(),
            [origin.sha256 for origin in (self.origin, *self.teacher_origins)],
            self.given and data_fingerprint(self.given),
        )
        sources = snake_case(" ".join(self.given.sources[:2])) if self.given else "phantoms"
        name = f"{system}-{preset}-{sources}-{identity[:8]}"
        self.folder = RunFolder(Path(out) if out else runs / name, identity)

    def train(self, overwrite: bool, shared_cache: Path | None = None) -> RunResult:
        path = self.folder.path
        if self.folder.is_finished() and not overwrite:
            log.warning("%s is already finished; pass --overwrite to train it again.", path)
        else:
            self.folder.begin(overwrite)
            self._train(shared_cache or self.folder.cache)
            self.folder.finish()
        history = pd.read_csv(path / "history.csv") if self.settings.epochs else pd.DataFrame()
        metrics = json.loads((path / METRICS_FILE).read_bytes())
        return RunResult(path, history, metrics, unreadable_in(path))

    def sweep(self, overwrite: bool) -> pd.DataFrame:
        if not self.folder.is_finished():
            self.folder.begin(overwrite)
        studies, _, films = self._prepare()
        table = sweep_learning_rate(self._learner(self._network(studies), studies, films, None))
        write_table(table, self.folder.path / "sweep.csv")
        plots.save(plots.sweep(table, self._title(studies)), self.folder.path / "sweep.png")
        self.folder.clear_cache()
        return table

    def _train(self, cache: Path) -> None:
        path = self.folder.path
        studies, listed, films = self._prepare()
        fitted_on = studies.in_split("train", "val")
        prevalence = stated_prevalence(self.settings.prevalence, fitted_on, listed)
        network = self._network(studies)
        if self.settings.epochs:
            history = fit(
                self._learner(network, studies, films, cache),
                self.settings,
                self.folder.checkpoints,
            )
            write_table(history, path / "history.csv")
            plots.save(plots.history(history, self._title(studies)), path / "history.png")
        trained = Trained(
            self.system, self.preset, self.settings, self.origin, self.teacher_origins, network
        )
        bundle = package(trained, studies, films, prevalence, self.folder.bundle)
        split = "test" if len(studies.in_split("test")) else "val"
        if split == "val":
            log.warning("The data has no test split: scoring val, which the model was tuned to.")
        record_in_bundle(bundle, evaluate_studies(Classifier(bundle.folder), listed, split, path))

    def _load(self, data: PathLike | Sequence[PathLike], where: Sequence[str]) -> Studies:
        exclusive, settings = self.system.exclusive, self.settings
        studies = load_for_model(data, exclusive, settings.labels, where, settings.uncertain)
        stop_on_leaks(studies.usable())
        return self.system.select_rows(settings, studies)

    def _prepare(self) -> tuple[Studies, Studies, PreparedFilms]:
        """The usable studies with their split; all the listed rows; the usable ones' films."""
        settings, path = self.settings, self.folder.path
        listed = self.given or write_phantoms(
            path / "phantoms",
            settings.labels or self.system.usual_labels,
            self.system.exclusive,
            settings.phantoms,
            settings.seed,
        )
        listed, films = prepare_films(listed, settings.preprocessing(), self.folder.cache / "films")
        log_left_out(listed.left_out_counts())
        listed = partition(listed, settings, self.system.usual_labels)
        studies = listed.usable()
        write_split(listed, path)
        counts = ", ".join(
            f"{n} {split}" for split, n in studies.table["split"].value_counts().items()
        )
        log.info("%s: %s films; labels %s", path, counts, ", ".join(studies.labels))
        return studies, listed, films

    def _network(self, studies: Studies) -> Network:
        keras.utils.set_random_seed(self.settings.seed)
        with dtype_policy(self.settings.precision):
            network = self.system.network(self.settings, len(studies.labels))
        weights.load_start(network, self.settings.backbone, studies.labels, self.origin, self.start)
        return network

    def _learner(
        self, network: Network, studies: Studies, films: PreparedFilms, cache: Path | None
    ) -> Learner:
        objective = self.system.objective(self.settings, studies, network)
        distiller = None
        if self.teachers:
            distiller = Distiller(
                self.teachers, studies.in_split("train"), self.settings.teacher_weight
            )
        pipeline = Pipeline(films, objective, self.settings, studies.rows_in("val"), distiller)
        with dtype_policy(self.settings.precision):  # Keras scales the loss if this is float16.
            return Learner(network, pipeline, self.settings, cache)

    def _title(self, studies: Studies) -> str:
        return f"{self.system.name} on {', '.join(studies.sources)}"
