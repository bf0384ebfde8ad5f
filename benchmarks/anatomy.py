"""What `kit.evaluate anatomy` does not measure: `python -m benchmarks.anatomy DATA`

For some of the films: the time of one, how far the ratio moves when the picture is changed, and
how often a changed picture that should get no ratio gets one. `--sheet` draws them all.
"""

import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
import typer
from PIL import Image

from benchmarks.edges import KINDS, framed
from kit.datasets.inputs import Input
from kit.datasets.loading import load_studies
from kit.imaging.film import Film
from kit.imaging.preprocess import resize
from kit.imaging.reader import read_film
from kit.serving.anatomy import Anatomy, Segmenter
from kit.serving.predictor import Outcome
from kit.serving.registry import open_predictor

Change = Callable[[np.ndarray], np.ndarray]
_TILE, _COLUMNS = 200, 10


def _scaled(film: np.ndarray, across: float, down: float) -> np.ndarray:
    return resize(film, round(film.shape[1] * across), round(film.shape[0] * down))


_HARMLESS: dict[str, Change] = {
    "black margin": partial(np.pad, pad_width=((30, 80), (100, 10))),
    "half the size": partial(_scaled, across=0.5, down=0.5),
    "four times the size": partial(_scaled, across=4, down=4),
    "squeezed to 0.6 of its width": partial(_scaled, across=0.6, down=1),
    "twice as wide": partial(_scaled, across=2, down=1),
    "gamma 0.5": lambda film: (255 * (film / 255) ** 0.5).astype(np.uint8),
    "mirrored": np.fliplr,
}
_HARMFUL: dict[str, Change] = {
    "a quarter cut off one side": lambda film: film[:, film.shape[1] // 4 :],
    "the lower half cut off": lambda film: film[: len(film) // 2],
    "upside down": np.flipud,
    "sideways": np.rot90,
    "negative": np.invert,
}


def contact_sheet(outcomes: list[Outcome]) -> np.ndarray:
    sheet = np.zeros((-(-len(outcomes) // _COLUMNS) * _TILE, _COLUMNS * _TILE, 3), np.uint8)
    for at, outcome in enumerate(outcomes):
        top, left = (_TILE * position for position in divmod(at, _COLUMNS))
        text = "refused"
        if outcome.film and isinstance(anatomy := outcome.reading, Anatomy):
            tile = anatomy.overlay(outcome.film, _TILE)
            sheet[top : top + tile.shape[0], left : left + tile.shape[1]] = tile
            text = f"{anatomy.ratio:.2f}" if anatomy.ratio else " ".join(anatomy.cause.split()[-2:])
        cv2.putText(sheet, text, (left + 3, top + 15), cv2.FONT_HERSHEY_SIMPLEX, 0.5, (255, 255, 0))
    return sheet


def milliseconds(segmenter: Segmenter, films: list[Film]) -> float:
    """CPU time from a decoded film to its ratio."""
    start = time.process_time()
    for film in films:
        segmenter.read(film)
    return 1000 * (time.process_time() - start) / len(films)


def main(
    data: list[str],
    model: str = "anatomy",
    where: str = "split=test",
    films: int = 100,
    sheet: Path | None = None,
    changes: bool = True,
) -> None:
    cv2.setNumThreads(1)
    random, segmenter = np.random.default_rng(0), open_predictor(model)
    assert isinstance(segmenter, Segmenter)
    paths = random.permutation(load_studies(data, where.split()).table["path"])[:films]
    outcomes = list(segmenter.read_files([Input(path) for path in paths]))
    if sheet:
        Image.fromarray(contact_sheet(outcomes)).save(sheet)
    print(Counter(o.reading.cause or "measured" if o.reading else o.status for o in outcomes))
    gated = sum(
        not (isinstance(o.reading, Anatomy) and o.reading.is_surely_a_chest) for o in outcomes
    )
    print(f"The gate looked at {gated} of {len(outcomes)} films")
    if not changes:
        return
    measured = [outcome for outcome in outcomes if outcome.cells.get("ctr")]
    plain = [read_film(outcome.path).pixels for outcome in measured]
    for side in (256, 1024):
        sized = [Film(resize(film, side, side)) for film in plain]
        print(f"{min(milliseconds(segmenter, sized) for _ in range(3)):.2f} ms a film of {side} px")

    def ratios(change: Change, kind: str = "none", lossy: bool = False) -> np.ndarray:
        pictures = [framed(change(film), kind, random, lossy).content for film in plain]
        read = segmenter.read_files([Input("picture", content=each) for each in pictures])
        return np.array([outcome.cells.get("ctr") for outcome in read], float)

    found = {f"margin: {kind}": ratios(np.asarray, kind) for kind in KINDS}
    found |= {f"JPEG, margin: {kind}": ratios(np.asarray, kind, True) for kind in KINDS}
    found |= {name: ratios(change) for name, change in (_HARMLESS | _HARMFUL).items()}
    moves = pd.DataFrame(found).sub([outcome.cells["ctr"] for outcome in measured], axis=0).abs()
    summary = {"measured": moves.count(), "mean move": moves.mean(), "95%": moves.quantile(0.95)}
    print(f"Of the {len(plain)} that were measured:\n{pd.DataFrame(summary).round(4).to_string()}")


if __name__ == "__main__":
    typer.run(main)
