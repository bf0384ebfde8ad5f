"""DICOM files: which are radiographs, and their pixels and facts.

Causes never quote the decoder's own message, which may hold header values.
"""

from contextlib import suppress
from itertools import islice
from typing import BinaryIO

import numpy as np
from pydicom import uid
from pydicom.dataset import Dataset
from pydicom.encaps import generate_frames
from pydicom.pixels import apply_color_lut, pixel_array

from kit import NAME
from kit.errors import RefusedImage, SkippedImage
from kit.imaging.dicom_display import behind_shutter, display, is_transposed, padding, upright
from kit.imaging.dicom_header import film_facts, number_of, parse_dicom, pixel_aspect, text_of
from kit.imaging.film import OWN_RESULT, Film, check_size, count_halvings
from kit.imaging.streams import jpeg_2000_header, jpeg_header, reduced_jpeg_2000, wavelet_levels

_RADIOGRAPH_MODALITIES = {"CR", "DX", "DR", "RG", "OT", "SC", ""}
# pydicom tries GDCM first, which is slower and aborts on many damaged files.
_DECODERS = {
    uid.JPEGBaseline8Bit: "pillow",
    uid.RLELossless: "pydicom",
    **dict.fromkeys(uid.JPEGLSTransferSyntaxes, "pyjpegls"),
    **dict.fromkeys(uid.JPEG2000TransferSyntaxes, "pylibjpeg"),
}
_STREAM_HEADERS = {
    **dict.fromkeys(uid.JPEGTransferSyntaxes + uid.JPEGLSTransferSyntaxes, jpeg_header),
    **dict.fromkeys(uid.JPEG2000TransferSyntaxes, jpeg_2000_header),
}
_LOSSY_JPEG, _JPEG_END = (uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit), b"\xff\xd9"
_COLUMNS = 0x0028_0011  # The last element that `_check_is_one_radiograph` looks at.
# Archives and anonymisers rewrite one or another of these, so any of them is enough.
_SIGNED = ("Manufacturer", "SeriesDescription", "DerivationDescription", "SoftwareVersions")
_MOST_BYTES_A_PIXEL = 6
_WAVELET_SLACK = 7 / 8  # One level fewer would cost a 2,000 px film four times as much.
_DAMAGED = "truncated or damaged DICOM"
_MULTI_FRAME = "multi-frame DICOM object"


def decode_dicom(file: BinaryIO, least_side: int | None) -> Film:
    try:
        header = parse_dicom(file, last_tag=_COLUMNS)
        _check_is_one_radiograph(header)
        dataset = parse_dicom(file, pixel_bytes=_MOST_BYTES_A_PIXEL * header.Rows * header.Columns)
        stored = _stored_pixels(dataset, least_side)
        pixels = upright(display(stored, dataset, least_side), dataset)
        shape, aspect = (dataset.Rows, dataset.Columns), pixel_aspect(dataset)
        if is_transposed(dataset):
            shape, aspect = shape[::-1], 1 / aspect
        return Film(pixels, stored_shape=shape, pixel_aspect=aspect, **film_facts(dataset))
    except (RefusedImage, SkippedImage):
        raise
    except Exception as error:  # The parser raises nearly anything on damaged bytes.
        raise RefusedImage(_DAMAGED) from error


def _check_is_one_radiograph(header: Dataset) -> None:
    if any(text_of(header, keyword).startswith(NAME.upper()) for keyword in _SIGNED):
        raise SkippedImage(OWN_RESULT)
    kind = uid.UID(header.get("SOPClassUID") or "").name
    if "Rows" not in header:
        if not kind or "Image Storage" in kind:
            raise RefusedImage(f"{_DAMAGED}: its pixels are missing")
        raise SkippedImage("DICOM object without an image")
    modality = "CT" if "CT Image" in kind else text_of(header, "Modality")
    if modality not in _RADIOGRAPH_MODALITIES:
        raise RefusedImage(f"{modality[:8]} image, not a radiograph")
    if (number_of(header, "NumberOfFrames") or 1) > 1:
        raise RefusedImage(_MULTI_FRAME)
    if text_of(header, "PresentationIntentType") == "FOR PROCESSING" or "For Processing" in kind:
        raise RefusedImage("raw FOR PROCESSING image; export the one FOR PRESENTATION")
    check_size(header.Columns, header.Rows)


