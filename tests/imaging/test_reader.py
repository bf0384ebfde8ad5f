import io
from contextlib import suppress
from functools import partial

import cv2
import numpy as np
import openjpeg
import pydicom
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pydicom import uid
from pydicom.data import get_testdata_file
from pydicom.pixels import apply_modality_lut, apply_voi_lut

from kit.errors import RefusedImage, SkippedImage
from kit.imaging.discovery import find_files
from kit.imaging.film import to_eight_bits
from kit.imaging.reader import HeaderIds, read_film, read_frontal, read_ids
from kit.imaging.sample import sample_film
from kit.serving.classifier import Classifier
from tests.conftest import phantom, touch
from tests.imaging.dicom_files import dataset, dicom, encoded, lossless_jpeg, lut, wrapped

GREY = to_eight_bits(phantom()[20:220, 10:250])
TWELVE = GREY.astype(np.uint16) * 16


def picture(image, file_format="PNG", **options):
    buffer = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(
        buffer, file_format, **options
    )
    return buffer.getvalue()


def rotated_with_exif(file_format="JPEG"):
    exif = Image.Exif()
    exif[274] = 6
    return picture(np.rot90(GREY), file_format, quality=100, exif=exif)


def palette():
    image = Image.fromarray(255 - GREY).convert("P")
    image.putpalette([255 - level for level in range(256) for _ in range(3)])
    return picture(image)


def compressed(syntax):
    film = dataset(TWELVE, 12)
    film.compress(syntax)
    return encoded(film)


def deflated():
    film = dataset(TWELVE, 12)
    film.file_meta.TransferSyntaxUID = uid.DeflatedExplicitVRLittleEndian
    return encoded(film)


def baseline_jpeg():
    return wrapped(picture(GREY, "JPEG", quality=100), uid.JPEGBaseline8Bit, GREY)


def without_meta(implicit=True, little_endian=True):
    film, buffer = dataset(TWELVE, 12), io.BytesIO()
    del film.file_meta
    film.PixelData = TWELVE.astype("<u2" if little_endian else ">u2").tobytes()
    pydicom.dcmwrite(buffer, film, implicit_vr=implicit, little_endian=little_endian)
    return buffer.getvalue()


def padded():
    stored = np.where(GREY == 0, -2000, 4080 - TWELVE.astype(np.int16)).astype(np.int16)
    film = dataset(stored, photometric="MONOCHROME1")
    film.add_new("PixelPaddingValue", "SS", -2000)
    return encoded(film)


