"""The latest prompts, found by a piece of their content.

An insertion shifts every later block, so hashes cannot find what follows it. The index therefore
holds each prompt's content in pieces, and a search tries every shift of a piece.
"""

import re
from collections.abc import Iterable
from operator import attrgetter, itemgetter

from ..._requests.bounded import Memory
from ..._requests.known_blocks import REQUEST_WEIGHT, TOKENS_PER_WEIGHT
from ..._requests.request import Request

PIECE = 16  # tokens
STRETCH = 2 * PIECE - 1  # so many tokens hold a whole piece, however they are shifted

_whole_pieces = re.compile(f".{{{PIECE}}}", re.DOTALL).findall
_every_shift = itemgetter(*(slice(shift, shift + PIECE) for shift in range(PIECE)))
_number = attrgetter("number")


class History:
    """Takes about as much memory as `blocks` remembered blocks. Each model's prompts are apart."""

    def __init__(self, blocks: int) -> None:
        self.memory: Memory[int, Request] = Memory(blocks)
        self._first_with = self.memory.new_table()

    def add(self, request: Request) -> None:
        """Index the prompt's text from about where earlier ones do not have it."""
        first = max(request.known - request.known % PIECE, request.hidden)
        keys = set(_keys(request, _whole_pieces(request.text, first)))
        weight = REQUEST_WEIGHT + len(request.text) // TOKENS_PER_WEIGHT
        self.memory.add(self._first_with, keys.difference(self._first_with.recent), request, weight)

    def first_with_piece(self, request: Request, start: int) -> Request | None:
        """The earliest prompt that has the request's piece at `start`, as one of its own."""
        (key,) = _keys(request, [request.text[start : start + PIECE]])
        return self._first_with.older.get(key) or self._first_with.recent.get(key)

    def with_stretch(self, request: Request, start: int) -> list[Request]:
        """The prompts that first had a piece of the request's `STRETCH` tokens from `start`.

        They come earliest first. If any prompt has all of those tokens, there is at least one.
        """
        keys = list(_keys(request, _every_shift(request.text[start : start + STRETCH])))
        owners: list[Request] = []
        for generation in (self._first_with.older, self._first_with.recent):
            if generation:
                owners += filter(None, map(generation.get, keys))
        owners.sort(key=_number)
        return owners


def _keys(request: Request, pieces: Iterable[str]) -> Iterable[int]:
    return map(hash(request.model).__xor__, map(hash, pieces))
