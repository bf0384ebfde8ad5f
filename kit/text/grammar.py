"""The ways in which a draft may state, raise or deny findings, from `grounding.toml`."""

import re
import tomllib
from collections.abc import Iterable, Sequence
from itertools import permutations, product
from pathlib import Path
from typing import NamedTuple

from kit.labels import urgency

_GRAMMAR = tomllib.loads(Path(__file__).with_name("grounding.toml").read_text(encoding="utf-8"))
_FINDINGS = _GRAMMAR["findings"]

PRESENT, POSSIBLE, ABSENT = "present", "possible", "absent"  # The grades that a draft words.


class Claim(NamedTuple):
    """What one sentence says."""

    labels: tuple[str, ...]
    grade: str
    side: str = ""

    def wordings(self) -> list[str]:
        """None for a label that the grammar does not have."""
        if not set(self.labels) <= _FINDINGS.keys():
            return []
        is_plain = len(self.labels) == 1 and not self.side
        whole = _FINDINGS[self.labels[0]].get(self.grade, []) if is_plain else []
        frames = _GRAMMAR["frames"][self.grade]
        return whole + [f.format(a=a, name=_bare(a)) for f in frames for a in self._phrases()]

    def fixed_wording(self) -> str:
        a = self._phrases()[0]
        return _GRAMMAR["fixed"][self.grade].format(a=a, name=_bare(a))

    def in_brief(self) -> str:
        """For the impression."""
        return "possible " * (self.grade == POSSIBLE) + _bare(self._phrases()[0])

    def _phrases(self) -> list[str]:
        """Each way to name its findings, the plainest first."""
        entries = [_FINDINGS.get(n, {"names": [n.replace("_", " ")]}) for n in self.labels]
        if self.grade == ABSENT:
            names = [[*map(_bare, e["names"]), *e.get("denied_as", [])] for e in entries]
            return [listed(each, "or") for order in permutations(names) for each in product(*order)]
        if self.side and len(entries) == 1 and "sided" in entries[0]:
            return [name.format(side=self.side) for name in entries[0]["sided"]]
        first, *others = (entry["names"] for entry in entries)
        place = f" in the {self.side} lung" if self.side else ""
        return [
            listed([a, *map(_bare, more)], "or") + place for a, *more in product(first, *others)
        ]


def claims(findings: Sequence[Claim]) -> list[Claim]:
    """A draft's sentences, from a claim for each finding, the most probable first.

    What is raised comes first, from the most urgent; then a sentence for each group that is denied.
    """
    raised = [claim for claim in findings if claim.grade in (PRESENT, POSSIBLE)]
    opacities: dict[tuple[str, ...], list[Claim]] = {}
    for claim in raised:
        opacities.setdefault(_group("one_opacity", claim.labels[0]), []).append(claim)
    merged = sorted(
        map(_as_one, opacities.values()),
        key=lambda claim: (-max(map(urgency, claim.labels)), claim.grade != PRESENT),
    )
    # A film cannot show one name of an opacity and rule out another.
    undeniable = {label for group in opacities for label in group}
    denied = _in_order({c.labels[0] for c in findings if c.grade == ABSENT} - undeniable)
    groups = (tuple(n for n in _group("together", label) if n in denied) for label in denied)
    return merged + [Claim(group, ABSENT) for group in dict.fromkeys(groups)]


def limitation(faults: Sequence[str]) -> str:
    phrases = [_GRAMMAR["faults"].get(name, name.replace("_", " ")) for name in faults]
    return f"the reading is limited by {listed(phrases, 'and')}"


def listed(names: Sequence[str], joining: str) -> str:
    return f"{', '.join(names[:-1])} {joining} {names[-1]}" if len(names) > 1 else names[0]


def _as_one(rivals: list[Claim]) -> Claim:
    """The name that can be stated, or else all that are possible."""
    if stated := [claim for claim in rivals if claim.grade == PRESENT]:
        return stated[0]
    sides = {claim.side for claim in rivals}
    labels = _in_order(claim.labels[0] for claim in rivals)
    return Claim(tuple(labels), POSSIBLE, sides.pop() if len(sides) == 1 else "")


def _group(kind: str, label: str) -> tuple[str, ...]:
    return tuple(next((group for group in _GRAMMAR["groups"][kind] if label in group), [label]))


def _in_order(labels: Iterable[str]) -> list[str]:
    order = {label: at for at, label in enumerate(_FINDINGS)}
    return sorted(labels, key=lambda label: (order.get(label, len(order)), label))


def _bare(name: str) -> str:
    return re.sub("^an? ", "", name)
