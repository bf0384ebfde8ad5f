"""A study's reading as a secondary capture (PS3.3 A.8.1) and an Enhanced SR (A.35.2).

Both join the source's study. Their UIDs follow from what they hold, so the same films and models
give the same objects, and an archive that gets them twice keeps them once.
"""

import hashlib
import re
from collections.abc import Sequence
from datetime import date, datetime
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pydicom import uid

from kit import NAME, NOT_A_DEVICE, __version__, outputs
from kit.errors import KitError
from kit.files import fingerprint, replacing
from kit.imaging.film import Film, parse_sex
from kit.imaging.reader import read_stored
from kit.integration.capture import draw_capture
from kit.integration.encoding import Elements, encode, uid_of
from kit.integration.measurement_report import SCHEME, content_tree
from kit.integration.result import NO_FILM, Result
from kit.serving.manifest import ENSEMBLE
from kit.serving.predictor import OK
from kit.serving.study_reader import StudyReader
from kit.serving.study_reading import StudyReading

CAPTURE, REPORT = "capture", "report"
SOP_CLASSES = {CAPTURE: uid.SecondaryCaptureImageStorage, REPORT: uid.EnhancedSRStorage}
IMPLEMENTATION_UID = uid_of(NAME, "implementation")

# Copied from the source. The first are written empty if it lacks them (type 2).
_ALWAYS = (
    "PatientName", "PatientID", "PatientBirthDate", "PatientSex", "StudyInstanceUID", "StudyDate",
    "StudyTime", "StudyID", "AccessionNumber", "ReferringPhysicianName",
)  # fmt: skip
_IF_PRESENT = (
    "SpecificCharacterSet", "IssuerOfPatientID", "IssuerOfPatientIDQualifiersSequence",
    "IssuerOfAccessionNumberSequence", "StudyDescription",
)  # fmt: skip
_PLACE = ("StudyInstanceUID", "SeriesInstanceUID", "SOPClassUID", "SOPInstanceUID")
_SERIES = {CAPTURE: ("OT", "9001"), REPORT: ("SR", "9002")}  # The modality, and the number.
_TIME = re.compile(rb"([01]\d|2[0-3])([0-5]\d(([0-5]\d|60)(\.\d{1,6})?)?)?")
_UID = re.compile(rb"(?=.{3,64}$)[012](\.(0|[1-9]\d*))+")


class Instance(NamedTuple):
    part: str  # `CAPTURE` or `REPORT`.
    uid: str
    content: bytes  # A whole file (PS3.10).


class Edition(NamedTuple):
    """What a node knows of a study beyond the films at hand."""

    result: Result
    number: int
    made: datetime
    replaces: str = ""  # The UID of the last report.


class DicomWriter:
    """Safe to share between threads."""

    def __init__(self, reader: StudyReader) -> None:
        self.models = fingerprint(__version__, reader.identity())
        manifests = {reader.classifier.manifest.system: reader.classifier.manifest}
        manifests |= {name: b.manifest for name, b in reader.bundles.items() if name != ENSEMBLE}
        manifests |= {name: model.manifest for name, model in reader.additional_models.items()}
        self._versions = {
            name: f"{__version__}+{fingerprint(m.checksums, m.operating_points)[:8]}"
            for name, m in manifests.items()
            if name != "fusion"
        }

    def write(self, study: StudyReading, folder: Path) -> list[Path]:
        paths = []
        for instance in self.instances(study):
            paths.append(path := folder / outputs.dicom_name(instance.uid, instance.part))
            outputs.check([outputs.Output(path, outputs.Kind.DICOM)], ())
            if not outputs.is_result(path):  # One UID must not come to stand for two files.
                with replacing(path) as partial:
                    partial.write_bytes(instance.content)
        return paths

    def instances(self, study: StudyReading, edition: Edition | None = None) -> list[Instance]:
        """The capture, if a frontal film was read, and the report."""
        pairs = zip(study.inputs, study.films.outcomes, strict=True)
        sources = [
            (outcome.film, read_stored(given.source, (*_ALWAYS, *_IF_PRESENT, *_PLACE)))
            for given, outcome in sorted(pairs, key=lambda pair: pair[1].status != OK)
            if not given.problem and outcome.status != NO_FILM
        ]
        if edition and not any(header for _, header in sources):
            raise KitError("its headers cannot be read, so results would join no study")
        films = [film for film, _ in sources if film]
        places = [header for _, header in sources if _can_be_referred_to(header)]
        edition = edition or Edition(Result.of(study), len(places) or 1, datetime.now())
        pixels = sorted(hashlib.sha256(film.pixels.tobytes()).digest() for film in films)
        joined = _patient_and_study(next((header for _, header in sources if header), {}))
        joined["StudyInstanceUID"] = joined["StudyInstanceUID"] or uid_of(joined, pixels).encode()
        whose = self.models, joined["StudyInstanceUID"], joined["PatientID"]
        what = joined, pixels, sorted(p["SOPInstanceUID"] for p in places), edition.result

        def instance(part: str, own: Elements) -> Instance:
            instance_uid = uid_of(part, whose, what, edition.number)
            elements = {
                **joined,
                "SOPClassUID": SOP_CLASSES[part],
                "SOPInstanceUID": instance_uid,
                "Modality": _SERIES[part][0],
                "SeriesNumber": _SERIES[part][1],
                "SeriesInstanceUID": uid_of(part, whose),
                "SeriesDescription": f"{NAME} {part}, research only",
                "InstanceNumber": str(edition.number),
                "ContentDate": f"{edition.made:%Y%m%d}",
                "ContentTime": f"{edition.made:%H%M%S}",
                "ContentQualification": "RESEARCH",
                "Manufacturer": NAME,
                "ManufacturerModelName": NAME,
                "SoftwareVersions": f"{NAME} {__version__}",
                **own,
            }
            return Instance(part, instance_uid, _file(elements))

        series_uid = uid_of(REPORT, whose)
        of_film = {id(f): _reference(h) for f, h in sources if f and _can_be_referred_to(h)}
        shown_on = {
            found.label: reference
            for found in study.findings
            if found in edition.result.findings
            and (reference := of_film.get(id(study.heat_map(found.label)[0])))
        }
        references = [_reference(place) for place in places]
        tree = content_tree(edition.result, self._versions, references, shown_on, series_uid)
        last = (joined["StudyInstanceUID"], series_uid, SOP_CLASSES[REPORT], edition.replaces)
        replaced = [dict(zip(_PLACE, last, strict=True))] if edition.replaces else []
        report = instance(REPORT, {**tree, **_document(places, replaced)})
        if not films:
            return [report]
        picture = draw_capture(study, edition.result)
        return [instance(CAPTURE, _image(picture, films, list(of_film.values()))), report]


