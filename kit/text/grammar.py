"""The ways in which a grounded draft may state or deny findings, from `grounding.toml`."""

import re
import tomllib
from collections.abc import Iterable, Mapping, Sequence
from itertools import permutations, product
from pathlib import Path
from typing import NamedTuple

_GRAMMAR = tomllib.loads(Path(__file__).with_name("grounding.toml").read_text(encoding="utf-8"))
_FINDINGS = _GRAMMAR["findings"]


class Claim(NamedTuple):
    """What one sentence says."""

    labels: tuple[str, ...]
    present: bool

    def wordings(self) -> list[str]:
        """None for a label that the grammar does not have."""
        if not set(self.labels) <= _FINDINGS.keys():
            return []
        entries, kind = (
            [_FINDINGS[label] for label in self.labels],
            "present" if self.present else "absent",
        )
        whole = entries[0].get(kind, []) if len(entries) == 1 else []
        if self.present:
            return whole + [
                f.format(a=a) for f in _GRAMMAR["frames"][kind] for a in entries[0]["names"]
            ]
        names = [[*map(_bare, entry["names"]), *entry.get("denied_as", [])] for entry in entries]
        lists = [listed(each, "or") for order in permutations(names) for each in product(*order)]
        return whole + [
            frame.format(name=name) for frame in _GRAMMAR["frames"][kind] for name in lists
        ]

    def fixed_wording(self) -> str:
        if self.present:
            return f"there is evidence of {_with_article(self.labels[0])}"
        return f"there is no evidence of {listed([name_of(label) for label in self.labels], 'or')}"


def claims(present: Iterable[str], absent: Iterable[str]) -> list[Claim]:
    """A sentence for each finding that is present, then one for each group that is absent."""
    denied = _in_order(absent)
    together: Mapping[str, list[str]] = {n: g for g in _GRAMMAR["groups"]["together"] for n in g}
    groups = (tuple(n for n in together.get(label, [label]) if n in denied) for label in denied)
    stated = [Claim((label,), True) for label in _in_order(present)]
    return stated + [Claim(group, False) for group in dict.fromkeys(groups)]


def name_of(label: str) -> str:
    return _bare(_with_article(label))


def listed(names: Sequence[str], joining: str) -> str:
    return f"{', '.join(names[:-1])} {joining} {names[-1]}" if len(names) > 1 else names[0]


def _in_order(labels: Iterable[str]) -> list[str]:
    order = {label: at for at, label in enumerate(_FINDINGS)}
    return sorted(labels, key=lambda label: order.get(label, len(order)))


def _with_article(label: str) -> str:
    return _FINDINGS[label]["names"][0] if label in _FINDINGS else label.replace("_", " ")


def _bare(name: str) -> str:
    return re.sub("^an? ", "", name)
