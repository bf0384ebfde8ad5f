"""Finds copies of one film, also after resizing, recompression or a change of contrast."""

import hashlib
from collections.abc import Iterable, Sequence
from functools import cache

import cv2
import numpy as np

from kit.imaging.preprocess import Preprocessing, prepare

_SIDE = 32
_THUMBNAIL = Preprocessing(size=4 * _SIDE, trim_borders=True)
_SAME_FILM = 0.85  # Different real films reach about 0.66; copies are mostly above 0.93.
_SKETCH_WIDTH, _SKETCH_SLACK = 128, 0.1
_BLOCK = 2048
HASH_BYTES = 64
_SAME_HASH = 76  # Differing bits. Different films are 90 or more apart, and mostly about 200.


def signature(pixels: np.ndarray) -> np.ndarray:
    """Whether each spot is brighter or darker than its surroundings.

    All chests share their coarse shape, so strong edges count no more than faint ones.
    """
    square = prepare(pixels, _THUMBNAIL)[0].astype(np.float32)
    small = cv2.resize(square, (_SIDE, _SIDE), interpolation=cv2.INTER_AREA)
    detail = small - cv2.blur(small, (3, 3))
    return (detail.clip(-1, 1) * 127).astype(np.int8).ravel()


def find_copies(signatures: np.ndarray) -> list[tuple[int, int]]:
    """Pairs of rows that show the same film: just enough of them to link all its copies."""
    # A random projection finds the candidates for an eighth of the arithmetic.
    projection = np.random.default_rng(0).standard_normal((_SIDE**2, _SKETCH_WIDTH), np.float32)
    starts = range(0, len(signatures), _BLOCK)
    sketches = [_unit(signatures[start : start + _BLOCK] @ projection) for start in starts]
    pairs: list[tuple[int, int]] = []
    linked = np.arange(len(signatures))  # Equal for rows that `pairs` link already.
    for first in range(len(sketches)):
        for second in range(first, len(sketches)):
            close = sketches[first] @ sketches[second].T > _SAME_FILM - _SKETCH_SLACK
            for row in np.flatnonzero(close.sum(axis=1) > (first == second)):
                one = int(starts[first] + row)
                others = starts[second] + np.flatnonzero(close[row])
                others = others[(others > one) & (linked[others] != linked[one])]
                same = others[_unit(signatures[others]) @ _unit(signatures[one]) > _SAME_FILM]
                if len(same):
                    groups, firsts = np.unique(linked[same], return_index=True)
                    pairs += [(one, int(other)) for other in same[firsts]]
                    linked[np.isin(linked, groups)] = linked[one]
    return pairs


def film_hash(signature: np.ndarray) -> bytes:
    """Which side of 512 fixed planes the signature lies on. Copies differ in few of these bits.

    Bundles store these hashes, so a change to the signature or the planes outdates every record.
    """
    # Not `@`: for so small a product, BLAS's threads cost far more than they save.
    return np.packbits(np.einsum("i,ij", signature.astype(np.float32), _planes()) > 0).tobytes()


def has_match(hashes: Iterable[bytes], known: Sequence[bytes]) -> np.ndarray:
    """Whether each film is one of the `known`. An empty hash, of an unread film, is none."""
    hashes = list(hashes)
    rows = np.flatnonzero([len(one) for one in hashes])
    found = np.zeros(len(hashes), bool)
    for first in range(0, len(known), _BLOCK):
        others = _signs(b"".join(known[first : first + _BLOCK])).T
        for start in range(0, len(rows), _BLOCK):
            block = rows[start : start + _BLOCK]
            agreement = (_signs(b"".join(hashes[row] for row in block)) @ others).max(axis=1)
            found[block] |= agreement >= 8 * HASH_BYTES - 2 * _SAME_HASH
    return found


@cache
def _planes() -> np.ndarray:
    # NumPy does not promise the same random numbers in every version; SHAKE does.
    return _signs(hashlib.shake_128(b"film hash").digest(_SIDE**2 * HASH_BYTES))


def _signs(packed: bytes) -> np.ndarray:
    bits = np.unpackbits(np.frombuffer(packed, np.uint8)).reshape(-1, 8 * HASH_BYTES)
    return bits.astype(np.float32) * 2 - 1


def _unit(vectors: np.ndarray) -> np.ndarray:
    vectors = vectors.astype(np.float32)
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-9)
