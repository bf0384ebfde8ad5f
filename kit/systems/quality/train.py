"""Labels the films, from their reports or by simulating faults on copies, and fits the contrast."""

import json
import logging
from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import keras
import numpy as np
import pandas as pd

from kit.datasets.loading import read_layout
from kit.datasets.phantoms import write_phantoms
from kit.datasets.scan import scan
from kit.datasets.studies import UNCERTAIN, Box, Studies
from kit.datasets.tables import write_table
from kit.errors import KitError
from kit.files import fingerprint, write_text
from kit.imaging.preprocess import Region
from kit.labels import FINDINGS
from kit.scoring.metrics import Metrics
from kit.serving.bundle import Bundle
from kit.serving.quality import QualityChecker
from kit.systems.quality import model
from kit.systems.quality.data import LABELS_FROM, REPORTS, SIMULATOR, load_films
from kit.systems.quality.evaluate import evaluate_faults, fit_fault_points
from kit.systems.quality.presets import PRESETS, QualitySettings, TripletSettings
from kit.systems.quality.simulation.posture import WARPS
from kit.systems.quality.simulation.simulator import FAULTS
from kit.systems.quality.simulation.writing import (
    DETAILS,
    TABLE_FILE,
    write_simulated,
    write_varied,
)
from kit.systems.quality.triplets.labelling import label_reports
from kit.training.bundling import Contents
from kit.training.classifier import ClassifierRun
from kit.training.losses import findings_objective
from kit.training.network import Network, Objective
from kit.training.pipeline import prepare_films
from kit.training.run import UNUSED, Data
from kit.training.stage import Stage

log = logging.getLogger(__name__)

SIMULATED_FOLDER, VARIED_FOLDER = "simulated", "varied"
_LEAST_SIDE = 256


def faults_objective(settings: QualitySettings, studies: Studies, network: Network) -> Objective:
    plain = findings_objective(settings, studies, network)
    if not settings.amount_weight or "amounts" not in studies.table:
        return plain
    unknown = [np.nan] * len(WARPS)
    amounts = np.array([film or unknown for film in studies.table["amounts"]], np.float32)
    return replace(
        plain,
        losses={**plain.losses, model.AMOUNTS: model.MaskedHuber()},
        loss_weights={**plain.loss_weights, model.AMOUNTS: settings.amount_weight},
        targets=lambda row, warp: plain.targets(row, warp) | {model.AMOUNTS: amounts[row]},
    )


class QualityRun(ClassifierRun[QualitySettings]):
    name, settings_type, presets = "quality", QualitySettings, PRESETS
    stage_names, default_labels = ("contrast",), FAULTS
    stack_layers = staticmethod(model.stack_layers)
    objective = staticmethod(faults_objective)
    fit_points = staticmethod(fit_fault_points)

    @classmethod
    def build_model(cls, settings: QualitySettings) -> keras.Model:
        return model.starting_network(settings, model.faults_of(settings)).probability_model()

    def load(self, data: Data, where: Sequence[str]) -> Studies:
        settings, faults = self.settings, model.faults_of(self.settings)
        return load_films(data, faults, where, settings.uncertain, settings.labels_from)

    def phantoms(self, folder: Path) -> Studies:
        settings = self.settings
        drawn = write_phantoms(folder, FINDINGS[:2], False, settings.phantoms, settings.seed)
        return drawn.with_labels(model.faults_of(settings)).assign(**{LABELS_FROM: SIMULATOR})

    def open_sources(self) -> list[str]:
        self.knowledge, text = model.knowledge_of(self.settings), model.text_model_of(self.settings)
        self.default_labels = tuple(model.faults_of(self.settings))
        # `repeat` is newer than some users' runs, so it names a run only if their own file has it.
        is_own = self.settings.knowledge and any(f.repeat for f in self.knowledge.faults.values())
        known = self.knowledge.model_dump(
            exclude={} if is_own else {"faults": {"__all__": {"repeat"}}}
        )
        sources = [text.origin.sha256 if text else "", fingerprint(known)]
        return [*super().open_sources(), *sources]

    def stages(self) -> Iterator[Stage]:
        labelled = yield from self._with_labels_to_come(scan(self.studies()))
        self.originals = self.with_learnable_labels(self.split(labelled))
        self.record_split(self.originals)
        listed = _with_varied(_with_simulated(self.originals, self), self)
        self.listed, self.films = prepare_films(listed, self.preprocessing, self.cache / "films")
        yield self.image_stage()

    def starting_network(self, studies: Studies) -> Network:
        return model.starting_network(self.settings, studies.labels, self.start)

    def trained_weights(self) -> dict[str, Any]:
        trained = super().trained_weights()
        if self.settings.contrast_with != "none":
            trained[f"{model.TRIPLETS}/0"] = model.triplet_vectors(self.network)
        return trained

    def export(self) -> Contents:
        """Adds the advice. The extractor's settings stay only if it gave any labels."""
        contents = super().export()
        faults = {
            label: self.knowledge.faults[label].model_dump(include={"advice", "posture", "repeat"})
            for label in self.labels
        }
        unused = () if _rows(self.originals, REPORTS).any() else TripletSettings.model_fields
        settings = {name: value for name, value in contents.settings.items() if name not in unused}
        originals = self.originals.usable()
        return replace(contents, details={"faults": faults}, settings=settings, originals=originals)

    def evaluate(self, bundle: Bundle, split: str, out: Path | None) -> Metrics:
        return evaluate_faults(QualityChecker(bundle.folder), self.listed, split, out, self.where)

    def _with_labels_to_come(self, studies: Studies) -> Generator[Stage, None, Studies]:
        """Reads the reports. A film for the simulator gets zeros for the faults that it makes."""
        targets, settings = studies.targets.copy(), self.settings
        targets.loc[_rows(studies, SIMULATOR), targets.columns.isin(FAULTS)] = 0
        if (rows := _rows(studies, REPORTS)).any():
            log.info("Taking the faults of %d films from their reports.", rows.sum())
            films = studies.table[rows]
            reports = films["report"].tolist()
            found, scores = yield from label_reports(
                reports, self.knowledge, settings, settings.seed
            )
            found = found.set_axis(films.index)[studies.labels]
            if not found.any(axis=None):
                log.warning("No report has a fault; consider --set labels_from=simulator.")
            targets.loc[rows] = found.astype(np.float32)
            write_table(films[["path"]].join(found), self.folder.path / "report_labels.csv")
            write_text(self.folder.path / "triplets.json", json.dumps(scores, indent=1))
        return replace(studies, targets=targets)


