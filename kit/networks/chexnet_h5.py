"""Reads the `.h5` weights of CheXNet-Keras: Keras' DenseNet-121 and a 14-way dense layer."""

from pathlib import Path

import h5py
import keras
import numpy as np

from kit.errors import KitError
from kit.networks import densenet

_KERAS_EPSILON = 1.001e-5


def load(encoder: keras.Model, path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Set the encoder's weights, and return the head's kernel and bias."""
    try:
        tensors, head = _read(path)
        densenet.load_tensors(encoder, tensors, _KERAS_EPSILON)
        return head["kernel"].reshape(1024, 14), head["bias"]
    except (OSError, KeyError, ValueError) as error:
        raise KitError(
            f"{path} is not CheXNet-Keras' DenseNet-121 with a 14-way head ({error})"
        ) from error


def _read(path: Path) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    tensors, head = {}, {}
    with h5py.File(path, "r") as file:
        root = file.get("model_weights", file)
        for layer in map(_text, root.attrs["layer_names"]):
            for name in map(_text, root[layer].attrs["weight_names"]):
                value, part = root[layer][name][()], name.split("/")[-1].split(":")[0]
                if timm_name := densenet.timm_name(layer.replace("/", "_"), part):
                    tensors[timm_name] = value.transpose(3, 2, 0, 1) if part == "kernel" else value
                else:
                    head[part] = value
    return tensors, head


def _text(name: str | bytes) -> str:
    return name.decode() if isinstance(name, bytes) else name
