"""Triplets → the faults that they state or deny, and the stage that trains it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import numpy as np

from kit.networks import aligner
from kit.quality.encoding import Encoder
from kit.quality.scores import top_1
from kit.quality.standard import Entity, Pair, described
from kit.quality.triplets import IS, Sentence, Triplet
from kit.text.pieces import padded
from kit.training.stage import Batch, Picks, Stage

# The aligner; the learned cosine that picks its candidates; and two baselines with no training.
Method = Literal["score", "cosine", "plain_cosine", "nearest_wording"]

_HEAD, _TAIL, _NAME = range(3)  # How a neighbour is related to its entity.
_NOTHING = -2
_BATCH = 256
_PAIRS_AN_ENTITY = 100
_HIDDEN_SHARE = 0.7


class Aligner:
    def __init__(self, encoder: Encoder, entities: Sequence[Entity]) -> None:
        self._encoder, self.entities = encoder, entities
        self._vectors: dict[str, np.ndarray] = {}
        self._numbers: dict[str, int] = {}  # Of the graph's phrases.
        self.model = aligner.Aligner(self._graph())

    def align(self, sentences: Sequence[Sentence], method: Method = "score") -> list[Sentence]:
        pairs = list(dict.fromkeys(_pair(one, t) for one in sentences for t in one.triplets))
        best = dict(zip(pairs, self._scores(pairs, method).argmax(axis=1), strict=True))

        def aligned(sentence: Sentence, triplet: Triplet) -> Triplet:
            entity = self.entities[best[_pair(sentence, triplet)]]
            present = bool(entity.fault) and entity.present == (triplet.relation == IS)
            return replace(triplet, fault=entity.fault, present=present)

        return [replace(s, triplets=tuple(aligned(s, t) for t in s.triplets)) for s in sentences]

    def stage(self, val: Sequence[Sentence], seed: int) -> Stage:
        """It learns from the knowledge file's own wordings, each mostly hidden from the graph."""
        random = np.random.default_rng(seed)
        examples = [
            (entity.pairs[at], (entity.fault, entity.present))
            for entity in self.entities
            for at in np.resize(random.permutation(len(entity.pairs)), _PAIRS_AN_ENTITY)
        ]
        self._encode([described(pair) for pair, _ in examples])

        def batch(picks: Picks) -> Batch:
            pairs, meanings = zip(*(examples[row] for row in picks[:, 0]), strict=True)
            hidden = np.array([[self._numbers[part] for part in pair] for pair in pairs], "int32")
            draws = np.array([np.random.default_rng([seed, *pick]).random(2) for pick in picks])
            hidden[draws > _HIDDEN_SHARE] = _NOTHING
            answers = self._answers(meanings)
            inputs = self._query(pairs) | {"hidden": hidden, "answers": answers}
            return inputs, {"score": answers, "cosine": answers}

        def validate() -> dict[str, float]:
            each = [(one, triplet) for one in val for triplet in one.triplets]
            answers = self._answers([(t.fault, t.present == (t.relation == IS)) for _, t in each])
            scores = self._scores([_pair(*one) for one in each], "score", answers)
            loss = float(np.mean(aligner.score_loss(answers, scores)))
            return {"val_loss": loss, "val_accuracy": top_1(val, self.align(val))}

        losses = {"score": aligner.score_loss, "cosine": aligner.cosine_loss}
        return Stage(self.model, losses, lambda _: np.arange(len(examples)), batch, validate)

    def _scores(
        self, pairs: Sequence[Pair], method: Method, answers: np.ndarray | None = None
    ) -> np.ndarray:
        scores = np.zeros((len(pairs), len(self.entities)), "float32")
        self._encode([text for pair in pairs for text in (described(pair), *pair)])
        for at in range(0, len(pairs), _BATCH):
            part = slice(at, at + _BATCH)
            query = self._query(pairs[part]) | (
                {} if answers is None else {"answers": answers[part]}
            )
            if method in ("score", "cosine"):
                scores[part] = self.model.predict_on_batch(query)[method]
            else:
                scores[part] = self._untrained_scores(query["vectors"], method)
        return scores

    def _untrained_scores(self, vectors: np.ndarray, method: Method) -> np.ndarray:
        graph = self.model.graph
        cosines = _unit(vectors) @ _unit(graph.vectors).T
        if method == "plain_cosine":
            return cosines[:, 0, graph.names]
        nearest = np.where(graph.neighbours >= 0, cosines[:, 1:, graph.neighbours], -1)
        return nearest.max(axis=3).sum(axis=1)

    def _query(self, pairs: Sequence[Pair]) -> dict[str, np.ndarray]:
        vectors = [[self._vectors[text] for text in (described(pair), *pair)] for pair in pairs]
        relations = [(_NAME, _NAME) if head == tail else (_HEAD, _TAIL) for head, tail in pairs]
        return {
            "vectors": np.array(vectors, "float32"),
            "relations": np.array(relations, "int32"),
            "hidden": np.full((len(pairs), 2), _NOTHING, "int32"),
            "answers": np.zeros((len(pairs), len(self.entities)), "float32"),
        }

    def _answers(self, meanings: Sequence[tuple[str | None, bool]]) -> np.ndarray:
        known = [(entity.fault, entity.present) for entity in self.entities]
        return np.array([[one == meaning for one in known] for meaning in meanings], "float32")

    def _graph(self) -> aligner.Graph:
        def numbers(texts: Sequence[str]) -> list[int]:
            return [self._numbers.setdefault(text, len(self._numbers)) for text in texts]

        def table(rows: Sequence[Sequence]) -> np.ndarray:
            return padded([np.add(row, 1) for row in rows]) - 1

        entities, attributes = self.entities, list(map(_attributes, self.entities))
        tables = (
            np.array(numbers([one.name for one in entities]), "int32"),
            table([numbers(one.heads + one.tails) for one in entities]),
            table([_relations(one) for one in entities]),
            table([numbers(list(map(described, pairs))) for pairs in attributes]),
            table([list(map(numbers, pairs)) for pairs in attributes]),
        )
        self._encode(list(self._numbers))
        vectors = np.array([self._vectors[text] for text in self._numbers], "float32")
        return aligner.Graph(vectors, *tables)

    def _encode(self, texts: Sequence[str]) -> None:
        new = [text for text in dict.fromkeys(texts) if text not in self._vectors]
        self._vectors.update(zip(new, self._encoder.phrases(new), strict=True))


def _pair(sentence: Sentence, triplet: Triplet) -> Pair:
    return sentence.at(triplet.head).lower(), sentence.at(triplet.tail).lower()


def _relations(entity: Entity) -> list[int]:
    return [_HEAD if entity.tails else _NAME] * len(entity.heads) + [_TAIL] * len(entity.tails)


def _attributes(entity: Entity) -> list[Pair]:
    """Whole statements of it: every tail once, with the heads in turn."""
    heads = entity.heads
    return [(heads[at % len(heads)], tail) for at, tail in enumerate(entity.tails or heads)]


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)
