"""Image encoders by name, all behind one interface."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import keras
from keras import layers, ops

from kit.errors import KitError
from kit.networks import comparison, densenet, hub, resnet, seresnext, vit
from kit.networks.layers import IMAGENET_MEAN, IMAGENET_STD, GreyToRgb, PatchDropout, Tensor

_imagenet_rgb = partial(GreyToRgb, IMAGENET_MEAN, IMAGENET_STD)
_symmetric_rgb = partial(GreyToRgb, (0.5,) * 3, (0.5,) * 3)
_clip_rgb = partial(GreyToRgb, (0.481455, 0.457828, 0.408211), (0.26863, 0.261303, 0.275777))


@dataclass(frozen=True)
class Encoder:
    """The tensors of a backbone, from a grey image in [-1, 1]."""

    image: Tensor
    blocks: list[Tensor]  # Each block's output: the places where the frozen part can end.
    features: Tensor  # One vector a film.
    feature_map: Tensor  # A CNN's last; a ViT's patches, or its class token's attention.

    def model(self) -> keras.Model:
        return keras.Model(self.image, self.features)


@dataclass(frozen=True)
class EncoderOptions:
    size: int
    trained_blocks: int | None = None
    patch_dropout: float = 0.0
    patch_tokens: bool = False  # A ViT's grid holds its patch tokens.


@dataclass(frozen=True)
class Backbone:
    build: Callable[[Tensor, EncoderOptions], Encoder]
    load: Callable[[keras.Model, Path], None]
    weights: str = "random"  # The pretrained weights that it starts from by default.
    rgb: Callable[[], keras.Layer] = _imagenet_rgb
    spec: vit.VitSpec | None = None
    rate_factors: Mapping[str, float] = field(default_factory=dict)  # By a layer name's start.


def build_encoder(name: str, options: EncoderOptions) -> Encoder:
    """The backbone with random weights."""
    image = keras.Input((options.size, options.size, 1), name="image")
    return find_backbone(name).build(image, options)


def find_backbone(name: str) -> Backbone:
    if name not in BACKBONES:
        raise KitError(f"no backbone is named {name!r}; choose from {', '.join(BACKBONES)}")
    return BACKBONES[name]


def _vit(
    spec: vit.VitSpec, rgb: Callable[[], keras.Layer], image: Tensor, options: EncoderOptions
) -> Encoder:
    trained = spec.depth if options.trained_blocks is None else options.trained_blocks
    blocks = [vit.embed(rgb()(image), spec)]
    for index in range(spec.depth):
        tokens = blocks[-1]
        if options.patch_dropout and index == max(0, spec.depth - trained):
            tokens = PatchDropout(options.patch_dropout, name="patch_dropout")(tokens)
        class_token_only = index == spec.depth - 1 and not options.patch_tokens
        tokens, attention = vit.block(spec, index, class_token_only)(tokens)
        blocks.append(tokens)
    side = vit.grid_side(options.size, spec.patch, spec.patch)
    if options.patch_tokens:
        blocks[-1] = vit.final_norm(spec)(blocks[-1])
        grid = layers.Reshape((side, side, spec.width))(blocks[-1][:, 1:])
        return Encoder(image, blocks, blocks[-1][:, 0], grid)
    blocks[-1] = vit.final_norm(spec)(blocks[-1][:, 0])
    grid = layers.Reshape((side, side, 1))(ops.mean(attention[:, :, 1:], axis=1))
    return Encoder(image, blocks, blocks[-1], grid)


def _load_vit(spec: vit.VitSpec, model: keras.Model, folder: Path) -> None:
    config = hub.read_config(folder)
    if (found := vit.read_spec(config)) != spec:
        fitting = [name for name, backbone in BACKBONES.items() if backbone.spec == found]
        if fitting:
            raise KitError(f"these weights are for another ViT; add --set backbone={fitting[0]}")
        raise KitError(f"these weights are for {found}, but the backbone is {spec}")
    vit.load_tensors(model, config, hub.read_tensors(folder))


def _vit_backbone(spec: vit.VitSpec, rgb: Callable[[], keras.Layer], weights: str) -> Backbone:
    return Backbone(partial(_vit, spec, rgb), partial(_load_vit, spec), weights, rgb, spec)


def _pooled(image: Tensor, blocks: list[Tensor]) -> Encoder:
    return Encoder(image, blocks, layers.GlobalAveragePooling2D()(blocks[-1]), blocks[-1])


def _densenet(depths: tuple[int, ...], growth: int, image: Tensor, _: EncoderOptions) -> Encoder:
    return _pooled(image, densenet.build(_imagenet_rgb()(image), depths, growth))


def _load_densenet(model: keras.Model, folder: Path) -> None:
    densenet.load_tensors(model, hub.read_tensors(folder))


def _resnet(stages: int, image: Tensor, _: EncoderOptions) -> Encoder:
    return _pooled(image, resnet.build(_imagenet_rgb()(image), stages))


def _load_resnet(model: keras.Model, folder: Path) -> None:
    resnet.load_tensors(model, hub.read_tensors(folder))


def _seresnext(image: Tensor, _: EncoderOptions) -> Encoder:
    return _pooled(image, seresnext.build(_imagenet_rgb()(image), seresnext.SeResNextSpec()))


def _load_seresnext(model: keras.Model, folder: Path) -> None:
    seresnext.load_tensors(model, hub.read_tensors(folder))


def _with_context(
    depths: tuple[int, ...], growth: int, width: int, image: Tensor, _: EncoderOptions
) -> Encoder:
    """DenseNet's first blocks, each with its transition, under a new top."""
    blocks = densenet.build(_imagenet_rgb()(image), (*depths, 1), growth)[:-1]
    return _pooled(image, [*blocks, densenet.context_top(blocks[-1], width)])


