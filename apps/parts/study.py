"""One of a visitor's studies: its files, its results, and the draft as they have edited it."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, TypeVar

import streamlit as st

from kit.datasets.inputs import Input
from kit.serving.study_reader import StudyReader
from kit.serving.study_reading import StudyReading
from parts import loaded

BEAM, GREEDY = "Best phrasing", "Word by word"

Result = TypeVar("Result")


@dataclass
class Study:
    key: str  # Stays the same when other files come and go, its own among them.
    inputs: list[Input] = field(default_factory=list)
    offered: list[str] = field(default_factory=list)  # Drafts put in its box, the latest last.
    typed: dict[str, str] = field(default_factory=dict)  # By box: text that it never sent.
    _results: dict[Hashable, Future[Any]] = field(default_factory=dict)

    @property
    def name(self) -> str:
        more = len(self.inputs) - 1
        return self.inputs[0].path + (f" and {more} more" if more else "")

    def hold(self, inputs: list[Input]) -> None:
        if inputs != self.inputs:
            self.inputs, self._results = inputs, {}

    def widget(self, name: str) -> str:
        """The key of a widget whose value belongs to this study, and is dropped with it."""
        return f"{self.key}_{name}"

    def restore_typed(self) -> None:
        """Call it before the boxes are drawn."""
        st.session_state.update(self.typed)
        self.typed.clear()

    def once(self, name: Hashable, function: Callable[..., Result], *arguments: object) -> Result:
        return self._start(name, function, *arguments).result()

    def start_reading(self, reader: StudyReader) -> Future[StudyReading]:
        return self._start((reader, "reading"), reader.read, self.inputs)

    def read(self, reader: StudyReader) -> StudyReading:
        return self.start_reading(reader).result()

    @property
    def edit(self) -> str | None:
        box = self.widget("draft")
        text = self.typed.get(box, st.session_state.get(box))
        return None if text in self.offered else text

    def models_draft(self, reader: StudyReader) -> str:
        reading = self.read(reader)
        assert reading.draft
        if st.session_state.get(self.widget("wording")) != GREEDY:
            return reading.draft.text
        facts = reading.draft.facts
        return self.once((reader, GREEDY), reader.draft, reading.films, facts, 1).text

    def draft(self, reader: StudyReader) -> str:
        """As every download holds it."""
        return self.models_draft(reader) if self.edit is None else self.edit

    def _start(
        self, name: Hashable, function: Callable[..., Result], *arguments: object
    ) -> Future[Result]:
        """A click that interrupts the script does not lose the work: the future is kept."""
        if name not in self._results:
            self._results[name] = loaded.THREADS.submit(function, *arguments)
        return self._results[name]


def read_each(studies: Sequence[Study], reader: StudyReader) -> Iterator[int]:
    """Reads on every core, and yields the position of each study that it has to wait for.

    It works only a little ahead, so that another click or visitor need not wait for them all.
    """
    for at in range(len(studies)):
        first, *_ = [study.start_reading(reader) for study in studies[at : at + loaded.AHEAD]]
        if not first.done():
            yield at
            first.result()
