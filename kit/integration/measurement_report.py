"""A result as the content tree of a Measurement Report (PS3.16 TID 1500)."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from pydicom.sr.codedict import codes
from pydicom.sr.coding import Code

from kit import NAME, NOT_A_DEVICE, __version__
from kit.files import fingerprint
from kit.integration.encoding import Elements, encode, plain_text, uid_of
from kit.integration.result import Result, title
from kit.serving.decisions import ABSENT, INDETERMINATE, NOT_VALIDATED, POSSIBLE, PRESENT
from kit.serving.findings import Finding

SCHEME = "99CXRKIT"  # Private (PS3.3 8.2), for what DICOM's own tables have no code for.

_CONTAINS, _MODIFIER, _CONTEXT = "CONTAINS", "HAS CONCEPT MOD", "HAS OBS CONTEXT"
_LONGEST_CODE, _LONGEST_MEANING = 16, 64
_DCM, _SCT = codes.DCM, codes.SCT
_FINDINGS = {
    "edema": _SCT.PulmonaryEdema,
    "effusion": _SCT.PleuralEffusion,
    "fibrosis": _SCT.Fibrosis,
    "infiltration": _DCM.Infiltrate,
    "mass": _SCT.Mass,
    "nodule": _SCT.Nodule,
    "pneumothorax": _SCT.Pneumothorax,
}
_CALLS = {
    PRESENT: _SCT.Present,
    POSSIBLE: Code("possible", SCHEME, "Possible"),
    ABSENT: _SCT.Absent,
    INDETERMINATE: _SCT.Undetermined,
    NOT_VALIDATED: Code("not_validated", SCHEME, "Not validated, so never called"),
}
_RATIO = Code("ctr", SCHEME, "Cardiothoracic ratio")
_ABNORMALITY = Code("abnormality", SCHEME, "Probability of any abnormality")
_DRAFT = Code("draft", SCHEME, "Draft report")
_EVALUATIONS = Code("C0034375", "UMLS", "Qualitative Evaluations")
_ENGLISH = Code("en", "RFC5646", "English")
_PROBABILITY, _NO_UNITS = _DCM.Probability, codes.UCUM.NoUnits


def content_tree(
    result: Result,
    versions: Mapping[str, str],
    images: Sequence[Elements],
    shown_on: Mapping[str, Elements],
    series_uid: str,
) -> Elements:
    """`versions` are the models', by name, that of the findings first. `images` are references to
    the study's films, and `shown_on` has that of the film from which a finding is taken.
    """

    def group(name: str, *items: bytes) -> bytes:  # TID 1501
        return _container(
            _DCM.MeasurementGroup,
            _fixed_text(_DCM.TrackingIdentifier, name, _CONTEXT),
            _item("UIDREF", _DCM.TrackingUniqueIdentifier, _CONTEXT, UID=uid_of(series_uid, name)),
            *items,
        )

    def number(name: Code, value: float, model: str, unit: Code = _NO_UNITS) -> bytes:  # TID 300
        measured = {"NumericValue": f"{value:.6g}", "MeasurementUnitsCodeSequence": _coded(unit)}
        algorithm = _algorithm(model, versions[model])
        return _item("NUM", name, MeasuredValueSequence=[measured], ContentSequence=algorithm)

    def finding(found: Finding, model: str, name: str, image: Elements | None) -> bytes:
        code = _FINDINGS.get(found.label) or _private(found.label)
        # A viewer that lists only this row must list nothing that is absent or in doubt.
        items = [_code(_DCM.Finding, code)] if found.grade == PRESENT else []
        items.append(number(_PROBABILITY, found.probability, model))
        items += [_image(image, _DCM.SourceOfMeasurement)] if image else []
        items += [_code(code, _CALLS[found.grade])] if found.grade else []
        return group(name, *items)

    main = next(iter(versions))
    groups = [finding(f, main, f.label, shown_on.get(f.label)) for f in result.findings]
    if result.abnormality is not None:
        groups.append(group("abnormality", number(_ABNORMALITY, result.abnormality, main)))
    if result.ctr is not None:
        groups.append(group("ctr", number(_RATIO, result.ctr, "anatomy", codes.UCUM.Ratio)))
    for model, findings in result.additional_models.items():
        groups += [finding(found, model, f"{model}: {found.label}", None) for found in findings]
    library = _container(_DCM.ImageLibraryGroup, *map(_image, images))
    return {
        "ValueType": "CONTAINER",
        "ConceptNameCodeSequence": _coded(_DCM.ImagingMeasurementReport),
        "ContinuityOfContent": "SEPARATE",
        "ContentTemplateSequence": [{"MappingResource": "DCMR", "TemplateIdentifier": "1500"}],
        "ContentSequence": [
            *_observation_context(),
            *([_container(_DCM.ImageLibrary, library)] if images else []),
            *([_container(_DCM.ImagingMeasurements, *groups)] if groups else []),
            _container(_EVALUATIONS, *_evaluations(result, versions)),
        ],
    }


@cache
def _observation_context() -> list[bytes]:
    """TID 1204, TID 1002 and 1004, and the procedure."""
    return [
        _code(_DCM.LanguageOfContentItemAndDescendants, _ENGLISH, _MODIFIER),
        _code(_DCM.ObserverType, _DCM.Device, _CONTEXT),
        _item("UIDREF", _DCM.DeviceObserverUID, _CONTEXT, UID=uid_of(NAME)),
        _text(_DCM.DeviceObserverName, f"{NAME} {__version__}", _CONTEXT),
        _code(_DCM.ProcedureReported, codes.LN.XRUnspecifiedBodyRegion, _MODIFIER),
    ]


def _evaluations(result: Result, versions: Mapping[str, str]) -> list[bytes]:
    comments = [NOT_A_DEVICE, *result.cautions, *result.ctr_cautions]
    comments += [f"No findings. A file of this study was {status}." for status in result.unread]
    items = [_text(_DCM.Comment, comment) for comment in comments]
    items += [_code(_DCM.QualityFinding, _private(name)) for name in result.faults]
    items += [_text(_DCM.Recommendation, advice) for advice in result.faults.values() if advice]
    if result.draft:
        items.append(_text(_DRAFT, result.draft))
    models = ", ".join(f"{name} {version}" for name, version in versions.items())
    return [*items, _fixed_text(_DCM.Comment, f"Models: {models}.")]


def _private(label: str) -> Code:
    value = plain_text(label)
    if len(value) > _LONGEST_CODE:  # Many viewers do not know the Long Code Value.
        value = f"{value[:11]}.{fingerprint(label)[:4]}"
    return Code(value, SCHEME, plain_text(title(label))[:_LONGEST_MEANING])


def _item(value_type: str, name: Code | None, relation: str = _CONTAINS, **value: Any) -> bytes:
    return encode(
        {
            "RelationshipType": relation,
            "ValueType": value_type,
            "ConceptNameCodeSequence": _coded(name) if name else None,
            **value,
        }
    )


def _container(name: Code, *items: bytes) -> bytes:
    return _item("CONTAINER", name, ContinuityOfContent="SEPARATE", ContentSequence=items)


def _text(name: Code, text: str, relation: str = _CONTAINS) -> bytes:
    return _item("TEXT", name, relation, TextValue=text.replace("\n", "\r\n"))


_fixed_text = cache(_text)


def _image(reference: Elements, name: Code | None = None) -> bytes:
    return _item("IMAGE", name, ReferencedSOPSequence=[reference])


@cache
def _code(name: Code, value: Code, relation: str = _CONTAINS) -> bytes:
    return _item("CODE", name, relation, ConceptCodeSequence=_coded(value))


@cache
def _algorithm(model: str, version: str) -> list[bytes]:  # TID 4019
    name = _text(_DCM.AlgorithmName, f"{NAME} {model}", _MODIFIER)
    return [name, _text(_DCM.AlgorithmVersion, version, _MODIFIER)]


@cache
def _coded(code: Code) -> list[bytes]:
    keywords = ("CodeValue", "CodingSchemeDesignator", "CodeMeaning")
    return [encode(dict(zip(keywords, code[:3], strict=True)))]
