"""Finds a public data set's tables by their names."""

import re
from pathlib import Path


def find_named(folder: Path, pattern: str) -> Path | None:
    """The last file in `folder`, in name order, whose name starts with `pattern`."""
    names = re.compile(rf"({pattern})\.(csv|tsv|txt|xlsx)(\.gz)?", re.IGNORECASE)
    return max((path for path in folder.iterdir() if names.fullmatch(path.name)), default=None)


def find_main_table(data: Path, pattern: str) -> Path | None:
    """The table of that name in the folder `data`, or `data` itself if it has that name."""
    if data.is_dir():
        return find_named(data, pattern)
    return data if re.match(rf"({pattern})\.", data.name, re.IGNORECASE) else None
