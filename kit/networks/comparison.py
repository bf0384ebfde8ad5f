"""The CNNs of keras-hub and Keras, cut into blocks, with timm's weights."""

from itertools import pairwise
from pathlib import Path

import keras
import keras_hub
from keras import layers

from kit.networks import densenet, hub
from kit.networks.layers import Tensor, leaf_layers

_VGG_DEPTHS = {"vgg16": [2, 2, 3, 3, 3], "vgg19": [2, 2, 4, 4, 4]}
_ANY_SIZE = (None, None, 3)


def build(name: str, image: Tensor) -> list[Tensor]:
    """The output of each block."""
    if name == "resnet50":
        whole = keras_hub.models.ResNetBackbone(
            [64], [7], [64, 128, 256, 512], [3, 4, 6, 3], [1, 2, 2, 2], "bottleneck_block"
        )
        ends = list(whole.pyramid_outputs.values())
    elif name == "densenet121_bn":
        # keras-hub's DenseNet pads its stem on one side, and so differs from timm's.
        whole = keras.applications.DenseNet121(False, weights=None, input_shape=_ANY_SIZE)
        for layer in whole.layers:
            if isinstance(layer, layers.BatchNormalization):
                layer.epsilon = densenet.TORCH_EPSILON
        ends = [
            whole.get_layer(f"pool{number}_pool").output for number in (2, 3, 4)
        ] + whole.outputs
    elif name == "inception_v3":
        whole = _inception()
        ends = [whole.get_layer(f"mixed{number}").output for number in (2, 7, 10)]
    else:
        whole = keras_hub.models.VGGBackbone(_VGG_DEPTHS[name], [64, 128, 256, 512, 512], _ANY_SIZE)
        ends = [whole.get_layer(f"block{number}_pool").output for number in range(1, 6)]
    outputs = [image]
    for start, end in pairwise([whole.inputs[0], *ends]):
        outputs.append(keras.Model(start, end)(outputs[-1]))
    return outputs[1:]


def load(name: str, model: keras.Model, folder: Path) -> None:
    if name == "inception_v3":
        _load_inception(model, folder)
    elif name == "densenet121_bn":
        _load_densenet(model, folder)
    else:
        pretrained = keras_hub.models.Backbone.from_preset(str(folder))
        for layer in leaf_layers(model):
            layer.set_weights(pretrained.get_layer(layer.name).get_weights())


def _load_densenet(model: keras.Model, folder: Path) -> None:
    tensors = hub.read_tensors(folder)
    for layer in leaf_layers(model):
        for weight in layer.weights:
            value = tensors[str(densenet.timm_name(layer.name, weight.name))]
            weight.assign(value.transpose(2, 3, 1, 0) if value.ndim == 4 else value)


def _inception() -> keras.Model:
    """Keras' InceptionV3 with timm's learned scales and zero-padded averages."""
    original = keras.applications.InceptionV3(False, weights=None, input_shape=_ANY_SIZE)
    names: dict[str, str] = {}
    for kind, prefix in ((layers.Conv2D, "conv"), (layers.BatchNormalization, "norm")):
        # Keras numbers layers as it makes them, from wherever the process has got to.
        made = [layer.name for layer in original.layers if isinstance(layer, kind)]
        made.sort(key=lambda name: (len(name), name))
        names |= {name: f"{prefix}{number}" for number, name in enumerate(made)}

    def as_in_timm(layer: keras.Layer) -> keras.Layer:
        if isinstance(layer, layers.AveragePooling2D):
            return keras.Sequential([layers.ZeroPadding2D(1), layers.AveragePooling2D(3, 1)])
        config = layer.get_config() | {"name": names.get(layer.name, layer.name)}
        if isinstance(layer, layers.BatchNormalization):
            config["scale"] = True
        return type(layer).from_config(config)

    return keras.models.clone_model(original, clone_function=as_in_timm)


def _load_inception(model: keras.Model, folder: Path) -> None:
    tensors = hub.read_tensors(folder)
    units = [
        name.removesuffix(".conv.weight")
        for name in tensors
        if name.endswith(".conv.weight") and not name.startswith("AuxLogits")
    ]
    units.sort(key=lambda unit: unit.replace("5x5", "2x2"))  # The order in which both build them.
    ours = {layer.name: layer for layer in leaf_layers(model)}
    for number, unit in enumerate(units):
        ours[f"conv{number}"].set_weights([tensors[f"{unit}.conv.weight"].transpose(2, 3, 1, 0)])
        parts = ("weight", "bias", "running_mean", "running_var")
        ours[f"norm{number}"].set_weights([tensors[f"{unit}.bn.{part}"] for part in parts])
