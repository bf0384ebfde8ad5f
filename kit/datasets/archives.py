"""Archives of data are unpacked once, into a cache of limited size."""

import json
import logging
import os
from pathlib import Path

from kit.datasets.extraction import MAX_UNPACKED_BYTES, extract
from kit.files import UNFINISHED, fingerprint, locked, remove, replacing, write_text

log = logging.getLogger(__name__)

UNPACKED = Path("runs/unpacked")
MAX_CACHE_BYTES = MAX_UNPACKED_BYTES

_ARCHIVES = (".zip", ".tar", ".tgz", ".tar.gz")

_in_use: set[Path] = set()


def is_archive(path: Path) -> bool:
    return path.is_file() and path.name.lower().endswith(_ARCHIVES)


def unpack(archive: Path) -> Path:
    """A folder that holds what the archive holds now, and nothing else."""
    facts = archive.stat()
    # Unlike the time of modification, `st_ctime` cannot be carried over from another file.
    version = fingerprint(facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns)
    origin = fingerprint(archive.resolve())
    folder = UNPACKED / f"{origin}-{version}"
    with locked(UNPACKED):
        contents = _contents(folder)
        if contents != _recorded(folder):
            log.info("Unpacking %s into %s", archive.name, folder)
            for leftover in UNPACKED.glob("*"):
                if leftover.name.startswith((origin, *UNFINISHED)):
                    remove(leftover)
            others = _Others()
            with replacing(folder) as partial:
                extract(archive, partial, others.make_room)
            contents = _contents(folder)
        write_text(_record(folder), json.dumps(contents))  # Its time is that of the last use.
    _in_use.add(folder.absolute())
    return folder


class _Others:
    """The folders that are in the cache, the longest unused first."""

    def __init__(self) -> None:
        folders = sorted(UNPACKED.glob("*/"), key=_last_use)
        self.sizes = {folder: (_recorded(folder) or _contents(folder))[0] for folder in folders}
        self.total = sum(self.sizes.values())

    def make_room(self, size: int) -> None:
        for folder in list(self.sizes):
            if self.total + size <= MAX_CACHE_BYTES:
                return
            if folder.absolute() not in _in_use:
                self.total -= self.sizes.pop(folder)
                remove(_record(folder))
                remove(folder)


def _contents(folder: Path) -> tuple[int, str]:
    """Its bytes, and a name that changes when any file in it does."""
    paths = (os.path.join(root, name) for root, _, names in os.walk(folder) for name in names)
    files = sorted((path, (s := os.lstat(path)).st_size, s.st_mtime_ns) for path in paths)
    return sum(size for _, size, _ in files), fingerprint(files)


def _record(folder: Path) -> Path:
    return folder.with_suffix(".json")


def _recorded(folder: Path) -> tuple[int, str] | None:
    if not (folder.is_dir() and _record(folder).is_file()):
        return None
    size, name = json.loads(_record(folder).read_bytes())
    return size, name


def _last_use(folder: Path) -> int:
    return _record(folder).stat().st_mtime_ns if _record(folder).is_file() else 0
