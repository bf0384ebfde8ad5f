"""DenseNet with its batch statistics folded into the weights.

Huang et al., "Densely Connected Convolutional Networks", CVPR 2017.
https://arxiv.org/abs/1608.06993

Fine-tuning with fixed statistics takes less than half the time on a CPU, works at any batch size,
and leaves training and serving with the same function.
"""

import re
from collections.abc import Sequence
from pathlib import Path

import h5py
import keras
import numpy as np
from keras import layers

from kit.errors import KitError
from kit.networks.checkpoint import TORCH_PARTS, Checkpoint
from kit.networks.layers import ChannelAffine, Tensor

DEPTHS_121 = (6, 12, 24, 16)
TORCH_EPSILON = 1e-5
# Nothing renormalises these layers' outputs, and at the full rate their drift undoes the rest.
RATE_FACTORS = {
    "conv0": 0.02,
    **dict.fromkeys(("denseblock1", "transition1", "denseblock2", "transition2"), 0.2),
}
_KINDS = {"bn": "norm", "conv": "conv"}
_CONTEXT = "head_context"  # New layers, which train at the head's rate.
_KERAS_EPSILON = 1.001e-5


def build(image: Tensor, depths: Sequence[int] = DEPTHS_121, growth: int = 32) -> list[Tensor]:
    """The outputs of the stem, and of each dense block with the transition after it."""
    x = layers.ZeroPadding2D(3)(image)
    x = _convolution(2 * growth, 7, "conv0", strides=2, activation="relu")(x)
    x = layers.MaxPooling2D(3, strides=2)(layers.ZeroPadding2D(1)(x))
    outputs = [x]
    for number, depth in enumerate(depths, start=1):
        for position in range(1, depth + 1):
            x = _dense_layer(x, growth, f"denseblock{number}.denselayer{position}")
        last = number == len(depths)
        x = _normalise(x, "norm5") if last else _transition(x, f"transition{number}")
        outputs.append(x)
    return outputs


def load_tensors(model: keras.Model, tensors: Checkpoint, epsilon: float = TORCH_EPSILON) -> None:
    """Set the weights from tensors that are named and laid out as in timm and torchvision."""

    def affine(name: str, channels: int) -> list[np.ndarray]:
        return fixed_statistics(tensors, f"features.{name}", channels, epsilon)

    for layer in model.layers:
        if isinstance(layer, ChannelAffine):
            layer.set_weights(affine(layer.name, layer.scale.shape[0]))
        elif isinstance(layer, layers.Conv2D):
            kernel = tensors.value_for(layer.kernel, f"features.{layer.name}")
            if layer.use_bias:
                norm = layer.name.replace("conv0", "norm0").replace("conv1", "norm2")
                scale, shift = affine(norm, layer.filters)
                layer.set_weights([kernel * scale, shift])
            else:
                layer.set_weights([kernel])


def fixed_statistics(
    tensors: Checkpoint, name: str, channels: int, epsilon: float = TORCH_EPSILON
) -> list[np.ndarray]:
    """PyTorch's batch normalisation of that name, as a scale and a shift."""
    gamma, beta, mean, variance = (
        tensors.read(f"{name}.{part}", [channels])
        for part in ("weight", "bias", "running_mean", "running_var")
    )
    scale = gamma / np.sqrt(variance + epsilon)
    return [scale, beta - mean * scale]


def timm_name(layer: str) -> str | None:
    """timm's name for a layer of `keras.applications.DenseNet121`; `None` for its head."""
    if match := re.fullmatch(r"conv(\d)_block(\d+)_(\d)_(bn|conv)", layer):
        position = int(match[3]) + (match[4] == "bn")
        return f"denseblock{int(match[1]) - 1}.denselayer{match[2]}.{_KINDS[match[4]]}{position}"
    if match := re.fullmatch(r"pool(\d)_(bn|conv)", layer):
        return f"transition{int(match[1]) - 1}.{_KINDS[match[2]]}"
    return {"conv1_conv": "conv0", "conv1_bn": "norm0", "bn": "norm5"}.get(layer)


