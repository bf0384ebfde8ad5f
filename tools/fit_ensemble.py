"""Join classifiers, and calibrate them on `val`.

python tools/fit_ensemble.py chexnet vit14 --data DATA --radiologists DATA --out ensemble
"""

from functools import partial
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
    radiologists: Annotated[Path, typer.Option(help="Their labels check the thresholds.")],
) -> None:
    members = list(map(Classifier, models))
    load = partial(
        load_for_model, multiclass=False, labels=members[0].labels, where=(), uncertain="mask"
    )
    bundle = write_ensemble(members, load(data), load(radiologists), out)
    print("Sides against the boxes:", bundle.manifest.details["sides_against_boxes"])


if __name__ == "__main__":
    cli.run(fit_ensemble)
