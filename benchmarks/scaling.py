"""Time and peak memory of each command and its Python function, on few inputs and on many."""

import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.inputs import Inputs
from benchmarks.measure import Measured, Row, films_read, kit_command, measure
from kit.serving.bundle import shipped_models

_LEAST_TO_FIT = 200  # Fewer films neither calibrate nor train a model.
_FITTING = ("calibrate", "train", "folds", "fit")
_FOLDS = 3

# What `kit.train` does, with `model.fit` in place of its loop.
_FIT = """
from kit import models
r = models.recipe(*{arguments!r}, **{options!r})
schedule = dict(epochs=r.epochs, steps_per_epoch=r.steps_per_epoch, validation_data=r.val)
r.model.fit(r.train, class_weight=r.class_weight, callbacks=r.callbacks, verbose=0, **schedule)
models.save_bundle(r.model, r, {bundle!r})
"""


class Way(StrEnum):
    COMMAND, FUNCTION = "command", "function"


class Call:
    """One use of the kit. A command's arguments and options are its function's."""

    def __init__(self, name: str, *arguments: str | Path, **options: Any) -> None:
        self.name, self.arguments = name, [str(argument) for argument in arguments]
        self.options = {k: str(v) if isinstance(v, Path) else v for k, v in options.items()}

    def run(self, way: Way) -> Measured:
        if way is Way.COMMAND:
            return kit_command(self.name, *self.arguments, *self._words(), memory=True)
        name, arguments, options = self.name, self.arguments, self.options
        code = f"from kit.{name} import {name}; {name}(*{arguments!r}, **{options!r})"
        if name == "fit":
            code = _FIT.format(arguments=arguments, options=options, bundle=f"{options['out']}-own")
        return measure(sys.executable, "-c", code, memory=True)

    def _words(self) -> Iterator[str]:
        for name, value in self.options.items():
            if name == "settings":
                yield from (f"--set={key}={setting}" for key, setting in value.items())
            else:
                yield f"--{name.replace('_', '-')}={value}"


@dataclass
class Scaling:
    inputs: Inputs
    sizes: Sequence[int]
    ways: Sequence[Way]
    preset: str  # chexnet's, for one epoch of training.

    @property
    def _out(self) -> Path:
        return self.inputs.folder / "out"

    def jobs(self) -> dict[str, Callable[[], list[Row]]]:
        return {job: partial(self._rows, job) for job in self._calls()}

    def write_inputs(self, job: str) -> None:
        for size in self._sizes(job):
            self._calls()[job](size)

    def _calls(self) -> dict[str, Callable[[int], Call]]:
        """Each takes the count of inputs, and writes them."""
        table, export = self.inputs.table, self.inputs.export
        csv, out = self._out / "out.csv", self._out / "out"

        def predict(model: str, count: int, **options: Path) -> Call:
            return Call("predict", model, table(count), out=csv, **options)

        def evaluate_export(count: int, **options: str) -> Call:
            films, reports = export(count)
            return Call("evaluate", "screen", data=films, reports=reports, out=out, **options)

        def train(name: str, count: int, **settings: int) -> Call:
            options = {"preset": self.preset, "settings": {"epochs": 1, **settings}}
            return Call(name, "chexnet", data=table(count), out=out, **options)

        return {
            **{f"predict-{model}": partial(predict, model) for model in shipped_models()},
            "predict-heat-maps": partial(predict, "screen", heat_maps=out),
            "predict-masks": partial(predict, "anatomy", masks=out),
            "read": lambda n: Call("read", table(n), csv=csv),
            "read-pages": lambda n: Call("read", table(n), csv=csv, out=out),
            "read-dicom": lambda n: Call("read", export(n)[0], csv=csv, dicom=out),
            "read-join": lambda n: Call("read", export(n)[0], csv=csv, report=export(n)[1]),
            "label": lambda n: Call("label", table(n), out=csv),
            "evaluate": lambda n: Call("evaluate", "screen", data=table(n), out=out),
            "evaluate-join": evaluate_export,
            "evaluate-against": partial(evaluate_export, against="chexnet"),
            "calibrate": lambda n: Call("calibrate", "screen", data=table(n), out=out),
            "audit": lambda n: Call("audit", table(n), out=out),
            "audit-join": lambda n: Call("audit", export(n)[0], reports=export(n)[1], out=out),
            "train": partial(train, "train"),
            "fit": partial(train, "fit"),
            "folds": partial(train, "train", folds=_FOLDS),
        }

    def _sizes(self, job: str) -> list[int]:
        return sorted(
            {max(size, _LEAST_TO_FIT) if job in _FITTING else size for size in self.sizes}
        )

    def _rows(self, job: str) -> list[Row]:
        """What each input costs is taken between the fewest inputs and each larger count."""
        rows: list[Row] = []
        for way in [Way.FUNCTION] if job == "fit" else self.ways:
            first, *others = (self._row(job, way, size) for size in self._sizes(job))
            for row in others:
                more = (row["inputs"] - first["inputs"]) / 1000
                row["ms_an_input"] = round((row["seconds"] - first["seconds"]) / more, 2)
                row["kb_an_input"] = round((row["peak_mb"] - first["peak_mb"]) / more, 1)
            rows += [first, *others]
        return rows

    def _row(self, job: str, way: Way, size: int) -> Row:
        shutil.rmtree(self._out, ignore_errors=True)
        call = self._calls()[job](size)
        seconds, peak, _ = call.run(way)
        row = {"job": job, "as": way, "inputs": size, "seconds": round(seconds, 2), "peak_mb": peak}
        if call.name in ("predict", "read"):
            row["ok"] = films_read(self._out / "out.csv")
        return row


def ranked(rows: list[Row]) -> list[Row]:
    """The jobs with the most time an input come first, each with its rows in their order."""
    cost = {(row["job"], row["as"]): row.get("ms_an_input", 0) for row in rows}
    return sorted(rows, key=lambda row: -cost[row["job"], row["as"]])
