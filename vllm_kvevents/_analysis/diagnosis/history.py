"""The latest requests, found by their session, their conversation or a piece of their content.

An insertion shifts every later block, so hashes cannot find what follows it. The index therefore
holds each request's content in pieces, and a search tries every shift of a piece. Long pieces tell
apart the conversations that have the same tool results, and short ones find short matches.
"""

from collections.abc import Hashable, Iterable, Iterator
from operator import attrgetter, itemgetter

from ..._requests.bounded import Memory
from ..._requests.known_blocks import REQUEST_WEIGHT, TOKENS_PER_WEIGHT
from ..._requests.request import Request

_STRIDE = 16  # a piece starts at every so many tokens
_SHORT, _LONG = _STRIDE, 4 * _STRIDE

_EVERY_SHIFT = {
    size: itemgetter(*(slice(shift, shift + size) for shift in range(_STRIDE)))
    for size in (_LONG, _SHORT)
}
_number = attrgetter("number")


class History:
    """Takes about as much memory as `blocks` remembered blocks. Each model's requests are apart."""

    def __init__(self, blocks: int) -> None:
        self.memory: Memory[Hashable, Request] = Memory(blocks)
        self._last_with_piece = self.memory.new_table()
        self._last_of = self.memory.new_table()  # a conversation, a session, an app or a salt

    def add_prompt(self, request: Request, text: str, start: int) -> None:
        """Index the prompt's `text`. Up to `start`, earlier requests stand for it."""
        groups: list[Hashable] = [request.conversation, _keys_of(request)]
        if request.session is not None:
            groups.append((request.model, request.session))
        if request.conversation == request.number:
            groups.append((request.app,))
        self.memory.add(self._last_of, groups, request)
        self._index(request, text, start, REQUEST_WEIGHT + len(text) // TOKENS_PER_WEIGHT)

    def add_reply(self, request: Request) -> None:
        """Index the rest of a request that has ended."""
        if request.text and any(request.later_text):
            request.later_text = ["".join(request.later_text)]
            self._index(request, request.content(), len(request.text), 0)

    def last_turn(self, request: Request) -> Request:
        """The latest request of that one's conversation."""
        return self._last_of.get(request.conversation) or request

    def last_first_turn(self, request: Request) -> Request:
        """The latest request of that one's app that began a conversation."""
        return self._last_of.get((request.app,)) or request

    def last_of_session(self, request: Request) -> Request | None:
        """The latest earlier request with the same session id."""
        return self._last_of.get((request.model, request.session))

    def last_with_keys(self, request: Request) -> Request | None:
        """The latest one with the same salt and adapter, if the request has either."""
        has_keys = request.salt is not None or request.adapter is not None
        return self._last_of.get(_keys_of(request)) if has_keys else None

    def like(self, request: Request, text: str) -> Iterator[list[Request]]:
        """The latest requests with pieces that the prompt did not hit: long ones, then short."""
        table = self._last_with_piece
        find = table.get if table.older else table.recent.get
        probes = _probes(request.known, len(text))
        for size, every_shift in _EVERY_SHIFT.items():
            found: list[Request] = []
            missed = []
            for end in probes:
                stretch = text[max(0, end - size - _STRIDE + 1) : end]
                owners = list(filter(None, map(find, _keys(request, every_shift(stretch)))))
                if not owners:
                    missed.append(end)
                    continue
                if not found:  # a short question at the end may be all that tells one from others
                    found.append(owners[-1])
                found.append(max(owners, key=_number))
            yield list(dict.fromkeys(found))
            probes = missed

    def _index(self, request: Request, text: str, start: int, weight: int) -> None:
        start = max(start - start % _STRIDE, request.hidden)
        ends = range(start + _STRIDE, len(text) + 1, _STRIDE)
        pieces = [text[end - _SHORT : end] for end in ends]
        pieces += [text[end - _LONG : end] for end in ends if end - _LONG >= request.hidden]
        self.memory.add(self._last_with_piece, _keys(request, pieces), request, weight)


def _keys_of(request: Request) -> Hashable:
    return request.model, request.salt, request.adapter


def _keys(request: Request, pieces: Iterable[str]) -> Iterable[int]:
    return map(hash(request.model).__xor__, map(hash, pieces))


def _probes(start: int, end: int) -> list[int]:
    """Where the stretches to look up end: more densely near both ends.

    The last comes first, since the end of a prompt tells best which request it follows.
    """
    probes = [end]
    while (probe := probes[-1] - max(_LONG, (end - probes[-1]) // 2)) > start + _LONG:
        probes.append(probe)
    offset = 2 * _STRIDE - 1
    reached = probes[-1]
    while start + offset < reached - _STRIDE:
        probes.append(start + offset)
        offset *= 3
    return probes
