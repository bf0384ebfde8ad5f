"""The training films, decoded and preprocessed once and kept on disk."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import compress
from pathlib import Path

import numpy as np

from kit.datasets.studies import Studies
from kit.datasets.survey import survey
from kit.errors import KitError
from kit.imaging.film import Film
from kit.imaging.preprocess import Preprocessing, Region, prepare, to_input
from kit.training.array_file import ArrayFile


@dataclass(frozen=True)
class PreparedFilms:
    """Indexed by row of the usable studies."""

    file: ArrayFile
    positions: np.ndarray
    regions: list[Region]

    def read(self, rows: Iterable[int]) -> np.ndarray:
        return self.file.read(self.positions[list(rows)])

    def select(self, kept: np.ndarray) -> "PreparedFilms":
        return PreparedFilms(self.file, self.positions[kept], list(compress(self.regions, kept)))

    def inputs(self, rows: np.ndarray, batch_size: int) -> Iterator[np.ndarray]:
        for start in range(0, len(rows), batch_size):
            yield to_input(self.read(rows[start : start + batch_size]))


def prepare_films(
    studies: Studies, steps: Preprocessing, path: Path
) -> tuple[Studies, PreparedFilms]:
    """Survey the studies, and store each readable film as the network will see it."""
    file = ArrayFile(path, (steps.size, steps.size), np.uint8)
    position_of = np.cumsum(studies.table["left_out"].to_numpy() == "") - 1
    count = int((studies.table["left_out"] == "").sum())
    if file.share_of_free_disk(count) > 1:
        raise KitError(
            f"the prepared films need {count * file.item_bytes / 1e9:.2g} GB in {path.parent}; "
            "make room, or choose an --out on another disk"
        )
    regions: dict[int, Region] = {}

    def keep(row: int, film: Film) -> None:
        square, regions[row] = prepare(film.pixels, steps)
        file.write(position_of[row], square)

    surveyed = survey(studies, keep, steps.least_side)
    rows = sorted(regions)
    return surveyed, PreparedFilms(file, position_of[rows], [regions[row] for row in rows])
