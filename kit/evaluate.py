"""Score a model on labelled films."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from kit import cli
from kit.datasets.loading import load_for_model, log_left_out
from kit.datasets.survey import count_unreadable
from kit.files import PathLike
from kit.scoring.evaluation import evaluate_studies, record_in_bundle
from kit.scoring.summary import Figures
from kit.serving.classifier import Classifier


def evaluate(
    model: PathLike,
    data: PathLike | Sequence[PathLike],
    out: PathLike | None = None,
    split: str = "test",
    where: Sequence[str] = (),
    uncertain: str = "mask",
    record: bool = False,
) -> Figures:
    """The contents of `metrics.json`. With `record`, they also go into the model's card."""
    classifier = Classifier(model)
    studies = load_for_model(
        data, classifier.manifest.exclusive, classifier.labels, where, uncertain
    )
    figures = evaluate_studies(classifier, studies, split, Path(out) if out else None)
    log_left_out(figures["data"]["left_out"])
    if record:
        record_in_bundle(classifier.bundle, figures)
    return figures


def _command(
    model: cli.Model,
    data: cli.Data,
    out: cli.OutFolder,
    split: Annotated[str, typer.Option(help="train, val, test or all.")] = "test",
    where: cli.Where = None,
    uncertain: cli.UncertainAs = "mask",
    record: Annotated[
        bool, typer.Option("--record", help="Add the scores to the model's card.")
    ] = False,
) -> None:
    """Write metrics.json, report.html and predictions.csv. Data without a split is scored whole."""
    figures = evaluate(model, data, out, split, where or (), uncertain, record)
    cli.report_scores(figures)
    raise typer.Exit(
        cli.SOME_REFUSED if count_unreadable(figures["data"]["left_out"]) else cli.DONE
    )


if __name__ == "__main__":
    cli.run(_command)
