"""Results that are kept as they come, so that a killed command carries on from where it was."""

import json
import os
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from kit import __version__
from kit.files import fingerprint

Entry = dict[str, Any]


class Journal:
    """A hidden file beside the result: a line that names the job, then a JSON line an entry."""

    def __init__(self, result: Path, job: object, files: Iterable[str]) -> None:
        self._path = result.with_name(f".partial-{result.name}.journal")
        self._name = f"{fingerprint(__version__, job, [_stamp(file) for file in files])}\n".encode()

    def complete(self, entries_from: Callable[[int], Iterable[Entry]]) -> None:
        """Add the entries that it lacks, given how many it has."""
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with self._path.open("a+b") as file:
            file.seek(0)
            lengths = []
            if file.readline() == self._name:
                lengths = [len(line) for line in file if line.endswith(b"\n")]
            file.truncate(len(self._name) + sum(lengths) if lengths else 0)
            file.write(b"" if lengths else self._name)
            for entry in entries_from(len(lengths)):
                file.write(f"{json.dumps(entry)}\n".encode())
                file.flush()

    def __iter__(self) -> Iterator[Entry]:
        with self._path.open("rb") as file:
            yield from map(json.loads, islice(file, 1, None))

    def remove(self) -> None:
        self._path.unlink()


def _stamp(path: str) -> tuple[int, int] | None:
    try:
        facts = os.stat(path)
    except (OSError, ValueError):
        return None
    return facts.st_size, facts.st_mtime_ns
