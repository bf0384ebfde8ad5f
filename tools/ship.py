"""Copy a run's bundle into `saved_models/`: `python tools/ship.py NAME RUN`.

Its card gets the commands below. Each model needs those before it to be shipped first.
"""

from pathlib import Path

import numpy as np
import safetensors.numpy

from kit import cli
from kit.serving.bundle import ENCODER_FOLDER, WEIGHTS_FILE, Bundle, open_bundle, write_bundle
from kit.serving.gate import ALLOWANCE

_CHILDREN = "python tools/children.py EIGHT_CLASS.csv children.csv --where source=kermany"
_POOL = "--data NIH --data NIH_MORE --data RSNA --data children.csv"
_CHECK = "--radiologists NIH_EXPERT"
_GATE = (
    "python tools/fit_gate.py run --data NIH --data EIGHT_CLASS.csv --body-parts UNIFESP/parts.csv"
)


def _train(system: str, data: str, preset: str = "shipped", out: str = "run") -> str:
    return f"python -m kit.train {system} --preset {preset} {data} --out {out}"


COMMANDS = {
    "anatomy": [_train("anatomy", "--data WINGSPAN")],
    "chexnet": [_CHILDREN, _train("chexnet", _POOL), _GATE],
    "vit14": [_CHILDREN, _train("vit14", _POOL)],
    "ensemble": [
        _CHILDREN,
        f"python tools/fit_ensemble.py chexnet vit14 {_POOL} {_CHECK} --out run",
    ],
    "screen": [_CHILDREN, _train("chexnet", _POOL, "screen"), _GATE],
    "vit8": [
        _train("vit14", "--data NIH", "overlapping", "start"),
        _train("vit8", "--data EIGHT_CLASS.csv --set weights=start", out="trained"),
        "python -m kit.calibrate trained --data EIGHT_CLASS.csv --prevalence tempered --out run",
    ],
    "report": [_train("report", "--data NIH --reports OPENI")],
    "fusion": [_train("fusion", "--data NIH --reports OPENI")],
    "quality": [
        "python tools/real_faults.py NIH NIH_MORE real --unifesp UNIFESP",
        _train("quality", "--data real --data real/for_simulator"),
    ],
}
_WITHOUT_WEIGHTS = ("screen", "vit8", "fusion", "quality")  # There is no room for them.
_IN_HALF_PRECISION = ("chexnet", "vit14")


def ship(name: str, run: Path) -> None:
    bundle = open_bundle(run)
    # It stands on a shipped classifier, so it needs no copy of that.
    files = {n: data for n, data in bundle.files().items() if Path(n).parent.name != ENCODER_FOLDER}
    if name in _WITHOUT_WEIGHTS:
        files.pop(WEIGHTS_FILE, None)
    if name in _IN_HALF_PRECISION:
        stored = (
            _whole(bundle) if name == "chexnet" else safetensors.numpy.load(files[WEIGHTS_FILE])
        )
        halved = {
            key: value.astype(np.float16, casting="same_kind") for key, value in stored.items()
        }
        assert all(np.isfinite(value).all() for value in halved.values())
        files[WEIGHTS_FILE] = safetensors.numpy.save(halved)
    commands = [*COMMANDS[name], f"python tools/ship.py {name} run"]
    details = bundle.manifest.details | {"shipped_as": name, "commands": commands, ALLOWANCE: 0.0}
    # Every shipped model reads a film inside a figure, also if it learned from none.
    steps = bundle.manifest.preprocessing.model_copy(update={"trim_margins": True})
    manifest = bundle.manifest.model_copy(update={"details": details, "preprocessing": steps})
    print(write_bundle(Path(__file__).parents[1] / "saved_models" / name, manifest, files).folder)


def _whole(bundle: Bundle) -> dict[str, np.ndarray]:
    """With the frozen layers, so that what starts from it needs no download."""
    from kit.systems.chexnet.train import SYSTEM
    from kit.training import weights

    settings = SYSTEM.settings_type.checked(bundle.manifest.settings)
    network = SYSTEM.stack_layers(settings, len(bundle.manifest.labels))
    weights.restore(network, bundle)
    return weights.values_of(network.model())


if __name__ == "__main__":
    cli.run(ship)
