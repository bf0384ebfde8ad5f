"""The format of an image file is told from its first bytes, never from its name."""

HEAD_BYTES = 132

_SIGNATURES = {
    b"\x89PNG": "PNG",
    b"\xff\xd8\xff": "JPEG",
    b"II*\0": "TIFF",
    b"MM\0*": "TIFF",
    b"BM": "BMP",
    # Without its preamble, a DICOM file opens with the marker or with a tag of group 2 or 8.
    **dict.fromkeys((b"DICM", b"\x02\x00", b"\x08\x00", b"\x00\x08"), "DICOM"),
}


def image_format(head: bytes) -> str | None:
    if head[128:132] == b"DICM":
        return "DICOM"
    return next((name for start, name in _SIGNATURES.items() if head.startswith(start)), None)
