"""One file → one film. The format is told from the content, never from the name."""

from pathlib import Path

from kit.errors import RefusedImage, SkippedImage
from kit.imaging.discovery import is_document
from kit.imaging.film import LATERAL, Film
from kit.imaging.picture import decode_picture, picture_format

MAX_FILE_BYTES = 500_000_000

_HEAD_BYTES = 132
# Without its preamble, a DICOM file opens with the marker or with a tag of group 2 or 8.
_BARE_DICOM_STARTS = (b"DICM", b"\x02\x00", b"\x08\x00", b"\x00\x08")


def read_film(source: str | Path | bytes) -> Film:
    """Decode a file, or a file's bytes. Raises `RefusedImage` or `SkippedImage` with the cause."""
    content = source if isinstance(source, bytes) else _read_bytes(Path(source))
    file_format = _format(content)
    if file_format == "DICOM":
        from kit.imaging.dicom import decode_dicom  # pydicom is slow to import.

        return decode_dicom(content)
    if file_format:
        return decode_picture(content, file_format)
    raise RefusedImage("not a PNG, JPEG, TIFF, BMP or DICOM file" if content else "empty file")


def read_frontal(source: str | Path | bytes) -> Film:
    """As `read_film`, but a film whose header says that it is lateral is skipped."""
    film = read_film(source)
    if film.view == LATERAL:
        raise SkippedImage("lateral view")
    return film


def _format(head: bytes) -> str | None:
    if head[128:132] == b"DICM" or head.startswith(_BARE_DICOM_STARTS):
        return "DICOM"
    return picture_format(head)


def _read_bytes(path: Path) -> bytes:
    try:
        if not path.is_file():
            raise RefusedImage("not a regular file" if path.exists() else "no such file")
        with path.open("rb") as file:
            head = file.read(_HEAD_BYTES)
            if not _format(head):
                if is_document(path.name):
                    raise SkippedImage("a document or table, not an image")
                return head
            if path.stat().st_size > MAX_FILE_BYTES:
                raise RefusedImage(f"over the limit of {MAX_FILE_BYTES // 10**6} MB a file")
            file.seek(0)
            return file.read()
    except OSError as error:
        raise RefusedImage(f"cannot be opened ({error.strerror})") from error
