"""Predict sex, view and age from a model's image features."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import typer

from kit import cli, outputs
from kit.datasets.loading import load_studies, log_excluded
from kit.datasets.scan import count_unreadable
from kit.datasets.splits import assign_splits
from kit.files import PathLike, as_paths, write_text
from kit.rendering import with_interval
from kit.scoring.metrics import Metrics
from kit.scoring.patient_data import probe_features
from kit.scoring.results import score
from kit.serving.classifier import Classifier
from kit.serving.gate import without_laterals

_VAL_SHARE, _TEST_SHARE = 0.15, 0.2


def probe(
    model: PathLike,
    data: PathLike | Sequence[PathLike],
    out: PathLike | None = None,
    where: Sequence[str] = (),
) -> Metrics:
    """The contents of `probe.json`. Data without a split is split by patient."""
    outputs.check([outputs.Output(out, outputs.Kind.PROBE)], as_paths(data))
    classifier = Classifier(model)
    scored = score(classifier, without_laterals(load_studies(data, where)), with_features=True)
    log_excluded(scored.left_out)
    studies = assign_splits(scored.studies, _VAL_SHARE, _TEST_SHARE, seed=0)
    metrics = {
        "system": classifier.manifest.system,
        "sources": studies.sources,
        "left_out": scored.left_out,
        "probes": probe_features(np.array([r.features for r in scored.readings]), studies),
    }
    if out:
        write_text(Path(out) / "probe.json", json.dumps(metrics, indent=1))
    return metrics


def _command(model: cli.Model, data: cli.Data, out: cli.OutFolder, where: cli.Where = None) -> None:
    """Write probe.json: how well the image features tell sex, view and age."""
    metrics = probe(model, data, out, where or ())
    for name, result in metrics["probes"].items():
        scores = (
            f"{key} {with_interval(value)}" for key, value in result.items() if key != "films"
        )
        print(f"{name}, {result['films']} test films of {', '.join(metrics['sources'])}:")
        print(*scores, sep="; ")
    raise typer.Exit(cli.SOME_REFUSED if count_unreadable(metrics["left_out"]) else cli.DONE)


if __name__ == "__main__":
    cli.run(_command)