def _stored_pixels(dataset: Dataset, least_side: int | None) -> np.ndarray:
    if "PixelData" not in dataset:
        raise RefusedImage(f"{_DAMAGED}: its pixels are missing")
    syntax = dataset.file_meta.TransferSyntaxUID
    if syntax in uid.UncompressedTransferSyntaxes:
        pixels = _uncompressed(dataset)
    else:
        try:
            pixels = _decompress(dataset, syntax, least_side)
        except RefusedImage:
            raise
        except Exception as error:
            name = syntax.name if syntax.keyword else "an unknown transfer syntax"
            raise RefusedImage(f"cannot decode these pixels, stored as {name}") from error
    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        pixels = apply_color_lut(pixels, dataset)[..., :3]
    elif pixels.ndim > 2 + (dataset.SamplesPerPixel > 1):
        raise RefusedImage(_MULTI_FRAME)
    return pixels


def _uncompressed(dataset: Dataset) -> np.ndarray:
    """Clearing the unused bits takes three passes over the pixels, and is seldom needed."""
    if dataset.SamplesPerPixel == 1 and not dataset.PixelRepresentation:
        pixels = pixel_array(dataset, view_only=True, correct_unused_bits=False)
        if not int(pixels.max()) >> dataset.BitsStored:
            return pixels
    return pixel_array(dataset, view_only=dataset.SamplesPerPixel == 1)


def _decompress(dataset: Dataset, syntax: uid.UID, least_side: int | None) -> np.ndarray:
    stream, *others = islice(generate_frames(dataset.PixelData, number_of_frames=1), 2)
    if others:
        raise RefusedImage(_MULTI_FRAME)
    if not _fits_header(stream, dataset, syntax):
        raise RefusedImage(f"its {syntax.name} pixels are not of the size that its header gives")
    if least_side and syntax in uid.JPEG2000TransferSyntaxes and _can_reduce(stream, dataset):
        shape = (dataset.Rows, dataset.Columns)
        wanted = count_halvings(shape, least_side * _WAVELET_SLACK)
        if halvings := min(wanted, wavelet_levels(stream)):
            with suppress(OSError):  # The other decoder may yet read it.
                pixels = reduced_jpeg_2000(stream, halvings)
                # Padding that is blurred into the film is no longer known by its value.
                if pixels is not None and padding(pixels, dataset) is None:
                    return pixels
    if syntax in _LOSSY_JPEG and jpeg_header(stream).bits == 12:
        if _JPEG_END not in stream:  # GDCM would make the rest up.
            raise RefusedImage(f"{_DAMAGED}: its pixels are cut short")
        # pydicom declines these for GDCM, whose one JPEG codec goes by the stream and reads them.
        dataset.file_meta.TransferSyntaxUID = uid.JPEGLossless
        return pixel_array(dataset, decoding_plugin="gdcm")
    return pixel_array(dataset, decoding_plugin=_DECODERS.get(syntax, ""))


def _fits_header(stream: bytes, dataset: Dataset, syntax: uid.UID) -> bool:
    """A codec believes its stream, so the limits hold only if that agrees with the header."""
    rows, columns, samples = dataset.Rows, dataset.Columns, dataset.SamplesPerPixel
    if syntax in _STREAM_HEADERS:
        return samples <= 4 and _STREAM_HEADERS[syntax](stream)[:3] == (rows, columns, samples)
    return len(stream) < 2 * rows * columns * samples * dataset.BitsAllocated / 8 + 1000


def _can_reduce(stream: bytes, dataset: Dataset) -> bool:
    """Only values that are in order may be averaged: no palette, and no sign in disguise.

    What a shutter hides would be blurred into the film.
    """
    header = jpeg_2000_header(stream)
    grey = text_of(dataset, "PhotometricInterpretation").startswith("MONOCHROME")
    same_sign = header.signed == bool(dataset.PixelRepresentation)
    in_order = grey and same_sign and header.samples == 1 and header.bits <= 16
    return in_order and behind_shutter(dataset) is None
