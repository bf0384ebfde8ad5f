"""Join classifiers, and calibrate them on `val`.

python tools/fit_ensemble.py chexnet vit14 --data DATA --out ensemble
"""

from pathlib import Path
from typing import Annotated

import typer

from kit import cli
from kit.datasets.loading import load_for_model
from kit.scoring.ensemble import write_ensemble
from kit.serving.classifier import Classifier


def fit_ensemble(
    models: list[str],
    data: cli.Data,
    out: Annotated[Path, typer.Option(help="The folder for the bundle.")],
    prevalence: str = "data",
) -> None:
    members = list(map(Classifier, models))
    studies = load_for_model(data, False, members[0].labels, (), "mask")
    bundle = write_ensemble(members, studies, prevalence, out)
    print("Sides against the boxes:", bundle.manifest.details["sides_against_boxes"])


if __name__ == "__main__":
    cli.run(fit_ensemble)
