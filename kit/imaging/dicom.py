"""DICOM files, shown as a viewer would show them.

Causes never quote the decoder's own message, which may hold header values.
"""

import io
from typing import Any

import numpy as np
import pydicom
from pydicom import uid
from pydicom.dataset import Dataset
from pydicom.multival import MultiValue
from pydicom.pixels import apply_color_lut, pixel_array

from kit.errors import RefusedImage, SkippedImage
from kit.imaging.film import Film, check_size, parse_age, parse_sex, parse_view, to_eight_bits

_RADIOGRAPH_MODALITIES = {"CR", "DX", "DR", "RG", "OT", "SC", ""}
# pydicom tries GDCM first, which can abort the process on a damaged file and holds the GIL.
_DECODERS = {
    uid.JPEGBaseline8Bit: "pillow",
    uid.RLELossless: "pydicom",
    **dict.fromkeys(uid.JPEGLSTransferSyntaxes, "pyjpegls"),
    **dict.fromkeys(uid.JPEG2000TransferSyntaxes, "pylibjpeg"),
}
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
_DAMAGED = "truncated or damaged DICOM"


def decode_dicom(content: bytes) -> Film:
    try:
        dataset = _parse(content)
        _check_is_one_radiograph(dataset)
        return Film(
            _display(_stored_pixels(dataset), dataset),
            age=parse_age(_text(dataset, "PatientAge")),
            sex=parse_sex(_text(dataset, "PatientSex")),
            view=parse_view(_text(dataset, "ViewPosition")),
            burned_in_text=_text(dataset, "BurnedInAnnotation") == "YES",
            device=_device(dataset),
        )
    except (RefusedImage, SkippedImage):
        raise
    except Exception as error:  # The parser raises nearly anything on damaged bytes.
        raise RefusedImage(_DAMAGED) from error


def _parse(content: bytes) -> Dataset:
    if content.startswith(b"DICM"):
        content = bytes(128) + content
    dataset = pydicom.dcmread(io.BytesIO(content), force=True)
    if not dataset.file_meta.get("TransferSyntaxUID"):
        implicit, little_endian = dataset.original_encoding
        explicit = uid.ExplicitVRLittleEndian if little_endian else uid.ExplicitVRBigEndian
        dataset.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian if implicit else explicit
    return dataset


def _text(dataset: Dataset, keyword: str) -> str:
    return str(dataset.get(keyword) or "").strip().upper()


def _device(dataset: Dataset) -> str:
    names = (dataset.get(keyword) for keyword in ("Manufacturer", "ManufacturerModelName"))
    return " ".join(word for name in names for word in str(name or "").split())


def _number(dataset: Dataset, keyword: str) -> float | None:
    """The value, or the first of several."""
    value: Any = dataset.get(keyword)
    if isinstance(value, MultiValue):
        value = value[0]
    return None if value in (None, "") else float(value)


def _check_is_one_radiograph(dataset: Dataset) -> None:
    kind = uid.UID(dataset.get("SOPClassUID") or "").name
    if "PixelData" not in dataset:
        if not kind or "Image Storage" in kind or "Rows" in dataset:
            raise RefusedImage(f"{_DAMAGED}: its pixels are missing")
        raise SkippedImage("DICOM object without an image")
    modality = "CT" if "CT Image" in kind else _text(dataset, "Modality")
    if modality not in _RADIOGRAPH_MODALITIES:
        raise RefusedImage(f"{modality[:8]} image, not a radiograph")
    if (_number(dataset, "NumberOfFrames") or 1) > 1:
        raise RefusedImage("multi-frame DICOM object")
    if _text(dataset, "PresentationIntentType") == "FOR PROCESSING" or "For Processing" in kind:
        raise RefusedImage("raw FOR PROCESSING image; export the one FOR PRESENTATION")
    check_size(dataset.Columns, dataset.Rows)


