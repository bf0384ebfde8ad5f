"""Copy a run's bundle into `saved_models/`: `python tools/ship.py RUN [--without-weights]`."""

from pathlib import Path

from kit import cli
from kit.serving.bundle import ENCODER_FOLDER, WEIGHTS_FILE, open_bundle, write_bundle


def ship(run: Path, without_weights: bool = False) -> None:
    bundle = open_bundle(run)
    # A shipped bundle stands on the shipped chexnet, so it needs no copy of that.
    files = {
        n: content for n, content in bundle.files().items() if Path(n).parent.name != ENCODER_FOLDER
    }
    if without_weights:
        del files[WEIGHTS_FILE]
    target = Path(__file__).parents[1] / "saved_models" / bundle.manifest.system
    print(write_bundle(target, bundle.manifest, files).folder)


if __name__ == "__main__":
    cli.run(ship)
