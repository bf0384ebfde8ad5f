"""Results that are kept as they come, so that a killed command carries on from where it was."""

import json
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from kit import __version__
from kit.errors import KitError
from kit.files import UNFINISHED, fingerprint, locked

Entry = dict[str, Any]


@dataclass(frozen=True)
class Journal:
    """A line that names the job, then a JSON line an entry. It can be read any number of times."""

    path: Path

    def __iter__(self) -> Iterator[Entry]:
        with self.path.open("rb") as file:
            yield from map(json.loads, islice(file, 1, None))


@contextmanager
def journalled(
    result: Path, job: object, files: Iterable[str], entries_from: Callable[[int], Iterable[Entry]]
) -> Iterator[Journal]:
    """All of a job's entries, kept in a hidden file beside `result` until the block has ended well.

    `entries_from` is told how many an earlier attempt at the same job and files has left.
    """
    if result.is_dir():
        raise KitError(f"{result} is a folder; give the name of a CSV file")
    path = result.with_name(f"{UNFINISHED[0]}{result.name}.journal")
    name = f"{fingerprint(__version__, job, [_stamp(file) for file in files])}\n".encode()
    with locked(path):
        with path.open("a+b") as file:
            file.seek(0)
            lines = file if file.readline() == name else ()
            lengths = [len(line) for line in lines if line.endswith(b"\n")]
            file.truncate(len(name) + sum(lengths) if lengths else 0)
            file.write(b"" if lengths else name)
            for entry in entries_from(len(lengths)):
                file.write(f"{json.dumps(entry)}\n".encode())
                file.flush()
        yield Journal(path)
        path.unlink()


def _stamp(path: str) -> tuple[int, int] | None:
    try:
        facts = os.stat(path)
    except (OSError, ValueError):
        return None
    return facts.st_size, facts.st_mtime_ns
