"""One file → one film, or its identifiers. The first bytes tell the format, never the name."""

import io
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import cv2
import numpy as np
from PIL import Image, ImageFile, ImageOps

from kit.errors import RefusedImage, SkippedImage
from kit.imaging.discovery import is_document
from kit.imaging.film import (
    LATERAL,
    MAX_PIXELS,
    MODEL_SIDE,
    Film,
    check_size,
    shrink,
    to_eight_bits,
)
from kit.imaging.isolation import isolated

Source = str | Path | bytes  # A file, or its content.

MAX_FILE_BYTES = 500_000_000
UNREADABLE = "cannot be read"  # How a cause starts that is the disk's, not the file's.
PRINTED_IDS = ("study_uid", "patient_id", "accession")  # The columns that `--ids` adds.

_HEAD_BYTES = 132
_SIGNATURES = {
    b"\x89PNG": "PNG",
    b"\xff\xd8\xff": "JPEG",
    b"II*\0": "TIFF",
    b"MM\0*": "TIFF",
    b"BM": "BMP",
    # Without its preamble, a DICOM file opens with the marker or with a tag of group 2 or 8.
    **dict.fromkeys((b"DICM", b"\x02\x00", b"\x08\x00", b"\x00\x08"), "DICOM"),
}
_JPEG_SCAN, _USUAL_SCANS = b"\xff\xda", 20
_PNG_END = b"IEND\xaeB`\x82"
_TIFF_PHOTOMETRIC, _WHITE_IS_ZERO = 262, 0
_STUDY_UID_TAG = 0x0020_000D


class HeaderIds(NamedTuple):
    """The identifiers in a DICOM header. They are read apart, so that no `Film` holds one."""

    study_uid: str = ""
    patient_id: str = ""
    accession: str = ""
    issuer: str = ""  # Of the patient's id.
    study_time: str = ""  # YYYYMMDDHHMMSS, so that it sorts; empty without a date.

    def printed(self) -> dict[str, str]:
        return {name: getattr(self, name) for name in PRINTED_IDS}


def read_film(source: Source, least_side: int | None = MODEL_SIDE) -> Film:
    """Decode a file, or a file's bytes. Raises `RefusedImage` or `SkippedImage` with the cause.

    A large film is halved until its short side is near `least_side`; `None` keeps every pixel.
    """
    with _open_source(source) as file:
        file_format = _checked_format(file, source)
        if _is_safe_in_process(file, file_format):
            return _decode_picture(file, file_format, least_side)
    return isolated(_decode, _for_worker(source), file_format, least_side)


def read_frontal(source: Source, least_side: int | None = MODEL_SIDE) -> Film:
    """As `read_film`, but a film whose header says that it is lateral is skipped."""
    film = read_film(source, least_side)
    if film.view == LATERAL:
        raise SkippedImage("lateral view")
    return film


def read_ids(source: Source) -> HeaderIds:
    """Reads no pixels. All are empty for anything that is not readable DICOM."""
    return HeaderIds(*_from_header(source, None))


def read_stored(source: Source, keywords: Sequence[str]) -> dict[str, Any]:
    """These elements as the header stores them, to be copied. Empty unless it is readable DICOM."""
    return dict(_from_header(source, keywords))


def _from_header(source: Source, keywords: Sequence[str] | None) -> Any:
    try:
        with _open_source(source) as file:
            is_dicom = _image_format(file.read(_HEAD_BYTES)) == "DICOM"
        return isolated(_parse_header, _for_worker(source), keywords) if is_dicom else ()
    except RefusedImage:
        return ()


def _parse_header(source: Source, keywords: Sequence[str] | None) -> Any:
    from pydicom.tag import Tag  # As in `_decode`.

    from kit.imaging.dicom_header import identifiers, parse_dicom, stored_values

    try:
        with _open_source(source) as file:
            if keywords is None:
                return identifiers(parse_dicom(file, last_tag=_STUDY_UID_TAG))
            return stored_values(parse_dicom(file, last_tag=max(map(Tag, keywords))), keywords)
    except Exception:  # The parser raises nearly anything on damaged bytes.
        return ()


