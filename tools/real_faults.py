"""Make quality's real check: `python tools/real_faults.py NIH_FOLDER OUT`.

It joins the model-labelled tables in `benchmarks/` to your NIH films, and cuts the listed crops
with Pillow. Nothing of the simulator is used.
"""

from pathlib import Path

import pandas as pd
from PIL import Image

from kit import cli
from kit.datasets.loading import load_studies
from kit.datasets.studies import UNCERTAIN
from kit.datasets.tables import write_table

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"
EDGES = ["left", "top", "right", "bottom"]


def real_faults(nih: Path, out: Path) -> None:
    films = load_studies(nih).usable().table[["path", "patient_id", "split", "view"]]
    films = films.assign(
        image=[f"{Path(path).stem}.png" for path in films["path"]],
        path=[str(Path(path).resolve()) for path in films["path"]],
    )
    whole, crops = (
        films.merge(pd.read_csv(BENCHMARKS / f"nih_{name}_model_labelled.csv"))
        for name in ("faults", "crops")
    )
    (out / "crops").mkdir(parents=True, exist_ok=True)
    for _, crop in crops.iterrows():
        with Image.open(crop["path"]) as film:
            box = tuple((crop[EDGES] * list(film.size * 2)).map(round))
            film.crop(box).save(out / "crops" / crop["image"])
    crops = crops.drop(columns=EDGES).assign(path="crops/" + crops["image"], source="nih_cropped")
    table = pd.concat([whole.assign(source="nih_model_labelled"), crops]).drop(columns="image")
    write_table(table.fillna(UNCERTAIN).convert_dtypes(), out / "labels.csv")


if __name__ == "__main__":
    cli.run(real_faults)
