"""BERT-INT (Tang et al., 2020): which entity of a standard graph a new entity is."""

from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras import layers, ops

from kit.networks.layers import Tensor

CANDIDATES = 10
NOT_A_CANDIDATE = -100.0

_MEANS = np.r_[1.0, np.linspace(0.975, 0.025, 20)].astype("float32")
_SIGMAS = np.r_[0.001, np.full(20, 0.1)].astype("float32")
_LOG_FLOOR = float(np.log(1e-10))
_MARGIN, _COSINE_MARGIN = 1.0, 0.2


@dataclass(frozen=True)
class Graph:
    """Entities are rows. Numbers are rows of `vectors`, and -1 is padding."""

    vectors: np.ndarray  # The text encoder's, for each phrase.
    names: np.ndarray  # (entities,)
    neighbours: np.ndarray  # (entities, most)
    relations: np.ndarray  # As `neighbours`: the number of the relation that leads to each.
    attributes: np.ndarray  # (entities, most)
    attribute_parts: np.ndarray  # (entities, most, 2): the neighbours that each is made of.


class Aligner(keras.Model):
    """Gives each entity's `cosine` with the query and, for the candidates, its `score`.

    A query is `vectors` (its name, then its neighbours) and those neighbours' `relations`. Its one
    attribute is its name. Training also gives `hidden`, phrases of the graph to do without, and
    `answers`, entities that must be candidates.
    """

    def __init__(self, graph: Graph, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.graph, width = graph, graph.vectors.shape[1]
        self.dropout = layers.Dropout(0.2)
        self.mlp = keras.Sequential(
            [
                keras.Input((width,)),
                layers.Dense(128, activation="gelu"),
                layers.Dense(width, kernel_initializer="zeros"),
            ]
        )
        self.scorer = keras.Sequential(
            [
                keras.Input((None, 1 + 4 * len(_MEANS))),
                layers.Dense(32, activation="relu"),
                layers.Dense(1),
            ]
        )
        self.built = True

    def embed(self, vectors: Tensor, training: bool = False) -> Tensor:
        """C(e) of Eq. 10, at length 1. It starts as BERT's own vector."""
        vectors = self.dropout(vectors, training=training)
        return ops.normalize(vectors + self.mlp(vectors))

    def call(self, query: dict[str, Tensor], training: bool = False) -> dict[str, Tensor]:
        graph, width = self.graph, self.graph.vectors.shape[1]
        known = self.embed(ops.convert_to_tensor(graph.vectors), training)
        new = self.embed(ops.reshape(query["vectors"], (-1, width)), training)
        similar = ops.reshape(new @ ops.transpose(known), (-1, 3, len(graph.vectors)))
        cosine = ops.take(similar[:, 0], graph.names, axis=1)
        count = min(CANDIDATES, len(graph.names))
        chosen = ops.top_k(cosine + 2 * query["answers"], count)[1]
        picked = ops.one_hot(chosen, len(graph.names))

        def of_chosen(table: np.ndarray) -> Tensor:
            return ops.take(table, chosen, axis=0)

        def against(rows: Tensor, phrases: Tensor) -> Tensor:
            """Eq. 11, as (query, row, candidate, phrase)."""
            flat = ops.reshape(ops.maximum(phrases, 0), (-1, 1, count * phrases.shape[2]))
            found = ops.take_along_axis(rows, flat, axis=2)
            return ops.reshape(found, (-1, rows.shape[1], count, phrases.shape[2]))

        def shown(parts: Tensor) -> Tensor:
            hidden = parts[..., None] == query["hidden"][:, None, None, None]
            return ops.logical_and(parts[..., 0] >= 0, ops.logical_not(ops.any(hidden, (3, 4))))

        neighbours = of_chosen(graph.neighbours)
        alike = ops.take(self._relation_cosines(known), query["relations"], axis=0)
        masked = against(similar[:, 1:], neighbours) * against(alike, of_chosen(graph.relations))
        attributes = against(similar[:, :1], of_chosen(graph.attributes))
        features = [
            ops.einsum("bke,be->bk", picked, cosine)[..., None],
            interaction(masked, shown(neighbours[..., None])),
            interaction(attributes, shown(of_chosen(graph.attribute_parts))),
        ]
        scores = self.scorer(ops.concatenate(features, axis=-1)) - NOT_A_CANDIDATE
        return {"cosine": cosine, "score": ops.sum(picked * scores, axis=1) + NOT_A_CANDIDATE}

    def _relation_cosines(self, known: Tensor) -> Tensor:
        """A relation is the mean of the entities it leaves, beside that of those it reaches."""
        graph = self.graph
        shares = np.zeros((graph.relations.max() + 1, 2, len(graph.vectors)), "float32")
        for entity, slot in np.argwhere(graph.neighbours >= 0):
            ends = [graph.names[entity], graph.neighbours[entity, slot]]
            shares[graph.relations[entity, slot], [0, 1], ends] = 1
        shares /= np.maximum(shares.sum(axis=2, keepdims=True), 1)
        vectors = ops.normalize(ops.reshape(ops.matmul(shares, known), (len(shares), -1)))
        return vectors @ ops.transpose(vectors)


def interaction(similar: Tensor, shown: Tensor) -> Tensor:
    """Eq. 12 to 14. `similar` is (query, row, candidate, column); `shown` marks real columns."""
    rows = ops.max(ops.where(shown[:, None], similar, -1), axis=3)
    columns, weights = ops.max(similar, axis=1), ops.cast(shown, similar.dtype)
    weights /= ops.maximum(ops.sum(weights, axis=2, keepdims=True), 1)
    by_row = ops.mean(_log_kernels(rows), axis=1)
    by_column = ops.sum(_log_kernels(columns) * weights[..., None], axis=2)
    return ops.concatenate([by_row, by_column], axis=-1) / -_LOG_FLOOR


def score_loss(answers: Tensor, scores: Tensor) -> Tensor:
    return _margin_ranking(answers, scores, _MARGIN)


def cosine_loss(answers: Tensor, cosines: Tensor) -> Tensor:
    return _margin_ranking(answers, cosines, _COSINE_MARGIN)


def _margin_ranking(answers: Tensor, scores: Tensor, margin: float) -> Tensor:
    right = ops.max(ops.where(answers > 0, scores, NOT_A_CANDIDATE), axis=1, keepdims=True)
    return ops.sum(ops.relu(margin - right + scores) * (1 - answers), axis=1)


def _log_kernels(maxima: Tensor) -> Tensor:
    return ops.maximum(-ops.square(maxima[..., None] - _MEANS) / (2 * _SIGMAS**2), _LOG_FLOOR)
