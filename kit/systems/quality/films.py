"""Gives quality's films their labels: from their reports, or by simulating faults on copies."""

import json
import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from kit.datasets.fault_data import LABELS_FROM, REPORTS, SIMULATOR
from kit.datasets.loading import read_layout
from kit.datasets.phantoms import write_phantoms
from kit.datasets.studies import UNCERTAIN, Box, Studies
from kit.datasets.tables import write_table
from kit.errors import KitError
from kit.files import write_text
from kit.imaging.preprocess import Region
from kit.labels import FINDINGS
from kit.quality.knowledge import Knowledge
from kit.quality.labelling import label_reports
from kit.simulation.simulator import FAULTS
from kit.simulation.writing import DETAILS, TABLE_FILE, write_simulated
from kit.systems.quality.settings import QualitySettings
from kit.training.partition import UNUSED
from kit.training.run import Run
from kit.training.run_folder import RunFolder

log = logging.getLogger(__name__)

SIMULATED_FOLDER = "simulated"

_LEAST_SIDE = 256


def phantoms(folder: RunFolder, settings: QualitySettings, faults: Sequence[str]) -> Studies:
    path = folder.path / "phantoms"
    drawn = write_phantoms(path, FINDINGS[:2], False, settings.phantoms, settings.seed)
    return drawn.with_labels(faults).assign(**{LABELS_FROM: SIMULATOR})


def with_labels_to_come(
    studies: Studies, run: Run[QualitySettings], knowledge: Knowledge
) -> Studies:
    """Reads the reports. A film for the simulator gets zeros for the faults that it can make."""
    truth = studies.truth.copy()
    truth.loc[_rows(studies, SIMULATOR), truth.columns.isin(FAULTS)] = 0
    if (rows := _rows(studies, REPORTS)).any():
        log.info("Taking the faults of %d films from their reports.", rows.sum())
        films, settings = studies.table[rows], run.settings
        reports = films["report"].tolist()
        found, scores = label_reports(reports, knowledge, settings, run.fit, settings.seed)
        found = found.set_axis(films.index)[studies.labels]
        if not found.any(axis=None):
            log.warning("No fault was found in any report; consider --set labels_from=simulator.")
        truth.loc[rows] = found.astype(np.float32)
        write_table(films[["path"]].join(found), run.folder.path / "report_labels.csv")
        write_text(run.folder.path / "triplets.json", json.dumps(scores, indent=1))
    return replace(studies, truth=truth)


def with_simulated(studies: Studies, folder: RunFolder, settings: QualitySettings) -> Studies:
    """Simulated copies take the place of the films that have no labels of their own."""
    rows = _rows(studies, SIMULATOR)
    if not rows.any():
        return studies
    log.info("%d films have no fault labels: simulating faults on copies of them.", rows.sum())
    path, details = folder.path / SIMULATED_FOLDER, folder.cache / "simulated.json"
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
    truth = pd.concat([kept.truth, simulated.truth.replace(UNCERTAIN, np.nan)])
    pooled = Studies.of(pd.concat([kept.table, simulated.table], join="inner"), truth)
    if missing := {"train", "val"} - set(pooled.usable().table["split"]):
        raise KitError(f"the simulator found two whole lungs in no {missing.pop()} film")
    return pooled


def _rows(studies: Studies, labels_from: str) -> pd.Series:
    return (studies.table[LABELS_FROM] == labels_from) & (studies.table["left_out"] == "")
