"""The evaluation as one self-contained HTML page. It names no file and no patient."""

from typing import NamedTuple

import numpy as np

from kit.imaging.reader import read_film
from kit.labels import NORMAL, display_name
from kit.rendering import jpeg_uri, render
from kit.scoring import plots
from kit.scoring.scored import Scored
from kit.scoring.subgroups import MIN_FILMS
from kit.scoring.summary import COMMON_POSITIVES, Figures
from kit.serving.manifest import Manifest
from kit.serving.predictor import OK

_MISSES_PER_LABEL = 2
_THUMBNAIL_SIDE = 256


class _Miss(NamedTuple):
    label: str
    probability: float
    row: int  # In the predictions table, not counting its header.
    image: str | None


def evaluation_page(figures: Figures, scored: Scored, manifest: Manifest) -> str:
    names = [display_name(label, len(manifest.labels)) for label in manifest.labels]
    prevalence = [rule.prevalence for rule in manifest.rules]
    return render(
        "evaluation.html",
        m=figures,
        manifest=manifest,
        curves=plots.inline(
            plots.label_curves(scored.truth, scored.probabilities, names, prevalence)
        ),
        misses=_worst_misses(scored),
        common_positives=COMMON_POSITIVES,
        min_films=MIN_FILMS,
    )


def _worst_misses(scored: Scored) -> list[_Miss]:
    """For each label, the positives that got the lowest probability."""
    row_numbers = [number for number, row in enumerate(scored.rows, start=1) if row["status"] == OK]
    probabilities, misses = scored.probabilities, []
    for column, label in enumerate(scored.studies.labels):
        missed = [
            film
            for film in np.flatnonzero(scored.truth[:, column] == 1).tolist()
            if label != NORMAL and not _was_called(scored, film, label)
        ]
        for film in sorted(missed, key=probabilities[:, column].__getitem__)[:_MISSES_PER_LABEL]:
            image = _thumbnail(scored, film, label)
            misses.append(_Miss(label, probabilities[film, column], row_numbers[film], image))
    return misses


def _was_called(scored: Scored, film: int, label: str) -> bool:
    reading = scored.readings[film]
    return reading.most_likely() == label if scored.studies.exclusive else label in reading.findings


def _thumbnail(scored: Scored, row: int, label: str) -> str | None:
    film = read_film(scored.studies.table["path"][row])
    if film.burned_in_text:
        return None
    overlay = scored.readings[row].heat_map(label).overlay(film.pixels, _THUMBNAIL_SIDE)
    return jpeg_uri(overlay)