def _is_safe_in_process(file: BinaryIO, file_format: str) -> bool:
    """These decoders make one pass over the pixels, and are worth no worker's start-up."""
    if file_format == "JPEG":  # Each scan of a progressive JPEG is another pass.
        return file.read().count(_JPEG_SCAN) <= _USUAL_SCANS
    return file_format in ("PNG", "BMP")


def _decode(source: Source, file_format: str, least_side: int | None) -> Film:
    from kit.imaging.dicom import decode_dicom  # Only workers import pydicom, which is slow.

    with _open_source(source) as file:
        if file_format == "DICOM":
            return decode_dicom(file, least_side)
        return _decode_picture(file, file_format, least_side)


def _checked_format(file: BinaryIO, source: Source) -> str:
    head = file.read(_HEAD_BYTES)
    if not (file_format := _image_format(head)):
        if not isinstance(source, bytes) and is_document(str(source)):
            raise SkippedImage("a document or table, not an image")
        raise RefusedImage("not a PNG, JPEG, TIFF, BMP or DICOM file" if head else "empty file")
    if file.seek(0, os.SEEK_END) > MAX_FILE_BYTES:
        raise RefusedImage(f"over the limit of {MAX_FILE_BYTES // 10**6} MB a file")
    file.seek(0)
    return file_format


def _image_format(head: bytes) -> str | None:
    if head[128:132] == b"DICM":
        return "DICOM"
    return next((name for start, name in _SIGNATURES.items() if head.startswith(start)), None)


def _for_worker(source: Source) -> Source:
    """The same file, for a process with another working folder."""
    return source if isinstance(source, bytes) else os.path.realpath(source)


@contextmanager
def _open_source(source: Source) -> Iterator[BinaryIO]:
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
        raise RefusedImage(f"{UNREADABLE} ({error.strerror})") from error


def _why_no_file(path: Path) -> str:
    if path.is_dir():
        return "a folder that cannot be listed"
    if path.exists():
        return "not a regular file"
    return "a link that leads nowhere" if path.is_symlink() else "no such file"


def _decode_picture(file: BinaryIO, file_format: str, least_side: int | None) -> Film:
    try:
        with Image.open(file, formats=[file_format]) as image:
            check_size(*image.size)
            # A JPEG's further frames are a camera's previews.
            if file_format != "JPEG" and getattr(image, "is_animated", False):
                raise RefusedImage(f"multi-frame {file_format}")
            values = _grey_values(image, file)
    except RefusedImage:
        raise
    except Image.DecompressionBombError as error:
        raise RefusedImage(f"over the limit of {MAX_PIXELS:,} pixels") from error
    except Exception as error:  # Decoders raise nearly anything on damaged bytes.
        raise RefusedImage(f"truncated or damaged {file_format}") from error
    return Film(shrink(to_eight_bits(values), least_side), stored_shape=values.shape)


def _grey_values(image: ImageFile.ImageFile, file: BinaryIO) -> np.ndarray:
    if len(image.getbands()) > 1 and ";16" in str(image.tile[0].args) and image.format != "BMP":
        # Pillow keeps only the high byte of 16-bit colour.
        if (values := _opencv_grey(file)) is None:
            raise ValueError("OpenCV could not decode it")
        return values
    if _is_bare_grey_png(image, file) and (values := _opencv_grey(file)) is not None:
        return values
    white_is_zero = getattr(image, "tag_v2", {}).get(_TIFF_PHOTOMETRIC) == _WHITE_IS_ZERO
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith(("I", "F")):
        values = np.asarray(image)
        # Pillow inverts such files itself only up to 8 bits.
        return values.max() - values if white_is_zero else values
    return np.asarray(image if image.mode == "L" else image.convert("L"))


def _is_bare_grey_png(image: ImageFile.ImageFile, file: BinaryIO) -> bool:
    """Pillow waits for the GIL at each chunk. OpenCV does not, but prints warnings for others."""
    if image.format != "PNG" or image.mode not in ("L", "I;16") or image.info.keys() - {"dpi"}:
        return False
    file.seek(-len(_PNG_END), os.SEEK_END)
    return file.read() == _PNG_END


def _opencv_grey(file: BinaryIO) -> np.ndarray | None:
    file.seek(0)
    flags = cv2.IMREAD_GRAYSCALE | cv2.IMREAD_ANYDEPTH
    return cv2.imdecode(np.frombuffer(file.read(), np.uint8), flags)
