"""The latest requests, found by their session, their conversation or a piece of their content.

An insertion shifts every later block, so hashes cannot find what follows it. The index therefore
holds each request's content in pieces, and a search tries every shift of a piece.
"""

import re
from collections.abc import Hashable, Iterable, Iterator
from operator import attrgetter, itemgetter

from ..._requests.bounded import Memory
from ..._requests.known_blocks import REQUEST_WEIGHT, TOKENS_PER_WEIGHT
from ..._requests.request import Request

_PIECE = 16  # tokens
_STRETCH = 2 * _PIECE - 1  # so many tokens hold a whole piece, however they are shifted
_EVEN_PROBES = 5
_FIRST_NEAR_PROBE = 64

_whole_pieces = re.compile(f".{{{_PIECE}}}", re.DOTALL).findall
_every_shift = itemgetter(*(slice(shift, shift + _PIECE) for shift in range(_PIECE)))
_number = attrgetter("number")


class History:
    """Takes about as much memory as `blocks` remembered blocks. Each model's requests are apart."""

    def __init__(self, blocks: int) -> None:
        self.memory: Memory[Hashable, Request] = Memory(blocks)
        self._last_with_piece = self.memory.new_table()
        self._last_of = self.memory.new_table()  # a conversation, a session, or a salt and adapter

    def add_prompt(self, request: Request, text: str) -> None:
        """Index the prompt's `text` from about where earlier ones do not have it."""
        groups: list[Hashable] = [request.conversation, _keys_of(request)]
        if request.session is not None:
            groups.append((request.model, request.session))
        self.memory.add(self._last_of, groups, request)
        self._index(request, text, request.known, REQUEST_WEIGHT + len(text) // TOKENS_PER_WEIGHT)

    def add_reply(self, request: Request) -> None:
        """Index the rest of a request that has ended."""
        if request.text and any(request.later_text):
            request.later_text = ["".join(request.later_text)]
            self._index(request, request.content(), len(request.text), 0)

    def last_turn(self, request: Request) -> Request:
        """The latest request of that one's conversation."""
        return self._last_of.get(request.conversation) or request

    def last_of_session(self, request: Request) -> Request | None:
        """The latest earlier request with the same session id."""
        return self._last_of.get((request.model, request.session))

    def like(self, request: Request, text: str) -> Iterator[Request]:
        """The latest requests that had some pieces of the prompt's `text` that it did not hit."""
        is_first = True
        table = self._last_with_piece
        find = table.get if table.older else table.recent.get
        for start in _probes(request.known, len(text)):
            keys = _keys(request, _every_shift(text[start : start + _STRETCH]))
            owners = list(filter(None, map(find, keys)))
            # A short question at the end may be all that tells one request from the others.
            if owners and is_first:
                is_first = False
                yield owners[-1]
            if owners:
                yield max(owners, key=_number)
        if request.salt is not None or request.adapter is not None:
            yield from filter(None, [self._last_of.get(_keys_of(request))])

    def _index(self, request: Request, text: str, start: int, weight: int) -> None:
        pieces = _whole_pieces(text, max(start - start % _PIECE, request.hidden))
        self.memory.add(self._last_with_piece, _keys(request, pieces), request, weight)


def _keys_of(request: Request) -> Hashable:
    return request.model, request.salt, request.adapter


def _keys(request: Request, pieces: Iterable[str]) -> Iterable[int]:
    return map(hash(request.model).__xor__, map(hash, pieces))


def _probes(start: int, end: int) -> list[int]:
    """Where to look for moved content: all along, and more densely near the start.

    The last comes first, since the end of a prompt tells best which request it follows.
    """
    last = end - _STRETCH
    if last <= start:
        return [max(last, 0)] if end else []
    spacing = max(2 * _STRETCH, (last - start) // _EVEN_PROBES)
    probes = list(range(last, start, -spacing))
    offset = _FIRST_NEAR_PROBE
    while offset < spacing:
        probes.append(start + offset)
        offset *= 4
    return [*probes, start]
