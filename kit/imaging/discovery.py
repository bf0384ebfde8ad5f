"""Which files under a folder are inputs."""

import os
from collections.abc import Collection, Iterator
from pathlib import Path

_NOT_INPUTS = {
    ".ds_store",
    "__macosx",
    "thumbs.db",
    "desktop.ini",
    "dicomdir",
    ".git",
    ".ipynb_checkpoints",
}
_TABLE_SUFFIXES = (".csv", ".tsv", ".csv.gz", ".tsv.gz", ".xlsx")
_DOCUMENT_SUFFIXES = (
    ".csv", ".tsv", ".gz", ".xlsx", ".txt", ".md", ".json", ".xml", ".html", ".pdf", ".zip", ".tgz",
)  # fmt: skip


def is_table(path: Path) -> bool:
    return path.name.lower().endswith(_TABLE_SUFFIXES) and not path.name.startswith((".", "~$"))


def is_document(name: str) -> bool:
    return name.lower().endswith(_DOCUMENT_SUFFIXES)


def find_files(folder: Path, skip_folders: Collection[str] = ()) -> Iterator[str]:
    """Every file below `folder`, in name order. Links are followed, each folder once.

    A folder that cannot be listed is yielded itself, so that it is refused and not overlooked.
    """
    seen: set[str] = set()

    def walk(current: str) -> Iterator[str]:
        real = os.path.realpath(current)
        if real in seen:
            return
        seen.add(real)
        try:
            entries = sorted(os.scandir(current), key=lambda entry: entry.name)
        except OSError:
            yield current
            return
        for entry in entries:
            name = entry.name.lower()
            if name in _NOT_INPUTS or name.startswith("._"):
                continue
            if not os.path.isdir(entry):
                yield entry.path
            elif name not in skip_folders:
                yield from walk(entry.path)

    return walk(str(folder))
