"""BLEU, ROUGE-L and CIDEr, as the COCO caption tools define them, with one reference a report."""

import math
import warnings
from collections import Counter
from collections.abc import Sequence

import numpy as np
from nltk.translate.bleu_score import corpus_bleu, sentence_bleu

from kit.text.words import COMMA, clean

Words = Sequence[str]

ORDERS = range(1, 5)

_BLEU_WEIGHTS = [(1 / order,) * order for order in ORDERS]
_ROUGE_BETA, _CIDER_SIGMA = 1.2, 6.0


def tokens(text: str) -> list[str]:
    """As R2Gen scores them: lower case, with full stops as tokens."""
    return [word for word in clean(text) if word != COMMA]


def overlap(references: Sequence[Words], reports: Sequence[Words]) -> dict[str, float]:
    pairs = list(zip(references, reports, strict=True))
    with warnings.catch_warnings(action="ignore"):  # nltk warns of each report with no 4-gram.
        corpus = corpus_bleu([[words] for words in references], reports, _BLEU_WEIGHTS)
        each = [sentence_bleu([theirs], ours, _BLEU_WEIGHTS) for theirs, ours in pairs]
    scores = {
        **{f"bleu_{n}": score for n, score in zip(ORDERS, corpus, strict=True)},
        **{f"mean_bleu_{n}": score for n, score in zip(ORDERS, np.mean(each, axis=0), strict=True)},
        "rouge_l": np.mean([rouge_l(*pair) for pair in pairs]),
        "cider": cider(references, reports),
    }
    return {name: round(float(score), 5) for name, score in scores.items()}


def rouge_l(reference: Words, report: Words) -> float:
    if not (common := _longest_common(reference, report)):
        return 0.0
    precision, recall = common / len(report), common / len(reference)
    return (1 + _ROUGE_BETA**2) * precision * recall / (recall + _ROUGE_BETA**2 * precision)


def cider(references: Sequence[Words], reports: Sequence[Words]) -> float:
    """CIDEr-D: clipped tf-idf cosines of 1- to 4-grams, less for a difference in length."""
    total, pairs = 0.0, list(zip(references, reports, strict=True))
    for order in ORDERS:
        holding = Counter(gram for words in references for gram in grams(words, order))
        for pair in pairs:
            theirs, ours = (
                {
                    g: n * math.log(len(pairs) / max(1, holding[g]))
                    for g, n in grams(w, order).items()
                }
                for w in pair
            )
            shared = sum(
                min(ours[gram], theirs[gram]) * theirs[gram] for gram in ours.keys() & theirs
            )
            if shared:
                penalty = math.exp(-((len(pair[0]) - len(pair[1])) ** 2) / (2 * _CIDER_SIGMA**2))
                total += (
                    penalty * shared / math.hypot(*ours.values()) / math.hypot(*theirs.values())
                )
    return 10 * total / len(ORDERS) / len(pairs)


def grams(words: Words, order: int) -> Counter[tuple[str, ...]]:
    return Counter(zip(*(words[start:] for start in range(order)), strict=False))


def _longest_common(one: Words, other: Words) -> int:
    """The length of the longest common subsequence, with a row of its table as one integer."""
    places: dict[str, int] = {}
    for at, word in enumerate(one):
        places[word] = places.get(word, 0) | 1 << at
    row = every = (1 << len(one)) - 1
    for word in other:
        matches = row & places.get(word, 0)
        row = ((row + matches) | (row - matches)) & every
    return len(one) - row.bit_count()
