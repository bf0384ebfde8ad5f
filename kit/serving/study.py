"""The films of one study, taken together."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from kit.datasets.inputs import Input
from kit.errors import RefusedImage, SkippedImage
from kit.imaging.film import LATERAL, Film
from kit.imaging.reader import read_film
from kit.serving.classifier import Classifier
from kit.serving.predictor import LATERAL_VIEW, OK, SKIPPED, Check, Outcome, Reading


@dataclass(frozen=True)
class StudyFilms:
    outcomes: list[Outcome]  # One an input. The `ok` ones are its frontal films.
    second: Reading | None  # A lateral if there is one, or else another frontal.

    @property
    def frontals(self) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if outcome.status == OK]

    @property
    def readings(self) -> list[Reading]:
        return [outcome.reading for outcome in self.frontals if outcome.reading]

    def together(self) -> Reading:
        return strongest_of(self.readings)

    def showing_most(self, label: str) -> int:
        """Which of the frontal films gives the label its highest probability."""
        column = self.readings[0].labels.index(label)
        return int(np.argmax([reading.probabilities[column] for reading in self.readings]))


def strongest_of(readings: Sequence[Reading]) -> Reading:
    """The first film's reading, with each label's highest probability and its call."""
    strongest = list(enumerate(np.argmax([reading.probabilities for reading in readings], axis=0)))
    scores = [reading.abnormality for reading in readings if reading.abnormality is not None]
    return replace(
        readings[0],
        abnormality=max(scores, default=None),
        probabilities=np.array([readings[film].probabilities[at] for at, film in strongest]),
        calls=[readings[film].calls[at] for at, film in strongest],
    )


def encode_study(
    encoder: Classifier,
    inputs: Sequence[Input],
    check: Check | None = None,
    least_side: int = 0,
) -> StudyFilms:
    """Each film is decoded once and encoded once. `check` tells frontal films from the others.

    `least_side` is what any other model needs of the films.
    """
    outcomes: list[Outcome] = []
    others: list[Film] = []
    least_side = max(least_side, encoder.manifest.preprocessing.least_side)
    for given in inputs:
        film = None
        try:
            film = read_film(given.source, least_side).shared()
            if LATERAL in (given.patient.view, film.view):
                others.insert(0, film)
                outcomes.append(Outcome(given.path, SKIPPED + LATERAL_VIEW))
                continue
            cautions = check(film) if check else []
            reading = encoder.read(film, given.patient)
            outcomes.append(Outcome(given.path, OK, film, reading, {}, cautions, given.patient))
        except (RefusedImage, SkippedImage) as cause:
            outcomes.append(Outcome.unread(given.path, cause))
            if film:  # Headers often call a lateral film PA.
                others.append(film)
    study = StudyFilms(outcomes, None)
    if not study.readings:
        return study
    second = encoder.read(others[0]) if others else next(iter(study.readings[1:]), None)
    return replace(study, second=second)
