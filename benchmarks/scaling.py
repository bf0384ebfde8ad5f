"""Time and peak memory of each command and its Python function, on few inputs and on many."""

import shutil
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from benchmarks.inputs import Inputs
from benchmarks.measure import Row, films_read, kit_command, measure
from kit.serving.bundle import shipped_models

FEW = 10


def scaling_jobs(inputs: Inputs, many: int) -> dict[str, Callable[[], list[Row]]]:
    names = [*(f"predict-{model}" for model in shipped_models()), "read", "label", "evaluate"]
    return {name: partial(_rows, name, inputs, many) for name in (*names, "calibrate", "audit")}


def _rows(job: str, inputs: Inputs, many: int) -> list[Row]:
    name, _, model = job.partition("-")
    models = [model or "chexnet"] if name in ("predict", "evaluate", "calibrate") else []
    counts = [many] if name == "calibrate" else [FEW, many]  # Ten films cannot calibrate.
    return [row for n in counts for row in _both_ways(job, name, models, inputs.table(n), n)]


def _both_ways(job: str, name: str, models: Sequence[str], table: Path, count: int) -> list[Row]:
    """The command writes its files. The function only returns its result, where it can."""
    folder = table.parent / "out"
    shutil.rmtree(folder, ignore_errors=True)
    out = folder / ("out.csv" if name in ("predict", "read", "label") else "out")
    data = ["--data", table] if name in ("evaluate", "calibrate") else [table]
    option = "--csv" if name == "read" else "--out"
    command = kit_command(name, *models, *data, option, out, memory=True)
    facts = {"ok": films_read(out)} if name in ("predict", "read") else {}
    arguments = [*models, str(table), *([str(folder / "own")] if name == "calibrate" else [])]
    code = f"from kit.{name} import {name}; {name}(*{arguments!r})"
    function = measure(sys.executable, "-c", code, memory=True)
    return [
        {"job": job, "as": way, "inputs": count, "seconds": round(seconds, 2), "peak_mb": peak}
        | facts
        for way, (seconds, peak, _) in {"command": command, "function": function}.items()
    ]
