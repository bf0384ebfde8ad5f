"""One file → one film."""

import os
from typing import BinaryIO

from kit.errors import RefusedImage, SkippedImage
from kit.imaging.discovery import is_document
from kit.imaging.film import LATERAL, MODEL_SIDE, Film
from kit.imaging.formats import HEAD_BYTES, Source, for_worker, image_format, open_source
from kit.imaging.isolation import isolated
from kit.imaging.picture import decode_picture

MAX_FILE_BYTES = 500_000_000

_JPEG_SCAN, _USUAL_SCANS = b"\xff\xda", 20


def read_film(source: Source, least_side: int | None = MODEL_SIDE) -> Film:
    """Decode a file, or a file's bytes. Raises `RefusedImage` or `SkippedImage` with the cause.

    A large film is halved until its short side is near `least_side`; `None` keeps every pixel.
    """
    with open_source(source) as file:
        file_format = _checked_format(file, source)
        if _is_safe_in_process(file, file_format):
            return decode_picture(file, file_format, least_side)
    return isolated(_decode, for_worker(source), file_format, least_side)


def read_frontal(source: Source, least_side: int | None = MODEL_SIDE) -> Film:
    """As `read_film`, but a film whose header says that it is lateral is skipped."""
    film = read_film(source, least_side)
    if film.view == LATERAL:
        raise SkippedImage("lateral view")
    return film


def _is_safe_in_process(file: BinaryIO, file_format: str) -> bool:
    """These decoders make one pass over the pixels, and are worth no worker's start-up."""
    if file_format == "JPEG":  # Each scan of a progressive JPEG is another pass.
        return file.read().count(_JPEG_SCAN) <= _USUAL_SCANS
    return file_format in ("PNG", "BMP")


def _decode(source: Source, file_format: str, least_side: int | None) -> Film:
    from kit.imaging.dicom import decode_dicom  # Only workers import pydicom, which is slow.

    with open_source(source) as file:
        if file_format == "DICOM":
            return decode_dicom(file, least_side)
        return decode_picture(file, file_format, least_side)


def _checked_format(file: BinaryIO, source: Source) -> str:
    head = file.read(HEAD_BYTES)
    if not (file_format := image_format(head)):
        if not isinstance(source, bytes) and is_document(str(source)):
            raise SkippedImage("a document or table, not an image")
        raise RefusedImage("not a PNG, JPEG, TIFF, BMP or DICOM file" if head else "empty file")
    if file.seek(0, os.SEEK_END) > MAX_FILE_BYTES:
        raise RefusedImage(f"over the limit of {MAX_FILE_BYTES // 10**6} MB a file")
    file.seek(0)
    return file_format
