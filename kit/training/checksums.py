"""The SHA-256 of many films, remembered between commands for as long as a file is untouched."""

import os
import sqlite3
import time
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path

from kit.files import fingerprint, sha256
from kit.parallel import ordered_map, progress

# A file system's clock ticks this slowly at worst, so a newer file could change and keep its stamp.
SETTLED_SECONDS = 2
_TROUBLE = sqlite3.Error, OSError, RuntimeError  # A damaged store, or no home to write to.


def checksums(paths: Sequence[str]) -> list[str]:
    """Empty for a file that cannot be read: the scan will list it."""
    keys = {path: fingerprint(os.path.abspath(path)) for path in paths}  # It may name a patient.
    stamps = {path: _stamp(path) for path in keys}
    found = {}
    with suppress(*_TROUBLE), closing(_open_store()) as store:
        query = "SELECT sha256 FROM films WHERE key = ? AND stamp = ?"
        for path, key in keys.items():
            if row := store.execute(query, (key, stamps[path])).fetchone():
                found[path] = row[0]
    left = [path for path in keys if path not in found]
    found |= zip(left, progress(ordered_map(_checksum, left), "Checksums", len(left)), strict=True)
    _remember({keys[p]: (stamps[p], found[p]) for p in left if stamps[p] and found[p]})
    return [found[path] for path in paths]


def _stamp(path: str) -> str:
    """Changes with any write, also one that puts the file's date back. Empty if it might not."""
    with suppress(OSError, ValueError):
        facts = os.stat(path)
        # Windows gives the time of creation for that of the last change.
        if os.name == "posix" and time.time() - facts.st_ctime >= SETTLED_SECONDS:
            return f"{facts.st_ino} {facts.st_size} {facts.st_mtime_ns} {facts.st_ctime_ns}"
    return ""


def _checksum(path: str) -> str:
    try:
        return sha256(Path(path)) if Path(path).is_file() else ""
    except OSError:
        return ""


def _remember(new: Mapping[str, tuple[str, str]]) -> None:
    with suppress(*_TROUBLE), closing(_open_store()) as store, store:
        rows = ((key, *values) for key, values in new.items())
        store.executemany("REPLACE INTO films VALUES (?, ?, ?)", rows)


def _open_store() -> sqlite3.Connection:
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "cxr-kit")
    folder.mkdir(0o700, parents=True, exist_ok=True)
    store = sqlite3.connect(folder / "checksums.sqlite")
    store.execute("CREATE TABLE IF NOT EXISTS films (key PRIMARY KEY, stamp, sha256)")
    return store