SQUARED = np.round(np.sqrt(GREY / 255) * 4095).astype(np.uint16)
FORMS = {
    "png": lambda: picture(GREY),
    "png without its end": lambda: picture(GREY)[:-12],
    "png with a profile": lambda: picture(GREY, icc_profile=b"of no grey picture"),
    "png with exif rotation": partial(rotated_with_exif, "PNG"),
    "bmp": lambda: picture(GREY, "BMP"),
    "tiff": lambda: picture(GREY, "TIFF"),
    "rgb": lambda: picture(Image.fromarray(GREY).convert("RGB")),
    "rgba": lambda: picture(Image.fromarray(GREY).convert("RGBA")),
    "palette": palette,
    "jpeg with exif rotation": rotated_with_exif,
    "10 of 16 bits": lambda: picture(TWELVE // 4),
    "14 of 16 bits in tiff": lambda: picture(TWELVE * 4, "TIFF"),
    "12 of 16 bits in rgb": lambda: cv2.imencode(".png", np.dstack([TWELVE] * 3))[1].tobytes(),
    "float tiff": lambda: picture(GREY / np.float32(255), "TIFF"),
    "dicom": lambda: dicom(TWELVE, 12),
    "dicom rgb": lambda: dicom(np.dstack([GREY] * 3), photometric="RGB"),
    "dicom rgb, 16 bits": lambda: dicom(np.dstack([TWELVE] * 3), photometric="RGB"),
    "no preamble": lambda: dicom(TWELVE, 12)[132:],
    "marker but no preamble": lambda: dicom(TWELVE, 12)[128:],
    "no file meta": without_meta,
    "explicit, no file meta": lambda: without_meta(implicit=False),
    "big endian": lambda: without_meta(implicit=False, little_endian=False),
    "unused bits set": lambda: dicom(
        TWELVE, 12, PixelData=(TWELVE | GREY % 2 * np.uint16(2**15)).tobytes()
    ),
    "progressive jpeg": lambda: picture(GREY, "JPEG", quality=100, progressive=True),
    "monochrome1": lambda: dicom(4095 - TWELVE, 12, "MONOCHROME1"),
    "inverse shape": lambda: dicom(4095 - TWELVE, 12, PresentationLUTShape="INVERSE"),
    "inverted once": lambda: dicom(
        4095 - TWELVE, 12, "MONOCHROME1", PresentationLUTShape="INVERSE"
    ),
    "signed": lambda: dicom(TWELVE.astype(np.int16) - 2048, 12),
    "negative slope": lambda: dicom(4095 - TWELVE, 12, RescaleSlope=-1, RescaleIntercept=4095),
    "padding": padded,
    "modality lut": lambda: dicom(
        SQUARED, 12, ModalityLUTSequence=lut(0, np.arange(4096) ** 2 / 4095, 16)
    ),
    "8-bit voi lut, before the window": lambda: dicom(
        SQUARED,
        12,
        VOILUTSequence=lut(0, np.round((np.arange(4096) / 4095) ** 2 * 255), 8),
        WindowCenter=10,
        WindowWidth=5,
    ),
    "deflated": deflated,
    "rle": lambda: compressed(uid.RLELossless),
    "jpeg-ls": lambda: compressed(uid.JPEGLSLossless),
    "jpeg 2000": lambda: compressed(uid.JPEG2000Lossless),
    "jpeg baseline": baseline_jpeg,
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_pixels_and_prints_nothing(form, capfd):
    assert np.abs(read_film(FORMS[form]()).pixels - GREY.astype(int)).max() <= 2
    assert not capfd.readouterr().err


@pytest.mark.parametrize("form", FORMS)
def test_every_form_is_reduced_alike(form):
    film = read_film(FORMS[form](), least_side=50)
    assert film.full_shape == GREY.shape
    assert np.abs(film.pixels - block_means(GREY, 4)).mean() < 2


def block_means(pixels, step):
    height, width = (side // step for side in pixels.shape)
    return pixels[: height * step, : width * step].reshape(height, step, width, step).mean((1, 3))


@pytest.mark.parametrize(
    ("bits", "signed", "options"),
    [
        (8, False, {}),
        (12, True, None),
        (15, False, None),
        (16, False, {"irreversible": True}),
        (8, False, {"tile_size": (64, 64), "no_jp2": False}),
        (16, False, {"num_resolutions": 2}),
    ],
)
def test_jpeg_2000_is_reduced_in_place_at_any_depth_and_odd_size(bits, signed, options):
    smooth = cv2.GaussianBlur(GREY[:197, :233], (0, 0), 2)
    stored = (smooth.astype(int) << (bits - 8)) - signed * 2 ** (bits - 1)
    stored = stored.astype("i2" if signed else "u2" if bits > 8 else "u1")
    window = {"WindowCenter": 0 if signed else 2 ** (bits - 1), "WindowWidth": 2 ** (bits - 1)}
    if options is None:
        stream = openjpeg.encode(stored, bits)
    else:
        stream = picture(stored, "JPEG2000", **{"no_jp2": True} | options)
    film = read_film(wrapped(stream, uid.JPEG2000, stored, bits, **window), least_side=49)
    expected = block_means(read_film(dicom(stored, bits, **window)).pixels, 4)
    assert np.abs(film.pixels - expected).mean() < 2  # Half a pixel aside, it would be 9.


@pytest.mark.parametrize("function", ["LINEAR", "SIGMOID"])
def test_a_narrow_window_shows_a_reduced_film_as_it_shows_the_whole_one(function):
    stored = read_film(sample_film(), least_side=None).pixels.astype(np.uint16) * 16
    content = dicom(stored, 12, WindowCenter=2000, WindowWidth=2000, VOILUTFunction=function)
    whole, reduced = (read_film(content, side).pixels for side in (None, 400))
    assert np.abs(reduced - block_means(whole, 4)).mean() < 0.5


def test_padding_in_jpeg_2000_stays_black():
    stored = np.pad(4080 - TWELVE, 10) + np.pad(np.full_like(TWELVE, 9000), 10)
    header = {"photometric": "MONOCHROME1", "PixelPaddingValue": 0}
    film = dataset(stored, **header)
    film["PixelPaddingValue"].VR = "US"
    plain = encoded(film)
    film.compress(uid.JPEG2000Lossless)
    assert (read_film(encoded(film), 50).pixels == read_film(plain, 50).pixels).all()


def test_a_real_film_gives_the_same_prediction_reduced_and_whole():
    reduced, whole = read_film(sample_film()), read_film(sample_film(), least_side=None)
    assert (reduced.pixels.shape, whole.pixels.shape) == ((488, 460), reduced.full_shape)
    read = Classifier("chexnet").read
    assert np.abs(read(reduced).probabilities - read(whole).probabilities).mean() < 0.005


@pytest.mark.parametrize("function", ["LINEAR", "LINEAR_EXACT", "SIGMOID"])
def test_the_first_window_is_applied_after_the_rescale_as_pydicom_does(function):
    window = {"WindowCenter": [3000, 10], "WindowWidth": [2500, 5], "VOILUTFunction": function}
    film = dataset(TWELVE, 12, RescaleSlope=2, RescaleIntercept=-500, **window)
    expected = to_eight_bits(apply_voi_lut(apply_modality_lut(TWELVE, film), film))
    assert np.abs(read_film(encoded(film)).pixels - expected.astype(int)).max() <= 1


def spoilt(stored, value, count=5, side=1):
    stored, random = stored.copy(), np.random.default_rng(count)
    for row, column in [(0, 0), *random.integers(0, min(stored.shape), (count - 1, 2))]:
        stored[row : row + side, column : column + side] = value
    return stored


SMOOTH = cv2.GaussianBlur(TWELVE, (0, 0), 2)
FAULTY = {
    "hot, png": lambda: picture(spoilt(SMOOTH, 65535, 1)),
    "hot, 14 bits": lambda: picture(spoilt(SMOOTH * 4, 65535, 30), "TIFF"),
    "hot, a little": lambda: picture(spoilt(SMOOTH // 2, 2500)),
    "hot, 8 bits": lambda: picture(spoilt((SMOOTH // 24).astype(np.uint8), 255), "BMP"),
    "hot, float": lambda: picture(spoilt(SMOOTH / np.float32(4095), 1e9), "TIFF"),
    "hot clusters": lambda: picture(spoilt(SMOOTH, 65535, 4, side=3)),
    "hot, of two heights": lambda: picture(spoilt(spoilt(SMOOTH, 65535), 9000, 3)),
    "hot and dead": lambda: dicom(spoilt(spoilt(SMOOTH + 900, 65535), 0, 3)),
    "dead, signed": lambda: dicom(spoilt(SMOOTH.astype(np.int16), -32768)),
    "hot, monochrome1": lambda: dicom(spoilt(4095 - SMOOTH, 65535), photometric="MONOCHROME1"),
    "hot, in a wide window": lambda: dicom(
        spoilt(SMOOTH, 65535), WindowCenter=32768, WindowWidth=65536
    ),
}


@pytest.mark.parametrize("form", FAULTY)
def test_hot_and_dead_pixels_change_nothing_else(form):
    moved = np.abs(read_film(FAULTY[form]()).pixels - to_eight_bits(SMOOTH).astype(int))
    assert np.count_nonzero(moved > 2) <= 36 and moved.max() < 80


@pytest.mark.parametrize("irreversible", [False, True])
def test_hot_pixels_are_not_blurred_into_a_reduced_jpeg_2000(irreversible):
    stored = spoilt(SMOOTH // 4, 65535)
    stream = picture(stored, "JPEG2000", no_jp2=True, irreversible=irreversible)
    film = read_film(wrapped(stream, uid.JPEG2000, stored), least_side=50)
    assert np.abs(film.pixels - block_means(to_eight_bits(SMOOTH), 4)).max() < 8


def test_a_small_bright_marker_is_no_hot_pixel():
    dim = SMOOTH // 3
    dim[10:18, 10] = dim[17, 10:15] = 3000
    assert (read_film(picture(dim)).pixels == 255).sum() == 12


def test_lossless_jpeg_decodes():
    assert read_film(lossless_jpeg()).pixels.shape == (1024, 256)


def test_identifiers_are_read_apart_from_the_film():
    ids = {"StudyInstanceUID": "1.2.345", "PatientID": "Ødegård7", "AccessionNumber": "A99"}
    site = {"StationName": "Ward5", "DeviceSerialNumber": "SN77", "PatientName": "Doe"}
    device = {"Manufacturer": "Acme ", "ManufacturerModelName": "DR 1"}
    content = dicom(GREY, SpecificCharacterSet="ISO_IR 192", **ids, **site, **device)
    assert read_ids(content) == read_ids(content[132:-500]) == HeaderIds(*ids.values())
    assert read_film(content).device == "Acme DR 1"
    assert not any(value in repr(read_film(content)) for value in (ids | site).values())
    for other in (picture(GREY), b"", content[:200], "no such file"):
        assert read_ids(other) == HeaderIds()


def wrong_height():
    film = pydicom.dcmread(io.BytesIO(compressed(uid.JPEGLSLossless)))
    film.Rows += 50
    return encoded(film)


def twelve_bit_jpeg(keep=1.0):
    film = pydicom.dcmread(get_testdata_file("JPGExtended.dcm", download=False))
    film.Modality = "CR"
    stream = next(pydicom.encaps.generate_frames(film.PixelData, number_of_frames=1))
    film.PixelData = pydicom.encaps.encapsulate([stream[: int(keep * len(stream))]])
    return encoded(film)


def test_twelve_bit_jpeg_shows_what_its_lossless_twin_shows():
    lossy, lossless = (read_film(each).pixels for each in (twelve_bit_jpeg(), lossless_jpeg()))
    assert np.corrcoef(lossy.ravel(), lossless.ravel())[0, 1] > 0.95


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (lambda: b"", "empty"),
        (lambda: b"hello", "not a PNG"),
        (lambda: picture(GREY)[:-500], "truncated"),
        (lambda: picture(GREY, "JPEG")[:-500], "truncated"),
        (lambda: dicom(TWELVE)[:-500], "truncated"),
        (lambda: dicom(TWELVE)[:400], "truncated"),
        (lambda: compressed(uid.JPEG2000Lossless)[:-500], "truncated"),
        (lambda: picture(GREY * 0 + 7), "blank"),
        (lambda: picture(GREY[:8]), "under the limit"),
        (lambda: dicom(TWELVE, Rows=30000, Columns=30000), "over the limit"),
        (lambda: dicom(TWELVE, Modality="CT"), "CT"),
        (lambda: dicom(np.stack([TWELVE] * 2)), "multi-frame"),
        (lambda: dicom(TWELVE, PresentationIntentType="FOR PROCESSING"), "FOR PROCESSING"),
        (wrong_height, "JPEG-LS"),
        (lambda: twelve_bit_jpeg(keep=0.7), "truncated"),
        (lambda: wrapped(b"none", uid.JPEGExtended12Bit, TWELVE), "JPEG Extended"),
        (lambda: picture(np.pad([[255]], 50).astype(np.uint8)), "blank"),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_refusals_name_the_cause(content, cause):
    with pytest.raises(RefusedImage, match=cause):
        read_film(content())


def test_a_name_too_long_for_the_file_system_is_refused(tmp_path):
    with pytest.raises(RefusedImage, match="too long"):
        read_film(tmp_path / ("x" * 300))


def test_what_an_archive_normally_holds_is_skipped(tmp_path):
    (tmp_path / "s1.txt").write_text("FINDINGS: none")
    report = get_testdata_file("test-SR.dcm", download=False)
    for source in (dicom(GREY, ViewPosition="LL"), report, tmp_path / "s1.txt"):
        with pytest.raises(SkippedImage):
            read_frontal(source)


@given(st.sampled_from(["png", "tiff", "dicom", "rle"]), st.integers(0, 700), st.binary(max_size=6))
@pytest.mark.filterwarnings("ignore")
def test_damage_gives_a_film_or_a_cause_and_nothing_else(form, position, damage):
    content = FORMS[form]()
    with suppress(RefusedImage, SkippedImage):
        film = read_film(content[:position] + damage + content[position + len(damage) :])
        assert film.pixels.dtype == np.uint8 and film.pixels.ndim == 2


def test_monochrome1_films_come_out_with_a_bright_spine(real_data):
    for path in (real_data / "dicom/no_preamble_mono1", sample_film()):
        pixels = cv2.resize(read_film(path).pixels, (10, 10), interpolation=cv2.INTER_AREA)
        assert pixels[3:7, 4:6].mean() > pixels[3:5, 2:4].mean() + 30


def test_finding_files_skips_litter_and_survives_a_link_loop(tmp_path):
    touch(tmp_path, "a/1", "b.png", ".DS_Store", "._b.png", "__MACOSX/x", "Thumbs.db", "DICOMDIR")
    (tmp_path / "a/loop").symlink_to(tmp_path)
    assert list(find_files(tmp_path)) == [str(tmp_path / "a/1"), str(tmp_path / "b.png")]
