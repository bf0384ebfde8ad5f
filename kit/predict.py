"""One row of probabilities and findings for each file."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kit import NOT_A_DEVICE, cli
from kit.errors import KitError
from kit.files import PathLike, as_paths
from kit.serving import predictions
from kit.serving.classifier import Classifier

if TYPE_CHECKING:
    import pandas as pd


def predict(
    model: PathLike,
    paths: PathLike | Sequence[PathLike],
    out: PathLike | None = None,
    features: PathLike | None = None,
    heat_maps: PathLike | None = None,
) -> "pd.DataFrame":
    """Read files, folders, or tables with a `path` column.

    `features` is a `.npy` file for the pooled features, a row for each row of the result;
    `heat_maps` is a folder for the films with their heat maps.
    """
    import pandas as pd  # The command starts sooner without it.

    classifier, lazy_rows = _start(model, paths, out, features, heat_maps)
    rows = list(lazy_rows)
    if out:
        predictions.write_table(Path(out), classifier.labels, rows)
    table = pd.DataFrame(rows, columns=predictions.columns(classifier.labels))
    return table.astype({f"p_{label}": float for label in classifier.labels})


def _start(
    model: PathLike,
    paths: PathLike | Sequence[PathLike],
    out: PathLike | None,
    features: PathLike | None,
    heat_maps: PathLike | None,
) -> tuple[Classifier, Iterator[predictions.Row]]:
    classifier = Classifier(model)
    if classifier.manifest.synthetic:
        cli.log.warning("This model was fitted to synthetic phantoms, not to real films.")
    outputs = [Path(path) for path in (out, features, heat_maps) if path]
    if clash := {p.resolve() for p in outputs} & {p.resolve() for p in as_paths(paths)}:
        raise KitError(f"{clash.pop()} is an input; write the results somewhere else")
    if out and Path(out).is_dir():
        raise KitError(f"{out} is a folder; give the name of a CSV file")
    files = predictions.list_inputs(classifier, paths, outputs)
    beside = (Path(path) if path else None for path in (features, heat_maps))
    return classifier, predictions.predict_rows(classifier, files, *beside)


def _command(
    model: cli.Model,
    paths: Annotated[list[Path], typer.Argument(help="Files, folders, or tables with 'path'.")],
    out: Annotated[Path, typer.Option(help="The CSV file to write.")],
    features: Annotated[
        Path | None, typer.Option(help="A .npy file for the pooled features, row by row.")
    ] = None,
    heat_maps: Annotated[
        Path | None, typer.Option(help="A folder for the films with their heat maps.")
    ] = None,
) -> None:
    """Write one row of probabilities and findings for each file."""
    classifier, rows = _start(model, paths, out, features, heat_maps)
    counts: Counter[str] = Counter()

    def counted(row: predictions.Row) -> predictions.Row:
        counts[str(row[1]).split(":")[0]] += 1
        return row

    predictions.write_table(out, classifier.labels, map(counted, rows))
    summary = ", ".join(f"{count} {status}" for status, count in counts.items())
    cli.log.info("%s: %s. %s", out, summary, NOT_A_DEVICE)
    if counts["refused"]:
        raise typer.Exit(cli.SOME_REFUSED if counts["ok"] else cli.NOTHING_DONE)


if __name__ == "__main__":
    cli.run(_command)
