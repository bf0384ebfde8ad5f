"""`python -m benchmarks.app`: the many-films page in Chromium, with few files and at its limit.

The browser runs on this machine too, and takes its share of the cores.
"""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import pandas as pd
import typer

from benchmarks.inputs import Inputs
from benchmarks.measure import HERE, Row, record, resident_bytes
from tools.picture_app import browsing, serving

_COUNTS = (10, 200)


def main(
    data: Annotated[Path | None, typer.Option(help="Chest films; else the sample film.")] = None,
    out: Path = HERE / "app.json",
) -> None:
    """Seconds until the table is there, until it is sorted, and until a study is open."""
    table, sources = [], [data] if data else []
    with tempfile.TemporaryDirectory() as folder:
        inputs = Inputs(sources, Path(folder))
        kinds = {"png": inputs.png, "dicom": lambda count: inputs.dicom(count, jpeg2000=False)}
        for kind, write in kinds.items():
            rows = [{"kind": kind} | _visit(sorted(write(n).iterdir()), folder) for n in _COUNTS]
            record(out, kind, rows, sources)
            table += rows
    print(pd.DataFrame(table).to_string(index=False))


def _visit(files: list[Path], home: str) -> Row:
    def seconds(act: Callable[[], object], result: str) -> float:
        began = time.perf_counter()
        act()
        page.wait_for_selector(result)
        page.wait_for_selector("[data-test-script-state=notRunning]")
        return round(time.perf_counter() - began, 2)

    with serving(home) as (port, server), browsing(port) as tabs:
        page = tabs.new_page()
        seconds(lambda: page.goto("/films"), ".studies .file")  # The models load for the sample.
        last = f".studies .file >> nth={len(files) - 1}"
        heading = page.get_by_role("button", name="Abnormality", exact=True)
        link = page.get_by_role("link", name="Open the ticked study")
        row = {
            "files": len(files),
            "table": seconds(lambda: page.set_input_files("input[type=file]", files), last),
            "sort": seconds(heading.click, "[aria-sort]:has-text('Abnormality')"),
            "tick": seconds(page.get_by_role("radio").nth(5).click, ".studies .chosen"),
            "open": seconds(link.click, ".answer"),
        }
        return row | {"server_mb": round(resident_bytes(server.pid) / 1e6)}


if __name__ == "__main__":
    typer.run(main)
