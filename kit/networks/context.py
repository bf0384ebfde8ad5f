"""A small top for a frozen CNN, in which each patch also knows the layout of the whole image.

A pretrained CNN's own top has learned to ignore position and turns, which are what faults of
posture consist of. A ViT gets the same knowledge from its positions and attention.
"""

from keras import layers

from kit.networks.layers import Tensor

_NAME = "head_context"  # New layers, which train at the head's rate.


def build(features: Tensor, width: int = 192) -> Tensor:
    def normalise(x: Tensor, name: str) -> Tensor:
        return layers.BatchNormalization(momentum=0.9, name=f"{_NAME}_{name}_norm")(x)

    def convolve(x: Tensor, name: str, filters: int, side: int = 3, strides: int = 1) -> Tensor:
        x = layers.Conv2D(filters, side, strides, "same", use_bias=False, name=f"{_NAME}_{name}")(x)
        return layers.ReLU()(normalise(x, name))

    def dense(x: Tensor, name: str, activation: str | None = None) -> Tensor:
        return layers.Dense(4 * width // 3, activation, name=f"{_NAME}_{name}")(x)

    patches = convolve(convolve(normalise(features, "input"), "mix", width, 1), "patches", width)
    coarse = convolve(convolve(patches, "halve", width, strides=2), "narrow", width // 3)
    layout = dense(layers.Dropout(0.1)(layers.Flatten()(coarse)), "layout", "relu")
    shared = layers.Reshape((1, 1, -1))(dense(layout, "shared"))
    return layers.ReLU()(dense(patches, "own") + shared)
