"""`python -m benchmarks peers` and `python -m benchmarks scaling`."""

import os
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated

import pandas as pd
import typer

from benchmarks.comparison import Comparison
from benchmarks.inputs import Inputs
from benchmarks.measure import HERE, Row, record
from benchmarks.scaling import Scaling, Way, ranked
from kit.errors import KitError

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)

Jobs = Annotated[list[str] | None, typer.Argument(help="Only these jobs.")]
Data = Annotated[
    list[Path] | None,
    typer.Option(help="Labelled chest films; else the sample film. May be repeated."),
]
Out = Annotated[Path, typer.Option(help="The data file. Jobs that are not run keep their rows.")]
Keep = Annotated[
    Path | None, typer.Option(help="A folder that keeps the inputs for later runs on this --data.")
]
Prepare = Annotated[bool, typer.Option("--prepare", help="Only write the inputs, into --keep.")]


@app.command()
def peers(
    python: Annotated[Path, typer.Option(help="The Python of benchmarks/requirements.txt.")],
    jobs: Jobs = None,
    data: Data = None,
    films: Annotated[int, typer.Option(min=2, help="PNG files; other jobs scale with it.")] = 600,
    usual_films: Annotated[int, typer.Option(min=2, help="The most for the usual peer.")] = 120,
    recipe_steps: Annotated[
        int, typer.Option(help="Time this many steps of the PyTorch recipe and extrapolate.")
    ] = 0,
    screen: Annotated[str, typer.Option(help="The model of the screen jobs.")] = "screen",
    keep: Keep = None,
    prepare: Prepare = False,
    out: Out = HERE / "peers.json",
) -> None:
    """Us and the peers, in turn: start, screen-png, screen-dicom, png, dicom, jpeg2000, reading,
    densenet, vit, training.
    """
    with tempfile.TemporaryDirectory() as folder:
        inputs = Inputs(data or [], keep or Path(folder))
        comparison = Comparison(
            inputs, python, inputs.data, films, usual_films, recipe_steps, screen
        )
        chosen = _choose(comparison.jobs(), jobs)
        if prepare:
            comparison.write_inputs()
        else:
            _run(chosen, inputs.data, out)


@app.command()
def scaling(
    jobs: Jobs = None,
    data: Data = None,
    inputs: Annotated[
        list[int] | None, typer.Option(min=1, help="A count to time; 10 and 400. May be repeated.")
    ] = None,
    way: Annotated[Way | None, typer.Option(help="Else both.")] = None,
    preset: Annotated[str, typer.Option(help="chexnet's, for train, fit and folds.")] = "tiny",
    keep: Keep = None,
    prepare: Prepare = False,
    out: Out = HERE / "scaling.json",
) -> None:
    """Each command and Python function with its peak memory, ranked by time an input."""
    with tempfile.TemporaryDirectory() as folder:
        files = Inputs(data or [], keep or Path(folder))
        timed = Scaling(files, inputs or (10, 400), [way] if way else list(Way), preset)
        chosen = _choose(timed.jobs(), jobs)
        for name in chosen:
            timed.write_inputs(name)
        if not prepare:
            _run(chosen, files.data, out, ranked)


def _choose(
    jobs: Mapping[str, Callable[[], list[Row]]], names: list[str] | None
) -> Mapping[str, Callable[[], list[Row]]]:
    if unknown := set(names or ()) - jobs.keys():
        raise typer.BadParameter(f"no job is named {min(unknown)}; there are {', '.join(jobs)}")
    return {name: jobs[name] for name in names or jobs}


def _run(
    jobs: Mapping[str, Callable[[], list[Row]]],
    data: Sequence[Path],
    out: Path,
    in_order: Callable[[list[Row]], list[Row]] = list,
) -> None:
    """A job that fails does not cost the others their turn."""
    os.sync()  # Else the first job shares the machine with the writing of the inputs.
    table, failed = [], False
    for name, job in jobs.items():
        print(f"Timing {name}", file=sys.stderr)
        try:
            rows = job()
        except KitError as error:
            print(f"{name} failed: {error}", file=sys.stderr)
            failed = True
        else:
            record(out, name, rows, data)
            table += rows
    shown = pd.DataFrame(in_order(table), dtype=object).drop(columns="peer_setups", errors="ignore")
    print(shown.fillna("").to_string(index=False))
    raise typer.Exit(failed)


if __name__ == "__main__":
    app()
