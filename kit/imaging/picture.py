"""PNG, JPEG, TIFF and BMP files."""

from typing import BinaryIO

import cv2
import numpy as np
from PIL import Image, ImageFile, ImageOps

from kit.errors import RefusedImage
from kit.imaging.film import MAX_PIXELS, Film, check_size, shrink, to_eight_bits

_TIFF_PHOTOMETRIC, _WHITE_IS_ZERO = 262, 0


def decode_picture(file: BinaryIO, file_format: str, least_side: int | None) -> Film:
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
        flags = cv2.IMREAD_GRAYSCALE | cv2.IMREAD_ANYDEPTH
        file.seek(0)
        values = cv2.imdecode(np.frombuffer(file.read(), np.uint8), flags)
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
