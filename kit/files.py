"""Writing that a crash cannot leave half done, and checksums."""

import hashlib
import json
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

PathLike = str | Path

RUN_FILE = "run.json"  # Marks a run folder.
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")  # What makes a spreadsheet run a cell.


def as_paths(paths: PathLike | Sequence[PathLike]) -> list[Path]:
    return [Path(paths)] if isinstance(paths, PathLike) else [Path(path) for path in paths]


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """Yield a temporary path, and rename the file or folder written there to `target`."""
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".partial-{target.name}")
    previous = target.with_name(f".previous-{target.name}")
    _remove(partial)
    try:
        yield partial
        if partial.is_dir() and target.is_dir():  # A rename cannot replace a full folder.
            _remove(previous)
            target.rename(previous)
        partial.replace(target)
        _remove(previous)
    finally:
        _remove(partial)


def write_text(target: Path, text: str) -> None:
    with replacing(target) as partial:
        partial.write_text(text, encoding="utf-8")


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def fingerprint(*parts: object) -> str:
    """A short name for JSON-like values, equal when they are equal."""
    text = json.dumps(parts, sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
