"""All that the models make of one study."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from kit.datasets.inputs import Input
from kit.imaging.film import Film
from kit.imaging.heatmap import HeatMap
from kit.labels import urgency
from kit.serving.anatomy import Anatomy
from kit.serving.decisions import INDETERMINATE, NOT_VALIDATED, POSSIBLE, PRESENT
from kit.serving.findings import Finding, labels_with
from kit.serving.fusion import Fused
from kit.serving.predictor import OK, REFUSED
from kit.serving.quality import Fault
from kit.serving.report import Draft
from kit.serving.study import StudyFilms


@dataclass(frozen=True)
class StudyReading:
    """Unless its status is `ok`, it has only `inputs` and `films`."""

    inputs: list[Input]
    films: StudyFilms
    findings: list[Finding] = field(default_factory=list)
    faults: list[tuple[Film, Fault]] = field(default_factory=list)
    anatomy: Anatomy | None = None
    measured_film: Film | None = None  # Of `anatomy`: one with a ratio, and if possible PA.
    draft: Draft | None = None
    fused: Fused | None = None
    additional_models: dict[str, list[Finding]] = field(default_factory=dict)
    cautions: list[str] = field(default_factory=list)

    @property
    def status(self) -> str:
        statuses = [outcome.status for outcome in self.films.outcomes]
        return min(statuses, key=lambda status: (status != OK, not status.startswith(REFUSED)))

    @property
    def path(self) -> str:
        """Of its first frontal film, or else of the file that gives its status."""
        return next(o.path for o in self.films.outcomes if o.status == self.status)

    @property
    def view(self) -> str:
        pairs = zip(self.inputs, self.films.outcomes, strict=True)
        return "|".join(
            dict.fromkeys(i.patient.view or o.film.view for i, o in pairs if o.film)
        ).strip("|")

    @property
    def priority(self) -> float:
        """The validated findings' probabilities, weighted by urgency. It only orders a list."""
        called = (found for found in self.findings if found.call != NOT_VALIDATED)
        return round(sum(urgency(found.label) * found.probability for found in called), 4)

    @property
    def abnormality(self) -> float | None:
        """The highest of its frontal films'. A model that was not fitted for it has none."""
        return self.films.together().abnormality if self.findings else None

    def called(self, call: str) -> list[str]:
        return _called(self.findings, call)

    def heat_map(self, label: str) -> tuple[Film, HeatMap]:
        """On the frontal film that shows the finding most."""
        outcome = self.films.frontals[self.films.showing_most(label)]
        assert outcome.film and outcome.reading
        return outcome.film, outcome.reading.heat_map(label)

    def summary(self) -> dict[str, Any]:
        """Plain data, as `kit.read --json` prints it."""
        summary: dict[str, Any] = {
            "path": self.path,
            "status": self.status,
            "files": [{"path": o.path, "status": o.status} for o in self.films.outcomes],
            "view": self.view,
            "priority": self.priority if self.findings else None,
            "abnormality": self.abnormality,
            "quality": list(dict.fromkeys(fault.name for _, fault in self.faults)),
            "advice": list(dict.fromkeys(fault.advice for _, fault in self.faults if fault.advice)),
            "findings": self.called(PRESENT),
            "possible": labels_with(self.findings, POSSIBLE),
            "sides": {found.label: found.side for found in self.findings if found.side},
            "indeterminate": self.called(INDETERMINATE),
            "not_assessed": self.called(NOT_VALIDATED),
            "probabilities": _probabilities(self.findings),
            "ctr": self.anatomy.ratio if self.anatomy else None,
            "report": self.draft.text if self.draft else None,
            "cautions": self.cautions,
        }
        if self.fused:
            reading, found = self.fused.reading, self.fused.disagreements
            summary["fusion"] = dict(
                zip(reading.labels, np.round(reading.probabilities, 6).tolist(), strict=True)
            )
            calls = reading.called.items()
            summary["fusion_not_assessed"] = [name for name, c in calls if c == NOT_VALIDATED]
            summary["disagreements"] = [one.label for one in found]
            summary["disagreement_sentences"] = [one.words for one in found]
            summary["compared"] = self.fused.compared
            summary["not_compared"] = self.fused.not_compared
            summary["cautions"] = [*self.cautions, *self.fused.cautions]
        for name, findings in self.additional_models.items():
            summary[name] = {
                "findings": _called(findings, PRESENT),
                "not_assessed": _called(findings, NOT_VALIDATED),
                "probabilities": _probabilities(findings),
            }
        return summary


def _called(findings: list[Finding], call: str) -> list[str]:
    return [found.label for found in findings if found.call == call]


def _probabilities(findings: list[Finding]) -> dict[str, float]:
    return {found.label: float(f"{found.probability:.6g}") for found in findings}
