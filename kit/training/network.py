"""An image network, and what it is fitted to."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import keras
import numpy as np

from kit.networks.backbones import Encoder, EncoderOptions, build_encoder
from kit.networks.layers import ChannelAffine, Tensor
from kit.serving.classifier import FURTHER_LOGITS
from kit.serving.decisions import OperatingPoint
from kit.training.settings import Settings
from kit.training.stage import HEAD, LOGITS, PROBABILITIES, SampleIds, Sampler

LAST_LAYER = f"{HEAD}_scores"
PATIENT, MAPS = "patient", "maps"
START_LOGIT = math.log(0.07 / 0.93)


@dataclass(frozen=True)
class Network:
    encoder: Encoder
    logits: Tensor
    activation_maps: Tensor  # Rows × columns × labels, or × 1 for one that all labels share.
    multiclass: bool
    selected: Tensor | None = None  # The regions that it chose to look at.
    auxiliary: keras.Model | None = None  # Patient data or a report → what to add to the logits.

    def model(
        self, start: Tensor | None = None, outputs: Sequence[str] = (LOGITS, MAPS)
    ) -> keras.Model:
        """From the image, or from `start` inside the encoder, and any auxiliary input."""
        inputs = [self.encoder.image if start is None else start]
        tensors = {LOGITS: self.logits, MAPS: self.activation_maps}
        if self.auxiliary is not None:
            inputs.append(self.auxiliary.inputs[0])
            tensors[LOGITS] = self.logits + self.auxiliary.outputs[0]
        return keras.Model(
            inputs if len(inputs) > 1 else inputs[0], {name: tensors[name] for name in outputs}
        )

    def served_model(self, further: int = 0) -> keras.Model:
        """All that is served from the image alone. The last `further` labels are kept apart."""
        outputs = {
            LOGITS: self.logits,
            MAPS: self.activation_maps,
            "features": self.encoder.features,
        }
        if further:
            outputs[LOGITS], outputs[FURTHER_LOGITS] = (
                self.logits[:, :-further],
                self.logits[:, -further:],
            )
            if self.activation_maps.shape[-1] > 1:
                outputs[MAPS] = self.activation_maps[..., :-further]
        if self.encoder.feature_map.shape[-1] > 1:  # A CNN's feature map.
            outputs["grid"] = self.encoder.feature_map
        if self.selected is not None:
            outputs["selected"] = self.selected
        return keras.Model(self.encoder.image, outputs)

    def probability_model(self, points: Sequence[OperatingPoint] = ()) -> keras.Model:
        """Gives probabilities, calibrated by any operating points that are given."""
        model = self.model()
        logits = model.output[LOGITS]
        if points:
            calibration = ChannelAffine(name="calibration", trainable=False, dtype="float32")
            logits = calibration(logits)
            calibration.set_weights(list(np.transpose([(p.scale, p.bias) for p in points])))
        activate = keras.layers.Activation(self.activation, name=PROBABILITIES, dtype="float32")
        return keras.Model(model.input, activate(logits))

    @property
    def activation(self) -> str:
        return "softmax" if self.multiclass else "sigmoid"

    def frozen_output(self, trained_blocks: int | None) -> Tensor:
        """Where the frozen part ends and the part that trains begins."""
        blocks = self.encoder.blocks
        if trained_blocks is None or trained_blocks >= len(blocks):
            return self.encoder.image
        return blocks[-1 - trained_blocks]

    def freeze(self, trained_blocks: int | None) -> None:
        end = self.frozen_output(trained_blocks)
        if end is not self.encoder.image:
            keras.Model(self.encoder.image, end).trainable = False


@dataclass(frozen=True)
class Objective:
    """What a network is fitted to."""

    losses: Mapping[str, keras.losses.Loss]  # By the network's output.
    # A row, and the matrix from film to augmented image (both in fractions) → each loss's target.
    targets: Callable[[int, np.ndarray], dict[str, np.ndarray]]
    sampler: Sampler
    loss_weights: Mapping[str, float] = field(default_factory=dict)
    class_weight: dict[int, float] | None = None
    auxiliary: Callable[[SampleIds], np.ndarray] | None = None  # A batch's auxiliary input.
    skips_normals: bool = False  # An epoch draws only some of the films without a finding.


def encoder_for(settings: Settings) -> Encoder:
    options = EncoderOptions(settings.size, settings.trained_blocks, settings.patch_dropout)
    return build_encoder(settings.backbone, options)


def scores_layer(label_count: int, name: str, start: float = START_LOGIT) -> keras.Layer:
    """Starts from a plausible rate, so that no early step is spent on learning that."""
    bias = keras.initializers.Constant(start)
    return keras.layers.Dense(
        label_count, kernel_initializer="zeros", bias_initializer=bias, name=name, dtype="float32"
    )
