"""Beam search, over many sequences at once. A width of 1 is greedy search."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from kit.text.words import END, START

State = dict[str, np.ndarray]  # A row a hypothesis.
# The last tokens and the state → the next token's logits, and the parts of the state that changed.
Step = Callable[[np.ndarray, State], tuple[np.ndarray, State]]
# Each hypothesis' sequence, and its tokens so far → what to add to each next token's score.
Steer = Callable[[np.ndarray, np.ndarray], np.ndarray]


class Hypothesis(NamedTuple):
    score: float  # The mean log probability of its tokens, the end token among them.
    tokens: list[int]


def beam_search(
    step: Step,
    state: State,
    width: int,
    max_length: int,
    end: int = END,
    steer: Steer | None = None,
) -> list[list[Hypothesis]]:
    """For each row of `state`, the finished hypotheses from the best to the worst."""
    count = len(next(iter(state.values())))
    finished: list[list[Hypothesis]] = [[] for _ in range(count)]
    owners, slots = np.arange(count), np.zeros(count, int)
    tokens, totals = np.full((count, 1), START, np.int32), np.zeros(count, np.float32)
    for length in range(1, max_length + 1):
        logits, changed = step(tokens[:, -1], state)
        scores = totals[:, None] + _log_softmax(logits)
        if steer:
            scores += steer(owners, tokens[:, 1:])
        if length == max_length:
            scores[:, np.arange(scores.shape[1]) != end] = -np.inf
        parents, words, slots = _best_of_each(scores, owners, slots, width)
        owners, totals = owners[parents], scores[parents, words]
        tokens = np.c_[tokens[parents], words].astype(np.int32)
        for at in np.flatnonzero(words == end):
            finished[owners[at]].append(Hypothesis(totals[at] / length, tokens[at, 1:].tolist()))
        wanting = np.array([len(found) < width for found in finished])
        live = (words != end) & wanting[owners]
        if not live.any():
            break
        owners, slots, totals, tokens = owners[live], slots[live], totals[live], tokens[live]
        state = {name: rows[parents[live]] for name, rows in (state | changed).items()}
    return [sorted(found, reverse=True) for found in finished]


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(axis=1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))


def _best_of_each(
    scores: np.ndarray, owners: np.ndarray, slots: np.ndarray, width: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The row, the token and the new slot of each sequence's `width` best possible extensions."""
    groups, size = np.unique(owners, return_inverse=True)[1], scores.shape[1]
    rows = np.zeros((groups.max() + 1, slots.max() + 1), int)
    rows[groups, slots] = np.arange(len(scores))
    table = np.full((*rows.shape, size), -np.inf, np.float32)
    table[groups, slots] = scores
    table = table.reshape(len(rows), -1)
    kept = min(width, table.shape[1])
    best = np.argpartition(-table, kept - 1, axis=1)[:, :kept]
    group, slot = np.nonzero(np.isfinite(np.take_along_axis(table, best, axis=1)))
    old_slot, words = np.divmod(best[group, slot], size)
    return rows[group, old_slot], words, slot
