"""Finds text that was seen before, at any position, in bounded memory.

A passage is a few consecutive tokens. The table keeps a quarter of all passages. Their own tokens
decide which, so the same text gives the same passages wherever it stands. The table holds only
digests, from which no text can be read.
"""

import zlib
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

PASSAGE_TOKENS = 12
LEAST_RUN = 16  # tokens count as repeated if they lie in a run of this many that was seen before
SPACING = 4  # tokens between two passages, on average

_PLACE_BITS = 40
_PLACE_MASK = np.uint64((1 << _PLACE_BITS) - 1)
_ODD = [
    np.uint64(factor) for factor in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
]
_MIXER = np.uint64(0xD6E8FEB86659FD93)
_LEAST_KEPT = np.uint64((1 << 64) - (1 << 64) // SPACING)

Digests = NDArray[np.uint64]
Positions = NDArray[np.int64]


class Passages(NamedTuple):
    """The passages of a text: where each starts, and its digest."""

    starts: Positions
    digests: Digests


@lru_cache(maxsize=64)
def scope_of(model: str | None) -> int:
    """A number for a model's name that is the same in every process, as the results must be."""
    return zlib.crc32(repr(model).encode())


def all_digests(text: str, scope: int = 0) -> Digests:
    """The digest of the passage at each position. Texts of different scopes share none."""
    tokens = np.frombuffer(text.encode("utf-32-le", "surrogatepass"), np.uint32)
    if len(tokens) < PASSAGE_TOKENS:
        return np.zeros(0, np.uint64)
    # The steps work in place, which takes a third of the time.
    pairs = tokens[:-1].astype(np.uint64)
    pairs *= _ODD[0]
    pairs += tokens[1:]
    fours = pairs[:-2] * _ODD[1]
    fours += pairs[2:]
    twelves: Digests = np.multiply(fours[:-8], _ODD[2], out=pairs[:-10])
    twelves += fours[4:-4]
    twelves *= _ODD[2]
    twelves += fours[8:]
    twelves += np.uint64(scope % (1 << 64))
    twelves *= _MIXER
    return twelves


def kept_passages(digests: Digests) -> Passages:
    """Those of a text's `all_digests` that a table keeps."""
    starts = (digests >= _LEAST_KEPT).nonzero()[0]
    return Passages(starts, digests[starts])


class PassageTable:
    """Where each passage was last seen. A new passage takes the slot of any older one.

    Args:
        tokens: about how much text to remember. The table takes up to four bytes for each token.
    """

    def __init__(self, tokens: int) -> None:
        self._bits = max(12, (tokens // SPACING).bit_length())
        self._slots = np.zeros(1 << self._bits, np.uint64)

    def exchange(self, digests: Digests, places: Positions) -> Positions:
        """Note the passages' places, which count from 1. Returns the earlier places, or 0."""
        slots = (digests >> np.uint64(62 - self._bits)).view(np.int64) & (len(self._slots) - 1)
        checks = digests >> np.uint64(10) << np.uint64(_PLACE_BITS)
        earlier = self._slots[slots] ^ checks
        self._slots[slots] = checks | places.view(np.uint64) & _PLACE_MASK
        earlier[earlier > _PLACE_MASK] = 0
        return np.asarray(earlier.view(np.int64))
