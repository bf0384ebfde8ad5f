"""Films → a folder of simulated copies, with their table and a contact sheet for every fault."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image, ImageOps

from kit.datasets.credits import simulated_from
from kit.datasets.studies import UNCERTAIN, Studies
from kit.datasets.tables import write_table
from kit.errors import KitError
from kit.files import replacing
from kit.imaging.reader import read_film
from kit.parallel import ordered_map, progress
from kit.systems.quality.simulation.chest import find_chest
from kit.systems.quality.simulation.simulator import FAULTS, add_faults, draw_faults, vary

log = logging.getLogger(__name__)


TABLE_FILE, SHEETS_FOLDER = "labels.csv", "sheets"
DETAILS = ["amounts", "boxes"]  # Columns that are returned, and not written.

_MORE_IF_FAULTY = 3  # Real faults are rare.
_SHEET_COLUMNS, _SHEET_ROWS, _TILE = 6, 4, 256


def write_simulated(
    studies: Studies, copies: Mapping[str, int], folder: Path, side: int, seed: int
) -> pd.DataFrame:
    """`studies` are readable films with a split; `copies` says how many each split's films get."""
    patients, originals = studies.patients(), studies.table.to_dict("records")

    def write_copies(row: int) -> list[dict[str, Any]]:
        original = originals[row]
        chest = find_chest(read_film(original["path"]).pixels, side)
        if chest is None:
            return []
        rows = []
        for copy in range(copies[original["split"]]):
            random = np.random.default_rng([seed, row, copy])
            pixels, labels, amounts, boxes = add_faults(
                chest, draw_faults(random), random, original["view"] == "AP"
            )
            path = f"films/{row}_{copy}.jpg"
            _save(pixels, partial / path, random)
            rows.append(
                {
                    "path": path,
                    "patient_id": original["patient_id"] or f"film_{patients[row]}",
                    "split": original["split"],
                    "view": original["view"],
                    "source": simulated_from(original["source"]),
                    **labels,
                    "amounts": [round(amount, 3) for amount in amounts.values()],
                    "boxes": boxes,
                }
            )
        return rows

    wanted = np.flatnonzero(studies.table["split"].map(copies) > 0).tolist()
    with replacing(folder) as partial:
        (partial / "films").mkdir(parents=True)
        written = list(progress(ordered_map(write_copies, wanted), "Simulating", len(wanted)))
        if not any(written):
            raise KitError("the simulator found two whole lungs in none of the films")
        if passed_over := written.count([]):
            log.warning(
                "Not simulated: %d films in which two whole lungs were not found", passed_over
            )
        table = pd.DataFrame([row for rows in written for row in rows])
        flags = table[list(FAULTS)].fillna(UNCERTAIN).astype(int)
        write_table(table.drop(columns=DETAILS).assign(**flags), partial / TABLE_FILE)
        _write_sheets(table.sample(frac=1, random_state=seed), partial)
    return table


def write_varied(studies: Studies, copies: int, folder: Path, side: int, seed: int) -> Studies:
    """Copies of labelled films, which keep their labels. Those already in `folder` stand."""
    counts = copies * np.where((studies.targets == 1).any(axis=1), _MORE_IF_FAULTY, 1)
    rows, originals = np.repeat(np.arange(len(studies)), counts), studies.table["path"].tolist()
    names = [f"{row}_{copy}.jpg" for row, count in enumerate(counts) for copy in range(count)]

    def write_copies(row: int) -> None:
        pixels = read_film(originals[row]).pixels
        for copy in range(counts[row]):
            random = np.random.default_rng([seed, row, copy])
            _save(vary(pixels, side, random), partial / f"{row}_{copy}.jpg", random)

    if not folder.exists():
        with replacing(folder) as partial:
            partial.mkdir(parents=True)
            list(progress(ordered_map(write_copies, range(len(studies))), "Varying", len(studies)))
    table = studies.table.iloc[rows].assign(path=[str(folder / name) for name in names])
    table = table.assign(source=table["source"].map(simulated_from), boxes=[()] * len(rows))
    return Studies.of(table, studies.targets.iloc[rows])


def _save(pixels: np.ndarray, path: Path, random: np.random.Generator) -> None:
    Image.fromarray(pixels).save(path, quality=int(random.integers(80, 98)))


def _write_sheets(table: pd.DataFrame, folder: Path) -> None:
    present = table[list(FAULTS)] == 1
    (folder / SHEETS_FOLDER).mkdir()
    for name, chosen in {**present, "sound": ~present.any(axis=1)}.items():
        sheet = Image.new("L", (_SHEET_COLUMNS * _TILE, _SHEET_ROWS * _TILE), 128)
        for place, path in enumerate(table["path"][chosen][: _SHEET_COLUMNS * _SHEET_ROWS]):
            with Image.open(folder / path) as film:
                tile = ImageOps.contain(film, (_TILE - 4, _TILE - 4))
            sheet.paste(tile, (place % _SHEET_COLUMNS * _TILE, place // _SHEET_COLUMNS * _TILE))
        sheet.save(folder / SHEETS_FOLDER / f"{name}.jpg")
