"""Reads the `.h5` weights of CheXNet-Keras: Keras' DenseNet-121 and a 14-way dense layer."""

import re
from pathlib import Path

import h5py
import keras
import numpy as np

from kit.errors import KitError
from kit.networks import densenet

_KERAS_EPSILON = 1.001e-5
_PARTS = {
    "kernel": "weight",
    "gamma": "weight",
    "beta": "bias",
    "moving_mean": "running_mean",
    "moving_variance": "running_var",
}
_KINDS = {"bn": "norm", "conv": "conv"}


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
                if timm_name := _timm_name(layer.replace("/", "_")):
                    value = value.transpose(3, 2, 0, 1) if part == "kernel" else value
                    tensors[f"features.{timm_name}.{_PARTS[part]}"] = value
                else:
                    head[part] = value
    return tensors, head


def _timm_name(layer: str) -> str | None:
    if match := re.fullmatch(r"conv(\d)_block(\d+)_(\d)_(bn|conv)", layer):
        position = int(match[3]) + (match[4] == "bn")
        return f"denseblock{int(match[1]) - 1}.denselayer{match[2]}.{_KINDS[match[4]]}{position}"
    if match := re.fullmatch(r"pool(\d)_(bn|conv)", layer):
        return f"transition{int(match[1]) - 1}.{_KINDS[match[2]]}"
    return {"conv1_conv": "conv0", "conv1_bn": "norm0", "bn": "norm5"}.get(layer)


def _text(name: str | bytes) -> str:
    return name.decode() if isinstance(name, bytes) else name
