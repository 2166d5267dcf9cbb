"""Finds text that was seen before, at any position, in bounded memory.

A passage is a few consecutive tokens. The table keeps a quarter of all passages. Their own tokens
decide which, so the same text gives the same passages wherever it stands. The table holds only
digests, from which no text can be read.
"""

import zlib
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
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
    """Some passages of joined texts, in order.

    Attributes:
        starts: where each passage starts in the joined texts.
        digests: each passage's digest.
        texts: the index of each passage's text.
    """

    starts: Positions
    digests: Digests
    texts: Positions


class JoinedTexts:
    """Several texts, which are digested together because numpy costs much for each call.

    Args:
        texts: tokens as characters.
        scopes: a number for each text. Texts of different scopes share no passage.

    Attributes:
        borders: where each text starts, and then where the last text ends.
        digests: the digest of the passage at each position.
        kept: the passages that a table keeps.
    """

    def __init__(self, texts: Sequence[str], scopes: Sequence[int]) -> None:
        self.borders: Positions = np.cumsum([0, *map(len, texts)])
        self.digests = _all_digests(texts, scopes)
        is_kept = self.digests >= _LEAST_KEPT
        for start, end in pairwise(self.borders.tolist()):  # no passage reaches into the next text
            is_kept[max(start, end - PASSAGE_TOKENS + 1) : end] = False
        starts = np.flatnonzero(is_kept)
        text_indices = np.repeat(np.arange(len(texts)), np.diff(starts.searchsorted(self.borders)))
        self.kept = Passages(starts, self.digests[starts], text_indices)


@lru_cache(maxsize=64)
def scope_of(model: str | None) -> int:
    """A number for a model's name that is the same in every process, as the results must be."""
    return zlib.crc32(repr(model).encode())


def _all_digests(texts: Sequence[str], scopes: Sequence[int]) -> Digests:
    """The digest of the passage at each position of the joined texts."""
    padded = "".join([*texts, " " * (PASSAGE_TOKENS - 1)])
    tokens = np.frombuffer(padded.encode("utf-32-le", "surrogatepass"), np.uint32).astype(np.uint64)
    # The steps work in place, which takes a third of the time.
    pairs = tokens[:-1] * _ODD[0]
    pairs += tokens[1:]
    fours = pairs[:-2] * _ODD[1]
    fours += pairs[2:]
    twelves: Digests = np.multiply(fours[:-8], _ODD[2], out=pairs[:-10])
    twelves += fours[4:-4]
    twelves *= _ODD[2]
    twelves += fours[8:]
    twelves += np.repeat(np.array(scopes, np.uint64), list(map(len, texts)))
    twelves *= _MIXER
    return twelves


class PassageTable:
    """Where each passage was last seen. A new passage takes the slot of any older one.

    Args:
        tokens: about how much text to remember. The table takes up to four bytes for each token.
    """

    def __init__(self, tokens: int) -> None:
        self._bits = max(12, (tokens // SPACING).bit_length())
        self._slots = np.zeros(1 << self._bits, np.uint64)

    def exchange(self, passages: Passages, first_place: int) -> Positions:
        """Note the passages, text by text. Returns where each passage was last seen, or 0.

        A passage's place is its start plus `first_place`, which is at least 1. A passage is found
        in the earlier texts, but not in its own text.
        """
        starts, digests, texts = passages
        table = self._slots
        slots = (digests >> np.uint64(62 - self._bits)).view(np.int64) & (len(table) - 1)
        checks = digests >> np.uint64(10) << np.uint64(_PLACE_BITS)
        entries = checks | (starts + first_place).view(np.uint64) & _PLACE_MASK
        earlier: Digests = np.empty_like(entries)
        later_texts = np.flatnonzero(texts[1:] != texts[:-1]) + 1
        for start, end in pairwise([0, *later_texts.tolist(), len(slots)]):
            own_slots = slots[start:end]
            earlier[start:end] = table[own_slots]
            table[own_slots] = entries[start:end]
        earlier ^= checks
        earlier *= earlier <= _PLACE_MASK  # otherwise the slot held another passage
        return earlier.view(np.int64)
