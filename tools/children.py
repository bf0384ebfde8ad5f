"""Make the shipped models' table of children: `python tools/children.py KERMANY OUT.csv`.

Two of three of Kermany's films show pneumonia, so a model that trains on them all learns that a
child means pneumonia. This keeps the normal films of `train`, and half as many with pneumonia.
Of `val` it keeps only the normal ones: children's plain pneumonia must not validate adults' calls.
"""

from pathlib import Path

import pandas as pd

from kit import cli
from kit.datasets.loading import load_studies
from kit.datasets.studies import UNCERTAIN
from kit.datasets.tables import write_table
from kit.labels import ABNORMAL, FINDINGS, NORMAL, OPACITY


def children(kermany: Path, out: Path, where: cli.Where = None) -> None:
    studies = load_studies(kermany, where or ()).usable().in_split("train", "val")
    films = studies.table[["patient_id", "split"]].assign(
        path=[str(Path(path).resolve()) for path in studies.table["path"]], source="kermany"
    )
    labels, normal = (*FINDINGS, ABNORMAL, OPACITY), films[studies.targets[NORMAL] == 1]
    ill = films[(studies.targets["pneumonia"] == 1) & (films["split"] == "train")]
    count = (normal["split"] == "train").sum() // 2
    ill = ill.drop_duplicates("patient_id").sample(count, random_state=0)
    unknown = dict.fromkeys(labels, int(UNCERTAIN))
    parts = [
        normal.assign(**dict.fromkeys(labels, 0)),
        ill.assign(**unknown | {"pneumonia": 1, ABNORMAL: 1}),
    ]
    write_table(pd.concat(parts), out)


if __name__ == "__main__":
    cli.run(children)
