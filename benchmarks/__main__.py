"""`python -m benchmarks peers` and `python -m benchmarks scaling`."""

import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated

import pandas as pd
import typer

from benchmarks.comparison import Comparison
from benchmarks.inputs import Inputs
from benchmarks.measure import HERE, Row, record
from benchmarks.scaling import scaling_jobs
from kit.errors import KitError

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)

Jobs = Annotated[list[str] | None, typer.Argument(help="Only these jobs.")]
Data = Annotated[Path | None, typer.Option(help="Labelled chest films; else the sample film.")]
Out = Annotated[Path, typer.Option(help="The data file. Jobs that are not run keep their rows.")]


@app.command()
def peers(
    python: Annotated[Path, typer.Option(help="The Python of benchmarks/requirements.txt.")],
    jobs: Jobs = None,
    data: Data = None,
    films: Annotated[int, typer.Option(min=2, help="PNG files; other jobs scale with it.")] = 160,
    recipe_steps: Annotated[
        int, typer.Option(help="Time this many steps of the PyTorch recipe and extrapolate.")
    ] = 0,
    out: Out = HERE / "peers.json",
) -> None:
    """Us and the peers, in turn: start, png, dicom, densenet, vit, reading, training."""
    with tempfile.TemporaryDirectory() as folder:
        comparison = Comparison(Inputs(data, Path(folder)), python, data, films, recipe_steps)
        _run(comparison.jobs(), jobs, data, out)


@app.command()
def scaling(
    jobs: Jobs = None,
    data: Data = None,
    inputs: Annotated[int, typer.Option(min=1, help="Compared with 10.")] = 400,
    out: Out = HERE / "scaling.json",
) -> None:
    """Each command and Python function, with its peak memory."""
    with tempfile.TemporaryDirectory() as folder:
        _run(scaling_jobs(Inputs(data, Path(folder)), inputs), jobs, data, out)


def _run(
    jobs: Mapping[str, Callable[[], list[Row]]],
    names: list[str] | None,
    data: Path | None,
    out: Path,
) -> None:
    """A job that fails does not cost the others their turn."""
    if unknown := set(names or ()) - jobs.keys():
        raise typer.BadParameter(f"no job is named {min(unknown)}; there are {', '.join(jobs)}")
    table, failed = [], False
    for name in names or jobs:
        print(f"Timing {name}", file=sys.stderr)
        try:
            rows = jobs[name]()
        except KitError as error:
            print(f"{name} failed: {error}", file=sys.stderr)
            failed = True
        else:
            record(out, name, rows, data)
            table += rows
    shown = pd.DataFrame(table, dtype=object).drop(columns="peer_setups", errors="ignore")
    print(shown.fillna("").to_string(index=False))
    raise typer.Exit(failed)


if __name__ == "__main__":
    app()
