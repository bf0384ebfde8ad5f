"""Plain Keras models, for your own `compile` and `fit`."""

from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np

from kit.files import PathLike, as_paths
from kit.imaging.preprocess import Preprocessing, prepare, to_input
from kit.imaging.reader import read_film
from kit.serving.bundle import open_bundle
from kit.systems import find_system


def build_model(
    system: str, preset: str = "fast", settings: Mapping[str, Any] | None = None
) -> keras.Model:
    """A system's network, with the preset's starting weights and frozen layers."""
    found = find_system(system)
    return found.build_model(found.configure(preset, settings))


def load_model(model: PathLike) -> keras.Model:
    """A bundle's network. A classifier gives calibrated probabilities, in its labels' order."""
    bundle = open_bundle(model)
    system = find_system(bundle.manifest.system)
    return system.load_model(system.settings.checked(bundle.manifest.settings), bundle)


def load_images(paths: PathLike | Sequence[PathLike], steps: Preprocessing) -> np.ndarray:
    """Films as a batch for these models."""
    return to_input(
        np.stack(
            [prepare(read_film(p, steps.least_side).pixels, steps)[0] for p in as_paths(paths)]
        )
    )
