"""PNG, JPEG, TIFF and BMP files."""

import io

import cv2
import numpy as np
from PIL import Image, ImageFile, ImageOps

from kit.errors import RefusedImage
from kit.imaging.film import MAX_PIXELS, Film, check_size, to_eight_bits

_SIGNATURES = {
    b"\x89PNG": "PNG",
    b"\xff\xd8\xff": "JPEG",
    b"II*\0": "TIFF",
    b"MM\0*": "TIFF",
    b"BM": "BMP",
}
_TIFF_PHOTOMETRIC, _WHITE_IS_ZERO = 262, 0


def picture_format(head: bytes) -> str | None:
    return next((name for start, name in _SIGNATURES.items() if head.startswith(start)), None)


def decode_picture(content: bytes, file_format: str) -> Film:
    try:
        with Image.open(io.BytesIO(content), formats=[file_format]) as image:
            check_size(*image.size)
            # A JPEG's further frames are a camera's previews.
            if file_format != "JPEG" and getattr(image, "n_frames", 1) > 1:
                raise RefusedImage(f"multi-frame {file_format}")
            values = _grey_values(image, content)
    except RefusedImage:
        raise
    except Image.DecompressionBombError as error:
        raise RefusedImage(f"over the limit of {MAX_PIXELS:,} pixels") from error
    except Exception as error:  # Decoders raise nearly anything on damaged bytes.
        raise RefusedImage(f"truncated or damaged {file_format}") from error
    return Film(to_eight_bits(values))


def _grey_values(image: ImageFile.ImageFile, content: bytes) -> np.ndarray:
    if len(image.getbands()) > 1 and ";16" in str(image.tile[0].args) and image.format != "BMP":
        # Pillow keeps only the high byte of 16-bit colour.
        flags = cv2.IMREAD_GRAYSCALE | cv2.IMREAD_ANYDEPTH
        values = cv2.imdecode(np.frombuffer(content, np.uint8), flags)
        if values is None:
            raise ValueError("OpenCV could not decode it")
        return values
    white_is_zero = getattr(image, "tag_v2", {}).get(_TIFF_PHOTOMETRIC) == _WHITE_IS_ZERO
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith(("I", "F")):
        values = np.asarray(image)
        # Pillow inverts such files itself only up to 8 bits.
        return values.max() - values if white_is_zero else values
    return np.asarray(image if image.mode == "L" else image.convert("L"))
