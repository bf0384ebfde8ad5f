"""The identifiers in a DICOM header. They are read apart, so that a `Film` never holds one."""

import io
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from kit.imaging.formats import HEAD_BYTES, image_format

if TYPE_CHECKING:
    from pydicom.dataset import Dataset

_STUDY_UID, _PATIENT_ID, _ACCESSION = 0x0020_000D, 0x0010_0020, 0x0008_0050


class HeaderIds(NamedTuple):
    study_uid: str = ""
    patient_id: str = ""
    accession: str = ""


def read_ids(source: str | Path | bytes) -> HeaderIds:
    """Reads no pixels. All are empty for anything that is not readable DICOM."""
    try:
        if not isinstance(source, bytes) and not Path(source).is_file():
            return HeaderIds()
        with io.BytesIO(source) if isinstance(source, bytes) else open(source, "rb") as file:
            if image_format(file.read(HEAD_BYTES)) != "DICOM":
                return HeaderIds()
            from kit.imaging.dicom_file import parse_dicom  # pydicom is slow to import.

            file.seek(0)
            header = parse_dicom(file, last_tag=_STUDY_UID)
        return HeaderIds(*(_text(header, tag) for tag in (_STUDY_UID, _PATIENT_ID, _ACCESSION)))
    except Exception:  # The parser raises nearly anything on damaged bytes.
        return HeaderIds()


def _text(header: "Dataset", tag: int) -> str:
    from pydicom.charset import convert_encodings, decode_bytes

    # From the raw bytes, because pydicom's warnings quote a value that breaks the standard.
    stored = header.get_item(tag).value if tag in header else None
    encodings = convert_encodings(header.get("SpecificCharacterSet"))
    return decode_bytes(stored, encodings, set()).strip("\0 ") if stored else ""
