"""All that a draft rests on: a study's findings with their sides, its ratio and its faults."""

from typing import NamedTuple

import numpy as np

from kit.imaging.film import Film
from kit.imaging.heatmap import HeatMap
from kit.serving.anatomy import MIRRORED, Anatomy, Segmenter
from kit.serving.decisions import PRESENT
from kit.serving.findings import Finding, list_findings
from kit.serving.manifest import Manifest
from kit.serving.quality import Fault, QualityChecker
from kit.serving.study import StudyFilms

SIDED = "sided"  # In a manifest's details: the labels whose side proved right on `val`'s boxes.
RIGHT, LEFT = "right", "left"

_ONE_SIDED = 0.75  # The share of a finding's evidence that lies on one side.


class Examination(NamedTuple):
    findings: list[Finding]
    faults: list[tuple[Film, Fault]]
    anatomy: Anatomy
    measured_film: Film  # Of `anatomy`: one with a ratio, and if possible PA.
    limits: list[str]  # The faults that call for a repeat, and that every frontal film has.

    @property
    def ratio(self) -> float | None:
        """Only that of a film that is known to be PA."""
        return self.anatomy.ratio if self.anatomy.view == "PA" else None


class Examiner(NamedTuple):
    quality: QualityChecker
    segmenter: Segmenter

    def examine(self, study: StudyFilms, classifier: Manifest) -> Examination:
        films = [(outcome.film, outcome.patient) for outcome in study.frontals if outcome.film]
        outlines = [self.segmenter.read(film, patient) for film, patient in films]
        faults = [self.quality.check(film, patient.view).faults for film, patient in films]

        def with_side(found: Finding) -> Finding:
            at = study.showing_most(found.label)
            if MIRRORED in study.frontals[at].cautions:
                return found
            heat_map = study.readings[at].heat_map(found.label)
            return found._replace(side=side_of(heat_map, outlines[at]))

        sided = classifier.details.get(SIDED, ())
        findings = [
            with_side(found) if found.call == PRESENT and found.label in sided else found
            for found in list_findings(study.together(), classifier)
        ]
        (measured, _), anatomy = min(
            zip(films, outlines, strict=True),
            key=lambda pair: (pair[1].ratio is None, pair[1].view != "PA", pair[1].view == "AP"),
        )
        first, *others = ([fault.name for fault in own if fault.repeat] for own in faults)
        return Examination(
            findings,
            [(film, fault) for (film, _), own in zip(films, faults, strict=True) for fault in own],
            anatomy,
            measured,
            [name for name in first if all(name in names for names in others)],
        )


def side_of(heat_map: HeatMap, anatomy: Anatomy) -> str:
    """The patient's side, or empty unless most of the evidence lies there.

    A score is the log-sum-exp of its map, so the map's softmax gives each cell's share in it.
    """
    midline = anatomy.midline
    if midline is None or MIRRORED in anatomy.cautions:
        return ""
    shares = np.exp(heat_map.grid - heat_map.grid.max()).sum(axis=0)
    edges = np.linspace(heat_map.region.left, heat_map.region.right, len(shares) + 1)
    on_the_right = np.interp(midline, edges, np.r_[0, shares.cumsum()]) / shares.sum()
    return RIGHT if on_the_right > _ONE_SIDED else LEFT if on_the_right < 1 - _ONE_SIDED else ""