def _load_below_context(model: keras.Model, folder: Path) -> None:
    last = [layer for layer in model.layers if layer.name.startswith("transition")][-1]
    _load_densenet(keras.Model(model.input, last.output), folder)


def _comparison(name: str, image: Tensor, options: EncoderOptions) -> Encoder:
    rgb = _symmetric_rgb() if name == "inception_v3" else _imagenet_rgb()
    return _pooled(image, comparison.build(name, rgb(image)))


def _load_comparison(name: str, model: keras.Model, folder: Path) -> None:
    comparison.load_tensors(name, model, hub.read_tensors(folder))


def _comparison_backbone(name: str, weights: str) -> Backbone:
    return Backbone(partial(_comparison, name), partial(_load_comparison, name), weights)


_DINOV2_S = vit.VitSpec(384, 12, 6, 1536, patch=14, epsilon=1e-6, layer_scale=True)
_CLIP_B16 = vit.VitSpec(epsilon=1e-5, activation="quick_gelu", normalise_embedding=True)
_TINY_VIT = vit.VitSpec(32, 2, 2, 64, patch=8, epsilon=1e-6)

BACKBONES = {
    "vit_b16": _vit_backbone(vit.VitSpec(), _symmetric_rgb, "google/vit-base-patch16-224"),
    "dinov2_s": _vit_backbone(_DINOV2_S, _imagenet_rgb, "facebook/dinov2-small"),
    "clip_b16": _vit_backbone(_CLIP_B16, _clip_rgb, "openai/clip-vit-base-patch16"),
    "tiny_vit": _vit_backbone(_TINY_VIT, _symmetric_rgb, "random"),
    "densenet121": Backbone(
        partial(_densenet, densenet.DEPTHS_121, 32),
        _load_densenet,
        "timm/densenet121.tv_in1k",
        rate_factors=densenet.RATE_FACTORS,
    ),
    "densenet_context": Backbone(
        partial(_with_context, densenet.DEPTHS_121[:2], 32, 192),
        _load_below_context,
        "timm/densenet121.tv_in1k",
        rate_factors=densenet.RATE_FACTORS,
    ),
    "tiny_context": Backbone(partial(_with_context, (1,), 8, 24), _load_below_context),
    "densenet121_bn": _comparison_backbone("densenet121_bn", "timm/densenet121.tv_in1k"),
    "tiny_densenet": Backbone(partial(_densenet, (2, 2), 12), _load_densenet),
    "seresnext101": Backbone(_seresnext, _load_seresnext, "timm/seresnext101_32x4d.gluon_in1k"),
    "resnet14": Backbone(partial(_resnet, 3), _load_resnet, "timm/resnet18.tv_in1k"),
    "resnet18": Backbone(partial(_resnet, 4), _load_resnet, "timm/resnet18.tv_in1k"),
    "resnet50": _comparison_backbone("resnet50", "timm/resnet50.a1_in1k"),
    "vgg16": _comparison_backbone("vgg16", "timm/vgg16.tv_in1k"),
    "vgg19": _comparison_backbone("vgg19", "timm/vgg19.tv_in1k"),
    "inception_v3": _comparison_backbone("inception_v3", "timm/inception_v3.tv_in1k"),
}