def _stored_pixels(dataset: Dataset) -> np.ndarray:
    syntax = dataset.file_meta.TransferSyntaxUID
    try:
        pixels = pixel_array(dataset, decoding_plugin=_DECODERS.get(syntax, ""))
    except Exception as error:
        if syntax in uid.UncompressedTransferSyntaxes:
            raise
        raise RefusedImage(f"cannot decode these pixels, stored as {syntax.name}") from error
    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        pixels = apply_color_lut(pixels, dataset)[..., :3]
    elif pixels.ndim == 3 and dataset.SamplesPerPixel == 1:
        raise RefusedImage("multi-frame DICOM object")
    return pixels


def _display(stored: np.ndarray, dataset: Dataset) -> np.ndarray:
    if stored.ndim == 3:
        return to_eight_bits(stored @ _LUMA)
    if stored.itemsize > 2:
        return _grey_levels(stored.astype(np.float64), dataset)
    # Work out each stored value that occurs once, not once a pixel.
    codes = stored.astype(np.uint16, copy=False)
    occurs = np.zeros(2**16, bool)
    occurs[codes] = True
    values = np.flatnonzero(occurs).astype(np.int16 if stored.dtype.kind == "i" else np.uint16)
    table = np.zeros(2**16, np.uint8)
    table[occurs] = _grey_levels(values.astype(np.float64), dataset)
    return table[codes]


def _grey_levels(stored: np.ndarray, dataset: Dataset) -> np.ndarray:
    shown = _apply_voi(_apply_modality(stored, dataset), dataset)
    if (
        _text(dataset, "PhotometricInterpretation") == "MONOCHROME1"
        or _text(dataset, "PresentationLUTShape") == "INVERSE"
    ):
        shown = -shown
    padding = _is_padding(stored, dataset)
    if padding.all():
        raise RefusedImage("blank image")
    return to_eight_bits(np.where(padding, shown[~padding].min(), shown))


def _is_padding(stored: np.ndarray, dataset: Dataset) -> np.ndarray:
    keywords = ("PixelPaddingValue", "PixelPaddingRangeLimit")
    ends = [end for keyword in keywords if (end := _number(dataset, keyword)) is not None]
    if not ends:
        return np.zeros(stored.shape, bool)
    if dataset.PixelRepresentation:  # Some writers store a negative value as unsigned.
        ends = [end - 2**16 if end >= 2**15 else end for end in ends]
    return (min(ends) <= stored) & (stored <= max(ends))


def _apply_modality(values: np.ndarray, dataset: Dataset) -> np.ndarray:
    if dataset.get("ModalityLUTSequence"):
        return _look_up(values, dataset.ModalityLUTSequence[0], dataset)
    slope, intercept = _number(dataset, "RescaleSlope"), _number(dataset, "RescaleIntercept")
    return values * (slope or 1) + (intercept or 0)


def _apply_voi(values: np.ndarray, dataset: Dataset) -> np.ndarray:
    if dataset.get("VOILUTSequence") and dataset.VOILUTSequence[0].get("LUTData"):
        return _look_up(values, dataset.VOILUTSequence[0], dataset)
    centre, width = _number(dataset, "WindowCenter"), _number(dataset, "WindowWidth")
    if centre is None or width is None or width <= 0:
        return values
    function = _text(dataset, "VOILUTFunction")
    if function == "SIGMOID":
        return np.tanh(2 * (values - centre) / width)
    if function != "LINEAR_EXACT":
        centre, width = centre - 0.5, max(width - 1, 1e-6)
    return ((values - centre) / width).clip(-0.5, 0.5)


def _look_up(values: np.ndarray, item: Dataset, dataset: Dataset) -> np.ndarray:
    # pydicom's own look-up wraps its index around in 8-bit tables and after a rescale.
    entries, first, _ = item.LUTDescriptor
    table = item.LUTData
    if isinstance(table, bytes):
        order = "<" if dataset.file_meta.TransferSyntaxUID.is_little_endian else ">"
        table = np.frombuffer(table, "u1" if len(table) == entries else f"{order}u2")
    table = np.asarray(table, np.float64)
    return table[(values - first).round().clip(0, len(table) - 1).astype(int)]
