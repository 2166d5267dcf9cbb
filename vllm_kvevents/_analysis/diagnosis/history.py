"""The latest prompts, found by a block's hash or by a piece of their content.

An insertion shifts every later block, so hashes cannot find what follows it. The index therefore
holds each prompt's content in pieces, and a search tries every shift of a piece.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from operator import attrgetter, itemgetter

from ...schema import BlockHash
from .prompts import Prompt

PIECE = 16  # tokens
STRETCH = 2 * PIECE - 1  # so many tokens hold a whole piece, however they are shifted

_whole_pieces = re.compile(f".{{{PIECE}}}", re.DOTALL).findall
_every_shift = itemgetter(*(slice(shift, shift + PIECE) for shift in range(PIECE)))
_number = attrgetter("number")

# Estimates of the memory in use.
_BYTES_PER_PROMPT = 1000
_BYTES_PER_TOKEN = 4
_BYTES_PER_HASH = 8
_BYTES_PER_KEY = 100


@dataclass(slots=True)
class _Generation:
    by_hash: dict[BlockHash, Prompt] = field(default_factory=dict)  # a recent one with it
    by_piece: dict[int, Prompt] = field(default_factory=dict)  # the first with it
    prompt_bytes: int = 0

    @property
    def size(self) -> int:
        return self.prompt_bytes + _BYTES_PER_KEY * (len(self.by_hash) + len(self.by_piece))


class History:
    """Keeps about `max_bytes` at most, and always the latest half of that."""

    def __init__(self, max_bytes: int) -> None:
        self.generation = 0  # what came before the last one is forgotten
        self._max_bytes = max_bytes
        self._current = _Generation()
        self._previous = _Generation()

    @property
    def has_forgotten(self) -> bool:
        """Whether any prompt has been dropped."""
        return self.generation > 1

    def holder_of(self, block_hash: BlockHash) -> Prompt | None:
        """A recent request that had this block."""
        return self._current.by_hash.get(block_hash) or self._previous.by_hash.get(block_hash)

    def count_seen(self, hashes: Sequence[BlockHash]) -> int:
        """How many of these consecutive blocks, from the first on, some request has had."""
        return len(list(takewhile(self.holder_of, hashes)))

    def add_blocks(self, prompt: Prompt, hashes: Sequence[BlockHash], num_tokens: int) -> None:
        """The request has these blocks, and keeps `num_tokens` for them."""
        generation = self._current
        by_hash = generation.by_hash
        if hashes[0] in by_hash and hashes[-1] in by_hash:  # a hit, which need not be walked
            by_hash[hashes[-1]] = prompt
        else:
            by_hash.update(dict.fromkeys(hashes, prompt))
        generation.prompt_bytes += _BYTES_PER_HASH * len(hashes) + _BYTES_PER_TOKEN * num_tokens
        if len(prompt.hashes) == len(hashes):
            generation.prompt_bytes += _BYTES_PER_PROMPT
        if 2 * generation.size > self._max_bytes:
            self.generation += 1
            self._previous = generation
            self._current = _Generation()

    def add_content(self, prompt: Prompt, start: int) -> None:
        """Index the prompt's text from about `start` on."""
        first = max(start - start % PIECE, prompt.hidden)
        keys = set(map(hash, _whole_pieces(prompt.text, first)))
        by_piece = self._current.by_piece
        by_piece.update(dict.fromkeys(keys.difference(by_piece), prompt))

    def first_with_piece(self, text: str, start: int) -> Prompt | None:
        """The earliest prompt that has the piece of `text` at `start`, as one of its own."""
        key = hash(text[start : start + PIECE])
        return self._previous.by_piece.get(key) or self._current.by_piece.get(key)

    def with_stretch(self, text: str, start: int) -> list[Prompt]:
        """The prompts that first had a piece of the `STRETCH` tokens of `text` from `start`.

        They come earliest first. If any prompt has all of those tokens, there is at least one.
        """
        keys = list(map(hash, _every_shift(text[start : start + STRETCH])))
        owners: list[Prompt] = []
        for generation in (self._previous, self._current):
            if generation.by_piece:
                owners += filter(None, map(generation.by_piece.get, keys))
        owners.sort(key=_number)
        return owners
