"""The identifiers in a DICOM header. They are read apart, so that a `Film` never holds one."""

from typing import NamedTuple

from kit.errors import RefusedImage
from kit.imaging.formats import HEAD_BYTES, Source, for_worker, image_format, open_source
from kit.imaging.isolation import isolated

_STUDY_UID_TAG = 0x0020_000D


class HeaderIds(NamedTuple):
    study_uid: str = ""
    patient_id: str = ""
    accession: str = ""


def read_ids(source: Source) -> HeaderIds:
    """Reads no pixels. All are empty for anything that is not readable DICOM."""
    try:
        with open_source(source) as file:
            is_dicom = image_format(file.read(HEAD_BYTES)) == "DICOM"
        return isolated(_parse_ids, for_worker(source)) if is_dicom else HeaderIds()
    except RefusedImage:
        return HeaderIds()


def _parse_ids(source: Source) -> HeaderIds:
    from kit.imaging.dicom_file import parse_dicom  # Only workers import pydicom, which is slow.

    try:
        with open_source(source) as file:
            header = parse_dicom(file, last_tag=_STUDY_UID_TAG)
        keywords = ("StudyInstanceUID", "PatientID", "AccessionNumber")
        return HeaderIds(*(str(header.get(keyword) or "").strip() for keyword in keywords))
    except Exception:  # The parser raises nearly anything on damaged bytes.
        return HeaderIds()
