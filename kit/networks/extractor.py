"""CasRel (Wei et al., 2020): tag the heads, then each head's tails under every relation."""

import keras
from keras import layers, ops

from kit.networks.layers import Tensor


def build_extractor(vector_width: int, width: int, relations: int) -> keras.Model:
    """Word vectors (zeros for padding) and one head's words → the logits of starts and ends.

    `heads` is (words, 2), and `tails` is (words, 2 × relations) for the head that was given.
    """
    vectors = keras.Input((None, vector_width), name="vectors")
    head = keras.Input((None, 1), name="head")
    mask = ops.any(ops.not_equal(vectors, 0), axis=-1)

    def in_context(x: Tensor, units: int) -> Tensor:
        x = layers.Bidirectional(layers.LSTM(units, return_sequences=True))(x, mask=mask)
        return ops.where(mask[..., None], x, 0)  # Keras would weight the loss by a mask left on.

    x = layers.Dense(2 * width)(layers.Dropout(0.2)(vectors))
    # With whole words hidden, it has to read the frame, as it must around a word that is new.
    x = layers.LayerNormalization()(x)
    x = layers.Dropout(0.1, noise_shape=(None, None, 1))(x)
    words = layers.Dropout(0.1)(in_context(x, width))
    size = ops.maximum(ops.sum(head, axis=1, keepdims=True), 1.0)
    given = words + ops.sum(words * head, axis=1, keepdims=True) / size
    # A linear tagger alone would rank the words alike for every head.
    given = in_context(given + layers.Dense(2 * width, use_bias=False)(4 * head), width)
    rare = keras.initializers.Constant(-3.0)
    outputs = {
        "heads": layers.Dense(2, bias_initializer=rare, name="heads")(words),
        "tails": layers.Dense(2 * relations, bias_initializer=rare, name="tails")(given),
    }
    return keras.Model({"vectors": vectors, "head": head}, outputs)


def tagging_loss(tags: Tensor, logits: Tensor) -> Tensor:
    """The negative log of Eq. 3, for each sentence. Padding is tagged -1."""
    each = ops.binary_crossentropy(ops.maximum(tags, 0), logits, from_logits=True)
    return ops.sum(ops.where(tags >= 0, each, 0), axis=(1, 2))
