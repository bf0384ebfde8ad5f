"""Fit a gate to a chexnet's feature map, and add it to that bundle.

python tools/fit_gate.py RUN --data FRONTAL_FILMS --body-parts TABLE
"""

from pathlib import Path
from typing import Annotated

import cv2
import numpy as np
import pandas as pd
import safetensors.numpy
import typer
from sklearn.linear_model import LogisticRegression

from kit import cli
from kit.datasets.loading import load_studies
from kit.datasets.studies import Studies
from kit.imaging.film import Film
from kit.imaging.preprocess import resize
from kit.imaging.reader import read_film
from kit.parallel import ordered_map, progress
from kit.serving.bundle import write_bundle
from kit.serving.classifier import Classifier
from kit.serving.gate import GATE_FILE, KINDS, describe, judge

_SIDE, _DIRECTIONS = 256, 128
_FRONTAL = "frontal_chest"
_REFUSED, _PASSED = (
    0.015,
    0.005,
)  # Of frontal chests, and of the others: the threshold lies between.
# A very ill chest is far from the usual one too, and refusing it is the worse mistake.
_DISTANCE_WEIGHT, _TOWARDS_OTHERS = 5, 0.75
_MIRRORED = "mirrored"  # It is upright too.
_FALSE_MIRRORS = 0.015  # Of the frontal chests.


def _tilted(film: np.ndarray, degrees: float) -> np.ndarray:
    turn = cv2.getRotationMatrix2D((_SIDE / 2, _SIDE / 2), degrees, 1)
    return cv2.warpAffine(film, turn, (_SIDE, _SIDE))


def _badly_taken(film: np.ndarray, random: np.random.Generator) -> np.ndarray:
    film = _tilted(film, random.uniform(-18, 18) * random.integers(2))
    cuts = random.uniform(0, (0.35, 0.45, 0.22, 0.22)) * (random.random(4) < 0.4) * _SIDE
    top, bottom, left, right = cuts.astype(int)
    film = film[top : _SIDE - bottom, left : _SIDE - right]
    return cv2.blur(film, tuple(random.integers(1, 12, 2))) if random.random() < 0.25 else film


def _like_a_lateral(film: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Both halves laid over each other: one lung field, with the spine along its edge."""
    columns = slice(int(random.uniform(0, 0.12) * _SIDE), int(random.uniform(0.5, 0.62) * _SIDE))
    share = random.random()
    field = (share * film[:, columns] + (1 - share) * film[:, ::-1][:, columns]).astype(np.uint8)
    field = resize(np.pad(field, ((0, 0), tuple(random.integers(0, 30, 2)))), _SIDE, _SIDE)
    return _tilted(field, random.uniform(-15, 15))[:, :: random.choice((-1, 1))]


def _examples(film: np.ndarray, number: int) -> list[tuple[str, np.ndarray]]:
    """The film, in turn a badly taken one or a near miss, and for half a mirror image."""
    random, square = np.random.default_rng(number), resize(film, _SIDE, _SIDE)
    others = (
        ("upright", _badly_taken(square, random)),
        ("turned", np.rot90(film, int(random.integers(1, 4)))),
        ("lateral", _like_a_lateral(square, random)),
        ("upright", _badly_taken(square, random)),
        ("negative", 255 - film),
    )
    mirrored = _badly_taken(square, random) if number % 6 == 0 else film
    both = [("upright", film), others[number % len(others)]]
    return both + [(_MIRRORED, mirrored[:, ::-1])] * (number % 2 == 0)


def fit_gate(
    model: cli.Model,
    data: cli.Data,
    body_parts: Annotated[
        Path, typer.Option(help=f"Films labelled {_FRONTAL} or otherwise. They set the threshold.")
    ],
) -> None:
    encoder, studies = Classifier(model), load_studies(data).usable()

    def described(pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        grid = encoder.read(Film(np.ascontiguousarray(pixels))).feature_map
        assert grid is not None
        return describe(grid)

    def examples(item: tuple[int, str]) -> list[tuple[str, np.ndarray, np.ndarray]]:
        made = _examples(read_film(item[1]).pixels, item[0])
        return [(kind, *described(pixels)) for kind, pixels in made]

    paths = studies.in_split("train").table["path"].drop_duplicates()
    each = progress(ordered_map(examples, enumerate(paths)), "Encoding", len(paths))
    names, whole, ninths = map(np.array, zip(*(e for made in each for e in made), strict=True))
    kinds = np.array([0 if name == _MIRRORED else KINDS.index(name) for name in names])
    upright = whole[kinds == 0]
    variances, directions = np.linalg.eigh(np.cov(upright.T))
    linear = LogisticRegression(C=0.01, max_iter=300).fit(ninths, kinds)
    mirror = LogisticRegression(C=0.1, max_iter=300)
    mirror.fit(ninths[kinds == 0], names[kinds == 0] == _MIRRORED)
    fitted = {
        "distance_weight": np.array([_DISTANCE_WEIGHT]),
        "mirror_weights": mirror.coef_[0],
        "mean": upright.mean(axis=0),
        "directions": directions.T[-_DIRECTIONS:],
        "variances": np.r_[variances[-_DIRECTIONS:], variances[:-_DIRECTIONS].mean()],
        "kind_weights": linear.coef_,
        "kind_biases": linear.intercept_,
    }

    def scores(films: Studies) -> np.ndarray:
        """The gate's, and the mirror's."""
        each = ordered_map(lambda path: described(read_film(path).pixels), films.table["path"])
        return np.array([(judge(fitted, *e)[0], fitted["mirror_weights"] @ e[1]) for e in each]).T

    parts = load_studies(body_parts).usable().in_split("val")
    (doubts, leans), is_frontal = scores(parts), parts.targets[_FRONTAL].to_numpy() == 1
    ends = np.quantile(doubts[is_frontal], 1 - _REFUSED), np.quantile(doubts[~is_frontal], _PASSED)
    fitted["threshold"] = np.interp([_TOWARDS_OTHERS], (0, 1), ends)
    fitted["mirror_threshold"] = np.quantile(leans[is_frontal], [1 - _FALSE_MIRRORS])
    is_read = pd.Series(doubts <= fitted["threshold"], parts.targets.idxmax(axis=1))
    print(f"Read, of val's body parts:\n{is_read.groupby(level=0).agg(['sum', 'size'])}")
    tensors = {name: np.ascontiguousarray(array, np.float32) for name, array in fitted.items()}
    details = encoder.manifest.details | {"gate_sources": studies.sources}
    write_bundle(
        encoder.bundle.folder,
        encoder.manifest.model_copy(update={"details": details}),
        encoder.bundle.files() | {GATE_FILE: safetensors.numpy.save(tensors)},
    )


if __name__ == "__main__":
    cli.run(fit_gate)
