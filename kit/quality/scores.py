"""How well triplets were extracted and aligned."""

from collections.abc import Sequence

from kit.quality.triplets import Sentence, Span, Triplet

Scores = dict[str, float]


def extraction_scores(truth: Sequence[Sentence], found: Sequence[Sentence]) -> Scores:
    """A triplet is right if its relation and both its spans are exact."""
    wanted, got = (
        {(at, t.head, t.relation, t.tail) for at, one in enumerate(side) for t in one.triplets}
        for side in (truth, found)
    )
    return _scores(len(wanted & got), len(wanted), len(got))


def overlap_scores(truth: Sequence[Sentence], found: Sequence[Sentence]) -> Scores:
    """The same, where spans need only overlap. Each true triplet is matched once."""
    right = 0
    for wanted, got in zip(truth, found, strict=True):
        left = list(got.triplets)
        for triplet in wanted.triplets:
            if match := next((one for one in left if _is_near(triplet, one)), None):
                left.remove(match)
                right += 1
    return _scores(right, *(sum(len(one.triplets) for one in side) for side in (truth, found)))


def fault_scores(truth: Sequence[Sentence], found: Sequence[Sentence]) -> Scores:
    """Of the faults that each sentence says are present."""
    wanted, got = (
        {(at, fault) for at, one in enumerate(side) for fault in one.faults}
        for side in (truth, found)
    )
    return _scores(len(wanted & got), len(wanted), len(got))


def top_1(truth: Sequence[Sentence], aligned: Sequence[Sentence]) -> float:
    """The share of true triplets that were given their fault, the right way round."""
    wanted, got = ([t for one in side for t in one.triplets] for side in (truth, aligned))
    return sum(a == b for a, b in zip(wanted, got, strict=True)) / max(len(wanted), 1)


def _scores(right: int, wanted: int, got: int) -> Scores:
    return {
        "precision": right / max(got, 1),
        "recall": right / max(wanted, 1),
        "f1": 2 * right / max(wanted + got, 1),
        "count": wanted,
    }


def _is_near(one: Triplet, other: Triplet) -> bool:
    spans_meet = _meet(one.head, other.head) and _meet(one.tail, other.tail)
    return spans_meet and one.relation == other.relation


def _meet(one: Span, other: Span) -> bool:
    return one[0] < other[1] and other[0] < one[1]
