"""A ViT with overlapping patches, region selection and a token for the patient's data.

Huang et al., "Research and implementation of multi-disease diagnosis on chest X-ray based on vision
transformer", Quantitative Imaging in Medicine and Surgery, 2024,
https://doi.org/10.21037/qims-23-1280
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras import layers, ops

from kit.datasets.patient import Patient
from kit.errors import KitError
from kit.labels import FINDINGS
from kit.networks import vit
from kit.networks.backbones import Encoder, find_backbone
from kit.networks.layers import Shape, SoftMaximumPooling, Tensor
from kit.systems.vit14.presets import PRESETS, Vit14Settings
from kit.training.network import LAST_LAYER, PATIENT, Network, scores_layer
from kit.training.stage import HEAD
from kit.training.weights import pretrained


def build_vit14(
    labels: Sequence[str] = FINDINGS,
    *,
    backbone: str = "vit_b16",
    size: int = 224,
    stride: int | None = 12,
    regions: int = 1,
    patient_data: str = "with_history",
    dropout: float = 0.1,
    weights: str = "",
) -> keras.Model:
    """The ViT of Huang et al. (2024, Figure 2), https://doi.org/10.21037/qims-23-1280, uncompiled.

    It takes (films, size, size, 1) in [-1, 1] and, unless `patient_data` is `none`, each film's
    `Patient(...).vector(labels)`. It gives a sigmoid for each of `labels`.

    Args:
        labels: The findings, of which a film has any number (Table 1).
        backbone: A ViT. It, `size` and `dropout` are from the paper's "parameter configuration".
        size: The side of the input, in pixels.
        stride: Between the 16 px patches. 12 overlaps them by 4, and gives 324 by Eq. 1. The
            paper prints 4, and compares 14, 12 and 8 in Table 7.
        regions: The patches that each head passes to the last block, by the attention that Eq. 7
            sums (Eq. 8, Table 9). 0 passes them all.
        patient_data: `with_history` (Figure 4, Eq. 10); or the ablations `without_history`
            (Table 12) and `none` (Table 10).
        dropout: In the blocks, and before the classifier.
        weights: A Hugging Face id, a folder, a bundle or `random`; by default the backbone's
            ImageNet weights, with the positions resized to the new grid.

    Example:
        >>> build_vit14(weights="random").input_shape
        [(None, 224, 224, 1), (None, 18)]
    """
    settings = Vit14Settings.of_preset(
        PRESETS["paper"],
        labels=labels,
        backbone=backbone,
        size=size,
        stride=stride,
        regions=regions,
        patient_data=patient_data,
        dropout=dropout,
        weights=weights,
    )
    return pretrained(stack_layers, settings, settings.labels).probability_model()


def stack_layers(settings: Vit14Settings, label_count: int) -> Network:
    if settings.trained_blocks == 0 or settings.patch_dropout:
        raise KitError("vit14 needs trained_blocks of 1 or more, and patch_dropout=0")
    encoder = region_encoder(settings)
    features = layers.Dropout(settings.dropout)(encoder.features)
    logits, activation_maps = scores_layer(label_count, LAST_LAYER)(features), encoder.feature_map
    if settings.patch_scores:
        patches = layers.LayerNormalization(name=f"{HEAD}_patch_norm")(encoder.patches)
        activation_maps = scores_layer(label_count, f"{LAST_LAYER}_of_patches", start=0)(patches)
        logits += SoftMaximumPooling(settings.pooling_sharpness, dtype="float32")(activation_maps)
    patient = None if settings.patient_data == "none" else _patient_network(settings, label_count)
    return Network(encoder, logits, activation_maps, False, encoder.selected, patient)


def _patient_network(settings: Vit14Settings, label_count: int) -> keras.Model:
    """What the patient token adds to the logits, beyond what an unknown patient's would.

    A dense layer over joined tokens is the sum of one over each, so the patient's part can be a
    graph of its own: other patient data then needs no second look at the image.
    """
    unknown = Patient().vector(["any label"] * label_count)
    known = keras.Input(unknown.shape, name="patient")
    used = np.arange(len(unknown)) < (
        len(unknown) if settings.patient_data == "with_history" else 3
    )
    x = layers.Rescaling(used.astype(float).tolist())(known)
    x = ops.stack([x, layers.Rescaling(0.0, unknown.tolist())(known)], axis=1)
    for units in (512, 1024, 768):
        x = layers.Dense(units, name=f"{PATIENT}_{units}")(x)
        x = layers.ReLU()(layers.LayerNormalization(name=f"{PATIENT}_{units}_norm")(x))
    scores = scores_layer(label_count, f"{PATIENT}_scores", start=0)(x)
    return keras.Model(known, scores[:, 0] - scores[:, 1])


@dataclass(frozen=True)
class RegionEncoder(Encoder):
    patches: Tensor  # Rows × columns × width: the patch tokens that selection chooses from.
    selected: Tensor | None  # Left, top, right and bottom of each kept patch, in fractions.


def region_encoder(settings: Vit14Settings) -> RegionEncoder:
    """A ViT with overlapping patches, whose last block sees only the most attended ones."""
    backbone, found = settings.backbone, find_backbone(settings.backbone)
    if found.spec is None:
        raise KitError(f"region selection needs a ViT backbone, not {backbone}")
    spec, stride = found.spec, settings.stride or found.spec.patch
    if stride > spec.patch:
        raise KitError(f"stride={stride} would skip pixels; {backbone} has {spec.patch} px patches")
    image = keras.Input((settings.size, settings.size, 1), name="image")
    tokens, attention = vit.embed(found.rgb()(image), spec, stride), None
    blocks = [tokens]
    for index in range(spec.depth - 1):
        tokens, row = vit.block(
            spec, index, dropout=settings.dropout * _trains(index, spec, settings)
        )(tokens)
        attention = row if attention is None else attention + row
        blocks.append(tokens)
        if _trains(index + 1, spec, settings) and not _trains(index, spec, settings):
            # The frozen part ends here, and its output has to carry the attention so far.
            blocks[-1] = ops.concatenate([tokens, ops.transpose(attention, (0, 2, 1))], axis=-1)
            tokens = blocks[-1][:, :, : spec.width]
            attention = ops.transpose(blocks[-1][:, :, spec.width :], (0, 2, 1))
    assert attention is not None
    side = vit.grid_side(settings.size, spec.patch, stride)
    grid = layers.Reshape((side, side, 1))(ops.mean(attention[:, :, 1:], axis=1))
    patches, selected = layers.Reshape((side, side, spec.width))(tokens[:, 1:]), None
    if settings.regions:
        tokens, chosen = RegionSelection(settings.regions)(tokens, attention)
        selected = PatchBoxes(settings.size, spec.patch, stride, dtype="float32")(chosen)
    tokens, _ = vit.block(spec, spec.depth - 1, settings.class_token_alone, settings.dropout)(
        tokens
    )
    tokens = vit.final_norm(spec)(tokens)
    if not settings.regions and not settings.class_token_alone:
        tokens = ops.stack([tokens[:, 0], ops.mean(tokens[:, 1:], axis=1)], axis=1)
    features = layers.Flatten()(tokens)
    return RegionEncoder(image, [*blocks, features], features, grid, patches, selected)


def _trains(index: int, spec: vit.VitSpec, settings: Vit14Settings) -> bool:
    return settings.trained_blocks is None or index >= spec.depth - settings.trained_blocks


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