def _patient_and_study(header: Elements) -> dict[str, Any]:
    """Names and ids keep their bytes, valid or not, since an archive files by them.

    A date, time or sex in another spelling is put right, or else left empty.
    """
    joined = {keyword: header.get(keyword, b"") for keyword in _ALWAYS}
    joined |= {keyword: header.get(keyword) for keyword in _IF_PRESENT}
    for keyword in ("PatientBirthDate", "StudyDate"):
        digits = re.sub(rb"[./-]", b"", joined[keyword].strip())
        joined[keyword] = digits if _is_date(digits) else b""
    time = joined["StudyTime"].strip().replace(b":", b"")
    joined["StudyTime"] = time if _TIME.fullmatch(time) else b""
    sex = joined["PatientSex"].decode("latin-1")
    joined["PatientSex"] = sex if sex == "O" else parse_sex(sex)
    return joined


def _is_date(digits: bytes) -> bool:
    try:
        return digits.isdigit() and bool(date.fromisoformat(digits.decode())) and len(digits) == 8
    except ValueError:
        return False


def _can_be_referred_to(header: Elements) -> bool:
    """Whether it is an image whose UIDs are all there, and valid (PS3.5 9.1)."""
    if not all(_UID.fullmatch(header.get(keyword, b"")) for keyword in _PLACE):
        return False
    return "Image Storage" in uid.UID(header["SOPClassUID"].decode()).name


def _reference(place: Elements) -> Elements:
    return {f"Referenced{keyword}": place[keyword] for keyword in _PLACE[2:]}


def _by_study_and_series(places: Sequence[Elements]) -> list[Elements] | None:
    """The Hierarchical SOP Instance Reference Macro (PS3.3 C.17.2.1)."""
    studies: dict[bytes, dict[bytes, dict[bytes, Elements]]] = {}
    for place in places:
        study, series, _, instance = (place[keyword] for keyword in _PLACE)
        studies.setdefault(study, {}).setdefault(series, {})[instance] = _reference(place)
    return [
        {
            "StudyInstanceUID": study,
            "ReferencedSeriesSequence": [
                {"SeriesInstanceUID": series, "ReferencedSOPSequence": instances.values()}
                for series, instances in all_series.items()
            ],
        }
        for study, all_series in studies.items()
    ] or None


def _document(evidence: Sequence[Elements], replaced: Sequence[Elements]) -> Elements:
    scheme = {"CodingSchemeDesignator": SCHEME, "CodingSchemeName": NAME}
    return {
        "CodingSchemeIdentificationSequence": [scheme],
        "ReferencedPerformedProcedureStepSequence": [],
        "PerformedProcedureCodeSequence": [],
        "CurrentRequestedProcedureEvidenceSequence": _by_study_and_series(evidence),
        "PredecessorDocumentsSequence": _by_study_and_series(replaced),
        "PreliminaryFlag": "PRELIMINARY",
        "CompletionFlag": "COMPLETE",
        "VerificationFlag": "UNVERIFIED",
    }


def _image(picture: np.ndarray, films: Sequence[Film], references: list[Elements]) -> Elements:
    return {
        "ImageType": "DERIVED\\SECONDARY",
        "ConversionType": "WSD",
        "DerivationDescription": f"{NAME}. {NOT_A_DEVICE}",
        "SourceImageSequence": references or None,
        "BodyPartExamined": "CHEST",
        "PatientOrientation": "",
        # The legend names nobody, but a film may do so without saying it: never NO.
        "BurnedInAnnotation": "YES" if any(film.burned_in_text for film in films) else None,
        "SamplesPerPixel": 3,
        "PhotometricInterpretation": "RGB",
        "PlanarConfiguration": 0,
        "Rows": picture.shape[0],
        "Columns": picture.shape[1],
        "BitsAllocated": 8,
        "BitsStored": 8,
        "HighBit": 7,
        "PixelRepresentation": 0,
        "PixelData": picture.tobytes(),
    }


def _file(elements: Elements) -> bytes:
    """PS3.10 7.1."""
    meta = encode(
        {
            "FileMetaInformationVersion": b"\0\1",
            "MediaStorageSOPClassUID": elements["SOPClassUID"],
            "MediaStorageSOPInstanceUID": elements["SOPInstanceUID"],
            "TransferSyntaxUID": uid.ExplicitVRLittleEndian,
            "ImplementationClassUID": IMPLEMENTATION_UID,
            "ImplementationVersionName": f"{NAME} {__version__}"[:16],
        }
    )
    length = encode({"FileMetaInformationGroupLength": len(meta)})
    return b"".join((bytes(128), b"DICM", length, meta, encode(elements)))
