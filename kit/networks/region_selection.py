"""A ViT with overlapping patches, whose last block sees only the most attended ones."""

from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras import layers, ops

from kit.errors import KitError
from kit.networks import vit
from kit.networks.backbones import Encoder, find_backbone
from kit.networks.layers import Shape, Tensor


@dataclass(frozen=True)
class RegionOptions:
    size: int
    stride: int | None
    regions: int  # Patches kept for each head; 0 keeps them all.
    class_token_alone: bool
    dropout: float
    trained_blocks: int | None


@dataclass(frozen=True)
class RegionEncoder(Encoder):
    patches: Tensor  # Rows × columns × width: the patch tokens that selection chooses from.
    selected: Tensor | None  # Left, top, right and bottom of each kept patch, in fractions.


@keras.saving.register_keras_serializable("kit")
class RegionSelection(keras.Layer):
    """The class token and each head's most attended patches, and those patches' numbers."""

    def __init__(self, regions: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.regions = regions

    def call(self, tokens: Tensor, attention: Tensor) -> tuple[Tensor, Tensor]:
        _, heads, count = attention.shape
        _, best = ops.top_k(ops.cast(attention[:, :, 1:], "float32"), self.regions)
        chosen = ops.reshape(best, (-1, heads * self.regions))
        # A product with one-hot rows is a gather that every backend and LiteRT run well.
        kept = ops.matmul(ops.one_hot(chosen + 1, count, dtype=tokens.dtype), tokens)
        return ops.concatenate([tokens[:, :1], kept], axis=1), chosen

    def compute_output_spec(self, tokens: Tensor, attention: Tensor) -> tuple[Tensor, Tensor]:
        kept = attention.shape[1] * self.regions
        shape: Shape = (tokens.shape[0], 1 + kept, tokens.shape[2])
        return keras.KerasTensor(shape, self.compute_dtype), keras.KerasTensor(
            (shape[0], kept), "int32"
        )


@keras.saving.register_keras_serializable("kit")
class PatchBoxes(keras.Layer):
    """Patch numbers → left, top, right and bottom, in fractions of the image."""

    def __init__(self, size: int, patch: int, stride: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        starts = np.arange(vit.grid_side(size, patch, stride)) * stride
        self.boxes = [
            [x / size, y / size, (x + patch) / size, (y + patch) / size]
            for y in starts
            for x in starts
        ]

    def call(self, numbers: Tensor) -> Tensor:
        return ops.take(ops.array(self.boxes, "float32"), numbers, axis=0)


def build(backbone: str, options: RegionOptions) -> RegionEncoder:
    found = find_backbone(backbone)
    if found.spec is None:
        raise KitError(f"region selection needs a ViT backbone, not {backbone}")
    spec, stride = found.spec, options.stride or found.spec.patch
    if stride > spec.patch:
        raise KitError(f"stride={stride} would skip pixels; {backbone} has {spec.patch} px patches")
    image = keras.Input((options.size, options.size, 1), name="image")
    tokens, attention = vit.embed(found.rgb()(image), spec, stride), None
    blocks = [tokens]
    for index in range(spec.depth - 1):
        tokens, row = vit.block(
            spec, index, dropout=options.dropout * _trains(index, spec, options)
        )(tokens)
        attention = row if attention is None else attention + row
        blocks.append(tokens)
        if _trains(index + 1, spec, options) and not _trains(index, spec, options):
            # The frozen part ends here, and its output has to carry the attention so far.
            blocks[-1] = ops.concatenate([tokens, ops.transpose(attention, (0, 2, 1))], axis=-1)
            tokens = blocks[-1][:, :, : spec.width]
            attention = ops.transpose(blocks[-1][:, :, spec.width :], (0, 2, 1))
    assert attention is not None
    side = vit.grid_side(options.size, spec.patch, stride)
    grid = layers.Reshape((side, side, 1))(ops.mean(attention[:, :, 1:], axis=1))
    patches, selected = layers.Reshape((side, side, spec.width))(tokens[:, 1:]), None
    if options.regions:
        tokens, chosen = RegionSelection(options.regions)(tokens, attention)
        selected = PatchBoxes(options.size, spec.patch, stride, dtype="float32")(chosen)
    tokens, _ = vit.block(spec, spec.depth - 1, options.class_token_alone, options.dropout)(tokens)
    tokens = vit.final_norm(spec)(tokens)
    if not options.regions and not options.class_token_alone:
        tokens = ops.stack([tokens[:, 0], ops.mean(tokens[:, 1:], axis=1)], axis=1)
    features = layers.Flatten()(tokens)
    return RegionEncoder(image, [*blocks, features], features, grid, patches, selected)


def _trains(index: int, spec: vit.VitSpec, options: RegionOptions) -> bool:
    return options.trained_blocks is None or index >= spec.depth - options.trained_blocks
