"""Beam search, over many sequences at once. A width of 1 is greedy search."""

from collections.abc import Callable
from itertools import chain
from typing import NamedTuple

import numpy as np

from kit.text.words import END, START

State = dict[str, np.ndarray]  # A row a hypothesis.
# The last tokens and the state → the next token's logits, and the parts of the state that changed.
Step = Callable[[np.ndarray, State], tuple[np.ndarray, State]]
# A hypothesis' sequence, and its tokens so far → the tokens that may come next.
Allowed = Callable[[int, tuple[int, ...]], list[int]]
Extensions = tuple[np.ndarray, np.ndarray]  # The rows of hypotheses, and a next token for each.


class Hypothesis(NamedTuple):
    score: float  # The mean log probability of its tokens, the end token among them.
    tokens: list[int]


def beam_search(
    step: Step,
    state: State,
    width: int,
    max_length: int,
    end: int = END,
    allowed: Allowed | None = None,
) -> list[list[Hypothesis]]:
    """For each row of `state`, the finished hypotheses from the best to the worst."""
    count = len(next(iter(state.values())))
    finished: list[list[Hypothesis]] = [[] for _ in range(count)]
    owners = np.arange(count)
    tokens, totals = np.full((count, 1), START, np.int32), np.zeros(count, np.float32)
    for length in range(1, max_length + 1):
        logits, changed = step(tokens[:, -1], state)
        scores = totals[:, None] + _log_softmax(logits)
        if length == max_length:
            scores[:, np.arange(scores.shape[1]) != end] = -np.inf
        offered = _grammatical(allowed, owners, tokens) if allowed else _likeliest(scores, width)
        parents, words = _best_of_each(scores, *offered, owners, width)
        owners, totals = owners[parents], scores[parents, words]
        tokens = np.concatenate([tokens[parents], words[:, None]], axis=1, dtype=np.int32)
        for at in np.flatnonzero(words == end):
            finished[owners[at]].append(Hypothesis(totals[at] / length, tokens[at, 1:].tolist()))
        wanting = np.array([len(found) < width for found in finished])
        live = (words != end) & wanting[owners]
        if not live.any():
            break
        owners, totals, tokens = owners[live], totals[live], tokens[live]
        state = {name: rows[parents[live]] for name, rows in (state | changed).items()}
    return [sorted(found, reverse=True) for found in finished]


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(axis=1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))


def _grammatical(allowed: Allowed, owners: np.ndarray, tokens: np.ndarray) -> Extensions:
    each = list(map(allowed, owners.tolist(), map(tuple, tokens[:, 1:].tolist())))
    rows = np.arange(len(each)).repeat([len(words) for words in each])
    return rows, np.fromiter(chain.from_iterable(each), int)


def _likeliest(scores: np.ndarray, width: int) -> Extensions:
    place = max(0, scores.shape[1] - width)
    floors = np.maximum(np.partition(scores, place, axis=1)[:, [place]], np.finfo(np.float32).min)
    return np.divmod(np.flatnonzero(scores >= floors), scores.shape[1])


def _best_of_each(
    scores: np.ndarray, rows: np.ndarray, words: np.ndarray, owners: np.ndarray, width: int
) -> Extensions:
    """Each sequence's `width` best possible extensions, of those that are offered."""
    offered = scores[rows, words]
    order = np.lexsort((-offered, owners[rows]))
    order = order[np.isfinite(offered[order])]
    ranked = owners[rows[order]]
    kept = order[np.arange(len(order)) - np.searchsorted(ranked, ranked) < width]
    return rows[kept], words[kept]
