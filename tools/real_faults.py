"""Make quality's data: `python tools/real_faults.py NIH_FOLDER... OUT [--unifesp FOLDER]`.

`labels.csv` joins the model-labelled tables in `benchmarks/` to your films, with the listed crops,
which Pillow cuts. `for_simulator/films.csv` lists other films to simulate faults on.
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
FACTS = ["path", "patient_id", "split", "view"]
_LEAST_SIDE = 224  # A smaller film would pass for a blurred one.
_HELD_OUT = {"val": 150, "test": 500}  # Films to simulate on.
# The simulator can neither mend nor measure these, and would call them absent.
_OWN_FAULTS = ["foreign_object", "apex_unclear", "sternoclavicular_asymmetry", "ribcage_asymmetry"]


def real_faults(nih: list[Path], out: Path, unifesp: Path | None = None) -> None:
    films = _films(nih)
    whole, crops = (films.merge(_labels(f"nih_{name}")) for name in ("faults", "crops"))
    (out / "crops").mkdir(parents=True, exist_ok=True)
    for _, crop in crops.iterrows():
        with Image.open(crop["path"]) as film:
            box = tuple((crop[EDGES] * list(film.size * 2)).map(round))
            film.crop(box).save(out / "crops" / crop["image"])
    crops = crops.drop(columns=EDGES).assign(path="crops/" + crops["image"], source="nih_cropped")
    parts = [whole.assign(source="nih_model_labelled"), crops]
    if unifesp:
        other = _films([unifesp]).merge(_labels("unifesp_faults"))
        other["patient_id"] = "unifesp_" + other["patient_id"]  # NIH has the same numbers.
        parts.append(other.assign(source="unifesp_model_labelled"))
    table = pd.concat(parts).drop(columns="image")
    write_table(table.fillna(UNCERTAIN).convert_dtypes(), out / "labels.csv")

    unlabelled = films[(films["split"] == "train") & ~films["image"].isin(whole["image"])]
    clean = whole[(whole["split"] != "train") & (whole[_OWN_FAULTS] != 1).all(axis=1)]
    bases = [
        unlabelled[unlabelled["path"].map(_short_side) >= _LEAST_SIDE],
        *(clean[clean["split"] == split].head(count) for split, count in _HELD_OUT.items()),
    ]
    write_table(pd.concat(bases)[FACTS].assign(source="nih"), out / "for_simulator" / "films.csv")


def _films(folders: list[Path]) -> pd.DataFrame:
    films = load_studies(folders).usable().table[FACTS]
    return films.assign(
        image=[f"{Path(path).stem}.png" for path in films["path"]],
        path=[str(Path(path).resolve()) for path in films["path"]],
    )


def _labels(name: str) -> pd.DataFrame:
    return pd.read_csv(BENCHMARKS / f"{name}_model_labelled.csv")


def _short_side(path: str) -> int:
    with Image.open(path) as film:
        return min(film.size)


if __name__ == "__main__":
    cli.run(real_faults)
