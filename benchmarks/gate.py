"""What does the gate read? `python -m benchmarks.gate DATA --model MODEL`

Films are grouped by a table of body parts such as UNIFESP's; any other data is of frontal chests.
Those are then read again, mirrored.
"""

import cv2
import pandas as pd
import typer

from kit.datasets.inputs import Input
from kit.datasets.loading import load_studies
from kit.datasets.studies import Studies
from kit.imaging.reader import read_film
from kit.serving.anatomy import MIRRORED
from kit.serving.predictor import OK, Predictor
from kit.serving.registry import open_predictor

FRONTAL, LATERAL, OTHER = "frontal_chest", "lateral_chest", "other"


def groups(studies: Studies) -> pd.Series:
    if FRONTAL not in studies.labels:
        return pd.Series(FRONTAL, studies.table.index)
    parts = studies.targets.idxmax(axis=1)
    return parts.where(parts.isin((FRONTAL, LATERAL)), OTHER)


def shares_read(model: Predictor, studies: Studies) -> pd.Series:
    outcomes = model.read_files([Input(path) for path in studies.table["path"]])
    return pd.Series([outcome.status == OK for outcome in outcomes]).groupby(groups(studies)).mean()


def main(data: list[str], model: str = "chexnet", where: str = "split=test") -> None:
    predictor, studies = open_predictor(model), load_studies(data, where.split()).usable()
    counts = groups(studies).value_counts()
    for name, share in shares_read(predictor, studies).items():
        print(f"{name}: {round(share * counts[name])} of {counts[name]} read")

    def both_ways(path: str) -> list[Input]:
        mirrored = cv2.imencode(".png", read_film(path).pixels[:, ::-1])[1].tobytes()
        return [Input(path), Input("mirrored", content=mirrored)]

    paths = studies.table["path"][groups(studies) == FRONTAL]
    outcomes = predictor.read_files([given for path in paths for given in both_ways(path)])
    rows = [
        {
            "taken for mirrored": MIRRORED in plain.cautions,
            "mirrored, with a caution or refused": (
                warned := MIRRORED in other.cautions or not other.reading
            ),
            "or else with the same calls": warned
            or other.reading.findings == plain.reading.findings,
        }
        for plain, other in zip(outcomes, outcomes, strict=True)
        if plain.reading
    ]
    print(f"Of {len(rows)} frontal films:\n{pd.DataFrame(rows).sum().to_string()}")


if __name__ == "__main__":
    typer.run(main)
