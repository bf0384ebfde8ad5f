"""Checks a film for technical faults, without TensorFlow."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from kit.datasets.inputs import Input
from kit.errors import KitError
from kit.files import PathLike
from kit.imaging.film import Film
from kit.imaging.heatmap import HeatMap
from kit.outputs import Kind, Output
from kit.serving.bundle import SHIPPED_PREFIX
from kit.serving.classifier import Classifier
from kit.serving.predictions import write_rows
from kit.serving.predictor import OK, Cells, Reading, probability_cells

_BEDSIDE = "AP"
_GROUPS = ("view", "device")


@dataclass(frozen=True)
class Fault:
    name: str
    probability: float
    advice: str  # Empty for a fault of posture on a bedside film.
    heat_map: HeatMap
    repeat: bool = False  # It limits the reading, and calls for another film.


@dataclass(frozen=True)
class Check:
    reading: Reading
    faults: list[Fault]  # Validated and above their threshold; those that call for a repeat first.

    @property
    def scores(self) -> dict[str, float]:
        """Every fault's probability, validated or not."""
        return dict(zip(self.reading.labels, self.reading.probabilities.tolist(), strict=True))


class QualityChecker(Classifier):
    def __init__(self, model: PathLike = f"{SHIPPED_PREFIX}quality") -> None:
        super().__init__(model)
        if "faults" not in self.manifest.details:
            raise KitError(f"{model} is no finished quality model")
        self._knowledge = self.manifest.details["faults"]

    @property
    def columns(self) -> list[str]:
        return [*super().columns, "advice", *_GROUPS]

    def identity(self) -> object:
        return super().identity(), self._knowledge

    def check(self, film: Film, view: str = "") -> Check:
        """`view`, if given, overrides the header's."""
        reading, bedside = self.read(film), (view or film.view) == _BEDSIDE
        faults = []
        for name in reading.findings:
            known = self._knowledge[name]
            is_excused = bedside and known["posture"]
            advice = "" if is_excused else known["advice"]
            repeat = known.get("repeat", name.endswith("_cut_off")) and not is_excused
            probability = float(reading.probabilities[self.labels.index(name)])
            faults.append(Fault(name, probability, advice, reading.heat_map(name), repeat))
        # An older bundle does not say what calls for a repeat, and keeps the order of its labels.
        faults.sort(
            key=lambda fault: not (fault.repeat and "repeat" in self._knowledge[fault.name])
        )
        return Check(reading, faults)

    def predict(self, film: Film, given: Input) -> tuple[Reading, Cells]:
        view = given.patient.view or film.view
        check = self.check(film, view)
        advice = " ".join(fault.advice for fault in check.faults if fault.advice)
        cells = {"advice": advice, "view": view, "device": film.device}
        return check.reading, probability_cells(check.reading) | cells

    def side_files(self, out: PathLike) -> list[Output]:
        return [Output(_summary_path(out), Kind.FAULT_RATES)]

    def summarise(self, rows: Iterator[Cells], out: PathLike) -> None:
        """Write `NAME_summary.csv`: each reported fault's rate in all, by view and by device."""
        counts: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
        for row in (row for row in rows if row["status"] == OK):
            faults = row["findings"].split("|") if row["findings"] else []
            for group in (("all", "all"), *((by, row[by] or "unknown") for by in _GROUPS)):
                counts[group].update(["films", *faults, *["any_fault"] * bool(faults)])
        if counts["all", "all"]["films"] < 2:
            return
        rated = [
            "any_fault",
            *(point.label for point in self.manifest.operating_points if point.validated),
        ]
        summary = [
            {"by": by, "group": group, "films": count["films"]}
            | {name: round(count[name] / count["films"], 4) for name in rated}
            for (by, group), count in sorted(counts.items())
        ]
        write_rows(_summary_path(out), ["by", "group", "films", *rated], summary)


def _summary_path(out: PathLike) -> Path:
    return Path(out).parent / f"{Path(out).stem}_summary.csv"
