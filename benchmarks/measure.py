"""Times a whole process, and keeps the results."""

import json
import os
import platform
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from datetime import date
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import psutil

from kit.errors import KitError
from kit.files import write_text
from kit.parallel import core_count

HERE = Path(__file__).parent

Row = dict[str, Any]

_SAMPLE_SECONDS = 0.1


class Measured(NamedTuple):
    seconds: float
    peak_mb: int
    output: str

    def report(self) -> Row:
        """What the process printed last."""
        return json.loads(self.output.splitlines()[-1])


def measure(*line: object, memory: bool = False, allowed: tuple[int, ...] = (0,)) -> Measured:
    """`memory` samples the sum over the process and its children, which costs a little time."""
    words, peak = [str(word) for word in line], 0
    # Without cached bytecode, a start is mostly compiling, and far more so for PyTorch.
    environment = os.environ | {"PYTHONPATH": str(HERE.parent), "PYTHONDONTWRITEBYTECODE": ""}
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as log:
        began = time.perf_counter()
        with subprocess.Popen(words, stdout=output, stderr=log, env=environment) as process:
            while memory and process.poll() is None:
                peak = max(peak, resident_bytes(process.pid))
                with suppress(subprocess.TimeoutExpired):
                    process.wait(_SAMPLE_SECONDS)
        seconds = time.perf_counter() - began
        output.seek(0)
        log.seek(0)
        said = log.read()
        if process.returncode not in allowed or "Traceback" in said:
            raise KitError(f"{' '.join(words)} ended with {process.returncode}: {said[-600:]}")
        return Measured(seconds, round(peak / 1e6), output.read())


def kit_command(name: str, *arguments: object, memory: bool = False) -> Measured:
    """Status 1 only means that some films were refused."""
    return measure(sys.executable, "-m", f"kit.{name}", *arguments, memory=memory, allowed=(0, 1))


def films_read(table: Path) -> int:
    return int((pd.read_csv(table)["status"] == "ok").sum())


def record(path: Path, name: str, rows: list[Row], data: Sequence[Path]) -> None:
    """Replace the rows that were measured under `name`, and keep the others."""
    kept = json.loads(path.read_bytes()) if path.exists() else {}
    kept[name] = {
        "date": date.today().isoformat(),
        "machine": f"{core_count()} cores of {_processor()}, Python {platform.python_version()}",
        "data": ", ".join(path.resolve().name for path in data) or "the sample film",
        "rows": rows,
    }
    write_text(path, json.dumps(kept, indent=1, ensure_ascii=False) + "\n")


def resident_bytes(pid: int) -> int:
    with suppress(psutil.Error):  # One of them has just ended.
        process = psutil.Process(pid)
        return sum(each.memory_info().rss for each in (process, *process.children(True)))
    return 0


def _processor() -> str:
    file = Path("/proc/cpuinfo")
    lines = file.read_text().splitlines() if file.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.machine())
