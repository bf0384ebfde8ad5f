"""The fusion paper's ContextLSTM: token vectors → one vector a report."""

from typing import Any

import keras
from keras import layers, ops

from kit.networks.decoders import State, advance_lstm
from kit.networks.layers import Shape, Tensor
from kit.serving.fusion import STATE


@keras.saving.register_keras_serializable("kit")
class ContextLstm(keras.Layer):
    """Each vector is joined with its next `neighbours`. Vectors of zeros are padding.

    The dense layer takes each unit's highest output along the report. Without a `state` it reads a
    whole report. With one it reads a stretch, whose last `neighbours` vectors are only context.
    """

    def __init__(self, width: int, neighbours: int, dropout: float, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.width, self.neighbours = width, neighbours
        options = {"return_sequences": True, "return_state": True, "dtype": self.dtype_policy}
        self.lstms = [layers.LSTM(width, **options) for _ in "01"]
        self.dense = layers.Dense(width, activation="relu", dtype=self.dtype_policy)
        self.dropout = layers.Dropout(dropout, dtype=self.dtype_policy)

    def build(self, vectors_shape: Shape) -> None:
        assert vectors_shape[-1]
        self.lstms[0].build((None, None, vectors_shape[-1] * (1 + self.neighbours)))
        self.lstms[1].build((None, None, self.width))
        self.dense.build((None, self.width))

    def call(self, vectors: Tensor, state: State | None = None, training: bool = False) -> State:
        vectors = self.dropout(vectors, training=training)
        is_stretch = state is not None
        if state is None:
            vectors = ops.pad(vectors, ((0, 0), (0, self.neighbours), (0, 0)))
            state = dict.fromkeys(
                STATE, ops.zeros((ops.shape(vectors)[0], self.width), vectors.dtype)
            )
        shifted = [
            vectors[:, at : (at - self.neighbours) or None] for at in range(1 + self.neighbours)
        ]
        is_token = ops.cast(ops.max(ops.abs(shifted[0]), axis=-1, keepdims=True) > 0, vectors.dtype)
        x, after = ops.concatenate(shifted, axis=-1), State()
        for index, lstm in enumerate(self.lstms):
            names = f"h{index}", f"c{index}"
            x, *last = advance_lstm(lstm, x, [state[name] for name in names], is_stretch)
            after |= dict(zip(names, last, strict=True))
        after["peak"] = ops.maximum(state["peak"], ops.max(x * is_token, axis=1))
        return {"features": self.dense(after["peak"]), **after}

    def compute_output_shape(self, vectors_shape: Shape) -> dict[str, Shape]:
        return dict.fromkeys(("features", *STATE), (vectors_shape[0], self.width))
