"""Opens a zip file, as archives and workbooks are, only if it is safe to read."""

import os
import zipfile
from pathlib import Path

from kit.errors import KitError

MAX_MEMBERS = 1_000_000

_INDEX_BYTES_A_MEMBER = 300
_INDEX_ENTRY = b"PK\x01\x02"
_AFTER_INDEX_BYTES = 2**17


def open_zip(path: Path) -> zipfile.ZipFile:
    """Its members then give no more bytes than their `file_size`, and in small steps."""
    if _has_too_many_members(path):
        raise KitError(f"{path} is over the limit of {MAX_MEMBERS:,} files")
    archive = zipfile.ZipFile(path)
    usual = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
    if any(m.flag_bits & 1 or m.compress_type not in usual for m in archive.infolist()):
        archive.close()
        raise KitError(f"{path} is encrypted, or packed by another method than Deflate")
    return archive


def _has_too_many_members(path: Path) -> bool:
    """`ZipFile` would parse the whole index first, at a second for 100,000 members."""
    with path.open("rb") as file:
        end = zipfile._EndRecData(file)  # type: ignore[attr-defined]
        index_bytes = end[zipfile._ECD_SIZE] if end else 0  # type: ignore[attr-defined]
        if index_bytes > MAX_MEMBERS * _INDEX_BYTES_A_MEMBER:
            return True
        file.seek(max(0, file.seek(0, os.SEEK_END) - index_bytes - _AFTER_INDEX_BYTES))
        return file.read().count(_INDEX_ENTRY) > MAX_MEMBERS