def _dense_layer(x: Tensor, growth: int, name: str) -> Tensor:
    new = _normalise(x, f"{name}.norm1")
    new = _convolution(4 * growth, 1, f"{name}.conv1", activation="relu")(new)
    new = _convolution(growth, 3, f"{name}.conv2", padding="same", use_bias=False)(new)
    return layers.Concatenate()([x, new])


def _transition(x: Tensor, name: str) -> Tensor:
    # Averaging commutes with a 1×1 convolution, and leaves it a quarter of the work.
    x = layers.AveragePooling2D(2)(_normalise(x, f"{name}.norm"))
    return _convolution(x.shape[-1] // 2, 1, f"{name}.conv", use_bias=False)(x)


def _normalise(x: Tensor, name: str) -> Tensor:
    return layers.Activation("relu")(ChannelAffine(name=name)(x))


def _convolution(filters: int, side: int, name: str, **options: object) -> keras.Layer:
    return layers.Conv2D(filters, side, name=name, kernel_initializer="he_normal", **options)


def context_top(features: Tensor, width: int = 192) -> Tensor:
    """A small top for a frozen CNN, in which each patch also knows the layout of the whole image.

    A pretrained CNN's own top has learned to ignore position and turns, which are what faults of
    posture consist of. A ViT gets the same knowledge from its positions and attention.
    """

    def normalise(x: Tensor, name: str) -> Tensor:
        return layers.BatchNormalization(momentum=0.9, name=f"{_CONTEXT}_{name}_norm")(x)

    def convolve(x: Tensor, name: str, filters: int, side: int = 3, strides: int = 1) -> Tensor:
        x = layers.Conv2D(
            filters, side, strides, "same", use_bias=False, name=f"{_CONTEXT}_{name}"
        )(x)
        return layers.ReLU()(normalise(x, name))

    def dense(x: Tensor, name: str, activation: str | None = None) -> Tensor:
        return layers.Dense(4 * width // 3, activation, name=f"{_CONTEXT}_{name}")(x)

    patches = convolve(convolve(normalise(features, "input"), "mix", width, 1), "patches", width)
    coarse = convolve(convolve(patches, "halve", width, strides=2), "narrow", width // 3)
    layout = dense(layers.Dropout(0.1)(layers.Flatten()(coarse)), "layout", "relu")
    shared = layers.Reshape((1, 1, -1))(dense(layout, "shared"))
    return layers.ReLU()(dense(patches, "own") + shared)


def load_chexnet_h5(encoder: keras.Model, path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Set the encoder from CheXNet-Keras' `.h5`, and return its 14-way head's kernel and bias."""
    try:
        tensors, head = _read_h5(path)
        load_tensors(encoder, Checkpoint(tensors, path), _KERAS_EPSILON)
        return head["kernel"].reshape(1024, 14), head["bias"].reshape(14)
    except (OSError, KeyError, ValueError) as error:
        raise KitError(
            f"{path} is not CheXNet-Keras' DenseNet-121 with a 14-way head ({error})"
        ) from error


def _read_h5(path: Path) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    tensors, head = {}, {}
    with h5py.File(path, "r") as file:
        root = file.get("model_weights", file)
        for layer in map(_text, root.attrs["layer_names"]):
            for name in map(_text, root[layer].attrs["weight_names"]):
                value, part = root[layer][name][()], name.split("/")[-1].split(":")[0]
                if unit := timm_name(layer.replace("/", "_")):
                    theirs = f"features.{unit}.{TORCH_PARTS[part]}"
                    tensors[theirs] = value.transpose(3, 2, 0, 1) if part == "kernel" else value
                else:
                    head[part] = value
    return tensors, head


def _text(name: str | bytes) -> str:
    return name.decode() if isinstance(name, bytes) else name