def _with_simulated(studies: Studies, run: QualityRun) -> Studies:
    """Simulated copies take the place of the films that have no labels of their own."""
    rows, settings = _rows(studies, SIMULATOR), run.settings
    if not rows.any():
        return studies
    log.info("%d films have no fault labels: simulating faults on copies of them.", rows.sum())
    path, details = run.folder.path / SIMULATED_FOLDER, run.cache / "simulated.json"
    if not details.exists():
        held_out = dict.fromkeys(("val", "test"), settings.held_out_copies)
        copies = {"train": settings.copies, UNUSED: 0, **held_out}
        side = max(_LEAST_SIDE, settings.size)
        table = write_simulated(studies.select(rows), copies, path, side, settings.seed)
        write_text(details, json.dumps([table[name].tolist() for name in DETAILS]))
    amounts, boxes = json.loads(details.read_bytes())
    boxes = [tuple(Box(label, Region(*edges)) for label, edges in film) for film in boxes]
    simulated = read_layout(path / TABLE_FILE).with_labels(studies.labels)
    simulated = simulated.assign(amounts=amounts, boxes=boxes)
    kept = studies.select(~rows).assign(amounts=None)
    targets = pd.concat([kept.targets, simulated.targets.replace(UNCERTAIN, np.nan)])
    pooled = Studies.of(pd.concat([kept.table, simulated.table], join="inner"), targets)
    if missing := {"train", "val"} - set(pooled.usable().table["split"]):
        raise KitError(f"the simulator found two whole lungs in no {missing.pop()} film")
    return pooled


def _with_varied(studies: Studies, run: QualityRun) -> Studies:
    """The frozen layers see each file once, so the few labelled films need copies to count."""
    originals, settings = run.originals.usable().in_split("train"), run.settings
    labelled = originals.select(originals.table[LABELS_FROM] != SIMULATOR)
    if not (settings.labelled_copies and len(labelled)):
        return studies
    folder, side = run.cache / VARIED_FOLDER, max(_LEAST_SIDE, settings.size)
    varied = write_varied(labelled, settings.labelled_copies, folder, side, settings.seed)
    table = pd.concat([studies.table, varied.assign(amounts=None).table], join="inner")
    return Studies.of(table, pd.concat([studies.targets, varied.targets]))


def _rows(studies: Studies, labels_from: str) -> pd.Series:
    return (studies.table[LABELS_FROM] == labels_from) & (studies.table["left_out"] == "")


SYSTEM = QualityRun
