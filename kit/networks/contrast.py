"""Compares the patches of an image with a sentence and with its opposite."""

import math
from typing import Any

import keras
import numpy as np
from keras import ops

from kit.networks.bert import TextEncoder
from kit.networks.layers import Shape, Tensor

_START_TEMPERATURE = 0.07  # CLIP's.


@keras.saving.register_keras_serializable("kit")
class StoredVectors(keras.Layer):
    """Text vectors as weights. The input only gives the layer a place in the model."""

    def __init__(self, count: int, width: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.vectors = self.add_weight((count, width), "random_normal", name="vectors")

    def call(self, _: Tensor) -> Tensor:
        return ops.convert_to_tensor(self.vectors)


class EncodedSentences(keras.Layer):
    """Fixed sentences through an encoder that trains: `weights` pool each one's pieces."""

    def __init__(
        self, encoder: TextEncoder, ids: np.ndarray, weights: np.ndarray, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.encoder, self._ids, self._pooling = encoder, ids, weights[..., None]

    def call(self, _: Tensor) -> Tensor:
        pieces = ops.cast(self.encoder(ops.convert_to_tensor(self._ids)), "float32")
        return ops.sum(pieces * self._pooling, axis=1)


@keras.saving.register_keras_serializable("kit")
class Contrast(keras.Layer):
    """A grid of patches, and the sentences followed by their opposites → logits and maps.

    The softmax of the sentence's cosines over the patches pools both cosines (Eq. 16 to 18). The
    two-way softmax of those (Eq. 19) is the sigmoid of their difference, which is the logit.
    """

    def __init__(self, sharpness: float, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.sharpness = sharpness
        start = keras.initializers.Constant(math.log(_START_TEMPERATURE))
        self.log_temperature = self.add_weight((1,), start, name="log_temperature")

    def call(self, patches: Tensor, sentences: Tensor) -> tuple[Tensor, Tensor]:
        _, rows, columns, width = patches.shape
        flat = _unit(ops.reshape(patches, (-1, rows * columns, width)))
        positive, negative = ops.split(ops.matmul(flat, ops.transpose(_unit(sentences))), 2, -1)
        shares = ops.softmax(self.sharpness * positive, axis=1)
        evidence = (positive - negative) * ops.exp(-self.log_temperature)
        maps = ops.reshape(self.sharpness * positive, (-1, rows, columns, positive.shape[-1]))
        return ops.sum(shares * evidence, axis=1), maps

    def compute_output_shape(
        self, patches_shape: Shape, sentences_shape: tuple[int, int]
    ) -> tuple[Shape, Shape]:
        count = sentences_shape[0] // 2
        return (patches_shape[0], count), (*patches_shape[:3], count)


def _unit(vectors: Tensor) -> Tensor:
    return vectors * ops.rsqrt(ops.sum(vectors * vectors, axis=-1, keepdims=True) + 1e-12)
