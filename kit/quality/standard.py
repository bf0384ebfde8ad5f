"""The knowledge file as the standard entities that extracted triplets are aligned with."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import product

from kit.errors import KitError
from kit.quality.knowledge import Knowledge, Split
from kit.quality.wordings import span_words

Pair = tuple[str, str]  # A head and a tail, in lower case. A name is both.


@dataclass(frozen=True)
class Entity:
    fault: str | None  # None for what only sounds like a fault.
    present: bool
    name: str
    heads: tuple[str, ...]
    tails: tuple[str, ...]  # Empty where the heads are names.

    @property
    def pairs(self) -> list[Pair]:
        names = [(name, name) for name in self.heads]
        return list(product(self.heads, self.tails)) if self.tails else names


def standard_entities(knowledge: Knowledge, split: Split) -> list[Entity]:
    def spans(entries: Iterable[str]) -> tuple[str, ...]:
        wordings = knowledge.of_split(entries, split)
        return tuple(dict.fromkeys(span_words(wording).lower() for wording in wordings))

    entities = []
    for label, topic in [*knowledge.faults.items(), (None, knowledge.other)]:
        lists: list[tuple[bool, tuple[str, ...], tuple[str, ...]]] = []
        lists += [(True, topic.names, ())] if topic.names else []
        for group in topic.wordings:
            lists += [(True, group.heads, group.tails)]
            lists += [(False, group.heads, group.opposites)] if group.opposites else []
        for present, heads, tails in lists:
            heads, tails = spans(heads), spans(tails)
            if label:
                fault = knowledge.faults[label]
                name = " ".join(fault.triplet if present else fault.opposite)
            else:
                name = described((heads[0], (tails or heads)[0]))
            entities.append(Entity(label, present and bool(label), name, heads, tails))
    _check_meanings(entities, knowledge.of_split(knowledge.other.flaws, split))
    return entities


def described(pair: Pair) -> str:
    return " ".join(dict.fromkeys(pair))


def _check_meanings(entities: Iterable[Entity], flaws: Iterable[str]) -> None:
    meanings = {(flaw.lower(), flaw.lower()): "[other]" for flaw in flaws}
    for entity in entities:
        meaning = "no " * (not entity.present) + entity.fault if entity.fault else "[other]"
        for pair in entity.pairs:
            if (first := meanings.setdefault(pair, meaning)) != meaning:
                both = f"both {first} and {meaning}"
                raise KitError(f"in the knowledge file {described(pair)!r} means {both}; keep one")
