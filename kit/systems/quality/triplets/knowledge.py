"""The knowledge file: each fault's triplet, its opposite, the advice, and how people word it."""

import re
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, ValidationError
from pydantic import model_validator as validator

from kit.errors import KitError
from kit.files import PathLike

KNOWLEDGE = Path(__file__).with_name("knowledge.toml")
FRAMES = Path(__file__).with_name("frames.toml")

Split = Literal["train", "val", "test", "all"]
Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
Texts = Annotated[tuple[Text, ...], Field(min_length=1)]
FaultName = Annotated[str, StringConstraints(pattern="^[a-z][a-z0-9]*(_[a-z0-9]+)*$")]

_HELD_OUT = re.compile("^(val|test): ?")
# The words of the span, then perhaps a head's place or words that lie outside the span.
_WORDING = re.compile(r"[^\W_][^][{}<>_@]*( _| \[[^][<>]+\]| \{\w+\})?")


class _Table(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Wordings(_Table):
    """Any of the heads can be said to be any of the tails, or any of the opposites."""

    heads: Texts
    tails: Texts
    opposites: tuple[Text, ...] = ()
    sided: bool = False  # Whether "left" or "both" may stand before a head.


class Topic(_Table):
    names: tuple[Text, ...] = ()  # Each says it all: "motion blur".
    wordings: tuple[Wordings, ...] = ()


class Other(Topic):
    """What sounds like a fault, and is none."""

    flaws: Texts = ("pneumothorax",)  # Nouns to put beside a fault's name.
    findings: Texts = ("heart size is normal",)  # Clauses to put beside a fault's clause.


class Fault(Topic):
    triplet: tuple[Text, Text, Text]
    opposite: tuple[Text, Text, Text]
    advice: Text
    posture: bool = False  # A bedside AP film gets no such advice.
    repeat: bool = False  # It limits the reading. Any other fault is a note for next time.

    @validator(mode="after")
    def _can_be_told(self) -> Self:
        if self.triplet == self.opposite:
            raise ValueError("the triplet and its opposite are the same")
        if not (self.names or self.wordings):
            raise ValueError("it needs names or wordings, to be found in a report")
        return self


class Knowledge(_Table):
    faults: Annotated[dict[FaultName, Fault], Field(min_length=1)]
    other: Other = Other()
    lists: dict[str, Texts] = {}

    @property
    def labels(self) -> list[str]:
        return list(self.faults)

    def listed(self, entries: Iterable[str]) -> list[str]:
        """With the list in place of each `@name`."""
        return [
            wording
            for entry in entries
            for wording in (self.lists[entry[1:]] if entry.startswith("@") else [entry])
        ]

    def of_split(self, entries: Iterable[str], split: Split) -> list[str]:
        return of_split(self.listed(entries), split)

    @validator(mode="after")
    def _can_be_worded(self) -> Self:
        slots = read_frames()
        for entries in (self.other.flaws, self.other.findings):
            unknown = set(re.findall(r"\{(.*?)\}", " ".join(entries))) - slots.keys()
            if unknown or not of_split(entries, "train"):
                raise ValueError(
                    "other: flaws and findings need training entries and known {lists}"
                )
        for name, topic in [*self.faults.items(), ("other", self.other)]:
            lists = [part for w in topic.wordings for part in (w.heads, w.tails, w.opposites)]
            for entries in filter(None, [topic.names, *lists]):
                for entry in entries:
                    if entry.startswith("@") and entry[1:] not in self.lists:
                        raise ValueError(f"{name}: {entry} is not under [lists]")
                for entry in self.listed(entries):
                    known = slots.keys() >= set(re.findall(r"\{(.*?)\}", entry))
                    if not (known and _WORDING.fullmatch(_HELD_OUT.sub("", entry))):
                        raise ValueError(f"{name}: {entry!r} breaks the rules for a wording")
                if not self.of_split(entries, "train"):
                    raise ValueError(f"{name}: all of {list(entries)} are kept out of training")
        return self


def of_split(entries: Iterable[str], split: Split) -> list[str]:
    """The entries that are marked for a split. Those with no mark are for training."""
    marked = ((_HELD_OUT.match(entry), _HELD_OUT.sub("", entry)) for entry in entries)
    return [text for mark, text in marked if split in ("all", mark[1] if mark else "train")]


def read_frames() -> dict[str, list[str]]:
    return tomllib.loads(FRAMES.read_text(encoding="utf-8"))


def read_knowledge(path: PathLike = KNOWLEDGE) -> Knowledge:
    try:
        return Knowledge.model_validate(tomllib.loads(Path(path).read_text(encoding="utf-8-sig")))
    except OSError as error:
        raise KitError(f"cannot read the knowledge file {path}: {error.strerror}") from None
    except ValidationError as error:
        problem = error.errors()[0]
        where = ".".join(map(str, problem["loc"]))
        parts = str(path), where, problem["msg"].removeprefix("Value error, ")
        raise KitError(": ".join(filter(None, parts))) from None
    except ValueError as error:
        raise KitError(f"{path} is not a TOML file: {error}") from None
