"""Opens an image file, and tells its format from its first bytes, never from its name."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from kit.errors import RefusedImage

Source = str | Path | bytes  # A file, or its content.

HEAD_BYTES = 132

_SIGNATURES = {
    b"\x89PNG": "PNG",
    b"\xff\xd8\xff": "JPEG",
    b"II*\0": "TIFF",
    b"MM\0*": "TIFF",
    b"BM": "BMP",
    # Without its preamble, a DICOM file opens with the marker or with a tag of group 2 or 8.
    **dict.fromkeys((b"DICM", b"\x02\x00", b"\x08\x00", b"\x00\x08"), "DICOM"),
}


def image_format(head: bytes) -> str | None:
    if head[128:132] == b"DICM":
        return "DICOM"
    return next((name for start, name in _SIGNATURES.items() if head.startswith(start)), None)


def for_worker(source: Source) -> Source:
    """The same file, for a process with another working folder."""
    return source if isinstance(source, bytes) else os.path.realpath(source)


@contextmanager
def open_source(source: Source) -> Iterator[BinaryIO]:
    if isinstance(source, bytes):
        yield io.BytesIO(source)
        return
    path = Path(source)
    try:
        if not path.is_file():  # Opening a pipe or a device could wait for ever.
            raise RefusedImage(_why_no_file(path))
        with path.open("rb") as file:
            yield file
    except OSError as error:
        raise RefusedImage(f"cannot be read ({error.strerror})") from error


def _why_no_file(path: Path) -> str:
    if path.is_dir():
        return "a folder that cannot be listed"
    if path.exists():
        return "not a regular file"
    return "a link that leads nowhere" if path.is_symlink() else "no such file"
