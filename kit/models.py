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
from kit.training import weights


def build_model(
    system: str, preset: str = "fast", settings: Mapping[str, Any] | None = None
) -> keras.Model:
    """Image → probabilities, with the preset's starting weights and frozen layers."""
    found = find_system(system)
    chosen = found.configure(preset, settings)
    labels = chosen.labels or found.usual_labels
    network = found.network(chosen, len(labels))
    weights.load_start(network, chosen.backbone, labels, *weights.locate_start(chosen))
    network.freeze(chosen.trained_blocks)
    return network.probability_model()


def load_model(model: PathLike) -> keras.Model:
    """Image → a bundle's calibrated probabilities, in the order of its labels."""
    bundle = open_bundle(model)
    system = find_system(bundle.manifest.system)
    settings = system.settings.checked(bundle.manifest.settings)
    network = system.network(settings, len(bundle.manifest.labels))
    weights.restore(network, bundle)
    network.freeze(settings.trained_blocks)
    return network.probability_model(bundle.manifest.rules)


def load_images(paths: PathLike | Sequence[PathLike], steps: Preprocessing) -> np.ndarray:
    """Films as a batch for these models."""
    return to_input(np.stack([prepare(read_film(p).pixels, steps)[0] for p in as_paths(paths)]))
