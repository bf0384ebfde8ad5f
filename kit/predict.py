"""Write one model's results, a row for each file."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from kit import cli, outputs
from kit.errors import KitError
from kit.files import PathLike, as_paths
from kit.outputs import Kind, Output
from kit.parallel import tune_process
from kit.serving import predictions
from kit.serving.predictions import MASK, Entry, expect, journalled, list_inputs
from kit.serving.predictor import NO_HEAT_MAPS, Predictor
from kit.serving.registry import open_predictor

if TYPE_CHECKING:
    import pandas as pd


def predict(
    model: PathLike,
    paths: PathLike | Sequence[PathLike],
    out: PathLike | None = None,
    features: PathLike | None = None,
    heat_maps: PathLike | None = None,
    masks: PathLike | None = None,
    **options: Any,
) -> "pd.DataFrame":
    """Read files, folders, or tables with a `path` column.

    `features` is a `.npy` file for the pooled features, a row for each row of the result;
    `heat_maps` is a folder for the films with their heat maps, and `masks` one for anatomy's masks.
    `options` are `encoder` for report and fusion; and `beam` and `ungrounded` for report.
    """
    import pandas as pd  # The command starts sooner without it.

    files = out, features, heat_maps, masks
    with _predicted(model, paths, *files, options) as (predictor, entries):
        names = predictions.columns(predictor)
        table = pd.DataFrame(list(entries), columns=names)
    table.attrs["not_validated"] = predictor.not_validated
    numbers = [name for name in names if re.fullmatch("p_.+|.+_strength|ctr|abnormality", name)]
    texts = {name: "" for name in names if name not in numbers}
    return table.astype(dict.fromkeys(numbers, float) | dict.fromkeys(texts, object)).fillna(texts)


@contextmanager
def _predicted(
    model: PathLike,
    paths: PathLike | Sequence[PathLike],
    out: PathLike | None,
    features: PathLike | None,
    heat_maps: PathLike | None,
    masks: PathLike | None,
    options: dict[str, Any],
) -> Iterator[tuple[Predictor, Iterable[Entry]]]:
    """Write all that was asked for, and yield the model and the rows."""
    expect(paths)
    predictor = open_predictor(model, **options)
    if predictor.manifest.synthetic:
        cli.log.warning("This model was fitted to synthetic phantoms, not to real films.")
    maps, outlines = (Path(folder) if folder else None for folder in (heat_maps, masks))
    if masks and not predictor.gives_masks:
        raise KitError(f"a {predictor.manifest.system} model has no masks; leave out --masks")
    if predictor.gives_masks and (features or maps):
        raise KitError("an anatomy model has neither features nor heat maps; use --masks")
    if maps and predictor.manifest.system == "custom":
        raise KitError(f"{NO_HEAT_MAPS}; leave out --heat-maps")
    written = [Path(path) for path in (out, features, heat_maps, masks) if path]
    inputs = list_inputs(paths, written, predictor.labels if predictor.takes_patient_data else None)
    labels = predictor.labels or predictor.encoder.labels
    outputs.check(
        [
            Output(out or None, Kind.PREDICTIONS),
            Output(features or None, Kind.FEATURES),
            Output(maps or outlines, Kind.FOLDER),
            *(predictor.side_files(out) if out else ()),
            *(predictions.earlier_pictures(maps, inputs, labels) if maps else ()),
            *(predictions.earlier_pictures(outlines, inputs, [MASK]) if outlines else ()),
        ],
        [*as_paths(paths), *(given.path for given in inputs)],
    )
    entries_from = partial(
        predictions.predict_entries, predictor, inputs, bool(features), maps, outlines
    )
    names = predictions.columns(predictor)
    job = predictor.identity(), names, options, written, inputs
    with ExitStack() as stack:
        if out:
            files = (given.path for given in inputs)
            rows: Iterable[Entry] = stack.enter_context(
                journalled(Path(out), job, files, entries_from)
            )
            predictions.write_rows(Path(out), names, rows)
            predictor.summarise(iter(rows), out)
        else:
            rows = list(entries_from(0))
        if features:
            predictions.write_features(Path(features), rows, len(inputs))
        yield predictor, rows


def _command(
    model: cli.Model,
    paths: cli.Paths,
    out: Annotated[Path, typer.Option(help="The table to write: .csv, .tsv or .csv.gz.")],
    features: Annotated[
        Path | None, typer.Option(help="A .npy file for the pooled features, row by row.")
    ] = None,
    heat_maps: Annotated[
        Path | None, typer.Option(help="A folder for the films with their heat maps.")
    ] = None,
    masks: Annotated[
        Path | None, typer.Option(help="Anatomy: a folder for each film's mask.")
    ] = None,
    encoder: cli.Encoder = None,
    beam: cli.Beam = None,
    ungrounded: Annotated[
        bool, typer.Option("--ungrounded", help="Report: the decoder's free text, for research.")
    ] = False,
) -> None:
    """Write one row for each file. The same command resumes an interrupted run."""
    tune_process()
    options = cli.those_set(encoder=encoder, beam=beam, ungrounded=ungrounded)
    with _predicted(model, paths, out, features, heat_maps, masks, options) as (predictor, rows):
        counts = Counter(row["status"].split(":")[0] for row in rows)
    cli.finish_reading(out, counts, predictor.not_validated)


if __name__ == "__main__":
    cli.run(_command)
