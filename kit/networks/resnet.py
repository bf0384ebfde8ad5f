"""ResNet-18 with its batch statistics fixed, as `densenet.py` has them.

He et al., "Deep Residual Learning for Image Recognition", CVPR 2016.
https://arxiv.org/abs/1512.03385
"""

import re

import keras
from keras import layers

from kit.errors import KitError
from kit.networks.checkpoint import Checkpoint
from kit.networks.densenet import fixed_statistics
from kit.networks.layers import ChannelAffine, Tensor

_WIDTHS = (64, 128, 256, 512)


def build(image: Tensor, stages: int) -> list[Tensor]:
    """The outputs of the stem, and of the first `stages` of the four. Layers have timm's names."""
    x = layers.ReLU()(_convolve(image, _WIDTHS[0], 7, 2, "conv1"))
    outputs = [layers.MaxPooling2D(3, strides=2)(layers.ZeroPadding2D(1)(x))]
    for number, width in enumerate(_WIDTHS[:stages], start=1):
        x = _basic_block(outputs[-1], width, min(number, 2), f"layer{number}.0")
        outputs.append(_basic_block(x, width, 1, f"layer{number}.1"))
    return outputs


def load_tensors(model: keras.Model, tensors: Checkpoint) -> None:
    if "layer1.2.conv1.weight" in tensors:  # It has all of ours, and more.
        raise KitError(f"the weights in {tensors.path} are of a deeper ResNet than resnet18")
    for layer in model.layers:
        if isinstance(layer, ChannelAffine):
            layer.set_weights(fixed_statistics(tensors, layer.name, layer.scale.shape[0]))
        elif isinstance(layer, layers.Conv2D):
            tensors.load(layer, layer.name)


def _basic_block(x: Tensor, width: int, stride: int, name: str) -> Tensor:
    new = layers.ReLU()(_convolve(x, width, 3, stride, f"{name}.conv1"))
    new = _convolve(new, width, 3, 1, f"{name}.conv2")
    shortcut = x if stride == 1 else _convolve(x, width, 1, stride, f"{name}.downsample.0")
    return layers.ReLU()(shortcut + new)


def _convolve(x: Tensor, width: int, side: int, stride: int, name: str) -> Tensor:
    """With its normalisation. With a stride, Keras' `same` would pad one side only."""
    if stride > 1 and side > 1:
        x = layers.ZeroPadding2D(side // 2)(x)
    padding = "valid" if stride > 1 else "same"
    x = layers.Conv2D(width, side, stride, padding, use_bias=False, name=name)(x)
    return ChannelAffine(name=re.sub(r"0$", "1", name.replace("conv", "bn")))(x)
