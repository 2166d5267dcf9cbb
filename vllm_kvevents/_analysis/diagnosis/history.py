"""The latest requests, found by their session, their conversation or a piece of their content.

An insertion shifts every later block, so hashes cannot find what follows it. The index therefore
holds each request's content in pieces, and a search tries every shift of a piece. Long pieces tell
apart the conversations that have the same tool results, and short ones find short matches.
"""

import re
from collections.abc import Hashable
from itertools import chain, compress
from operator import itemgetter, sub
from weakref import WeakKeyDictionary

from ..._requests.bounded import Memory, MemoryTable
from ..._requests.known_blocks import REQUEST_WEIGHT, TOKENS_PER_WEIGHT
from ..._requests.request import Request
from .comparison import Lineage

SHORT = 16  # the tokens of a short piece. Pieces start as far apart
LONG = 4 * SHORT  # those of a long one, which is known by its first and its last short piece
_MAX_MODELS = 64  # any further ones share an index

_NOT_DIAGNOSED = Lineage()

Owners = list[Request]

_whole_pieces = re.compile(f".{{{SHORT}}}", re.DOTALL).findall
_every_shift = itemgetter(*(slice(shift, shift + SHORT) for shift in range(SHORT)))


class History:
    """Takes about as much memory as `blocks` remembered blocks. Each model's requests are apart."""

    def __init__(self, blocks: int) -> None:
        self.memory: Memory[Hashable, Request] = Memory(blocks)
        self._last_with_piece: dict[str | None, MemoryTable[Hashable, Request]] = {
            None: self.memory.new_table()
        }
        self._last_of = self.memory.new_table()  # a conversation, a session, an app or a salt
        self._lineages: WeakKeyDictionary[Request, Lineage] = WeakKeyDictionary()

    def lineage_of(self, request: Request) -> Lineage:
        """Where a request was placed. A request that was never diagnosed is in no conversation."""
        return self._lineages.get(request, _NOT_DIAGNOSED)

    def add_prompt(self, request: Request, lineage: Lineage, text: str, start: int) -> None:
        """Index a prompt's `text` from `start` on. Earlier requests stand for the text before."""
        self._lineages[request] = lineage
        if not text:
            return
        groups: list[Hashable] = [lineage.conversation, _keys_of(request)]
        if request.session is not None:
            groups.append((request.model, request.session))
        if lineage.conversation == request.order:
            groups.append((lineage.app,))
        self.memory.add(self._last_of, groups, request)
        self._index(request, text, start, REQUEST_WEIGHT + len(text) // TOKENS_PER_WEIGHT)

    def add_reply(self, request: Request) -> None:
        """Index the rest of a request that has ended."""
        if request.text and any(request.later_text) and request in self._lineages:
            self._index(request, request.content(), len(request.text), 0)

    def last_turn(self, request: Request) -> Request:
        """The latest request of that one's conversation."""
        return self._last_of.get(self.lineage_of(request).conversation) or request

    def last_first_turn(self, request: Request) -> Request:
        """The latest request of that one's app that began a conversation."""
        return self._last_of.get((self.lineage_of(request).app,)) or request

    def last_of_session(self, request: Request) -> Request | None:
        """The latest earlier request with the same session id."""
        return self._last_of.get((request.model, request.session))

    def last_with_keys(self, request: Request) -> Request | None:
        """The latest one with the same salt and adapter, if the request has either."""
        has_keys = request.salt is not None or request.adapter is not None
        return self._last_of.get(_keys_of(request)) if has_keys else None

    def with_pieces(self, request: Request, text: str, end: int) -> tuple[Owners, Owners]:
        """The latest request with each long, and each short, piece that ends just before `end`.

        Every shift is tried, so a request that has the tokens there has one of the pieces.
        """
        table = self._pieces_of(request.model)
        find = table.get if table.older else table.recent.get
        start = max(0, end - 2 * SHORT + 1)
        keys = list(map(hash, _every_shift(text[start:end])))
        short = list(map(find, keys))
        if not any(short):
            return [], []
        long = [
            find(key - hash(text[first : first + SHORT]))
            for first, key in compress(enumerate(keys, start + SHORT - LONG), short)
            if first >= 0
        ]
        return list(filter(None, long)), list(filter(None, short))

    def _index(self, request: Request, text: str, start: int, weight: int) -> None:
        start -= start % SHORT
        first = max(start - LONG + SHORT, request.hidden_tokens)
        keys = list(map(hash, _whole_pieces(text, first)))
        long_keys = map(sub, keys[LONG // SHORT - 1 :], keys)
        own_keys = chain(keys[max(0, start - first) // SHORT :], long_keys)
        self.memory.add(self._pieces_of(request.model), own_keys, request, weight)

    def _pieces_of(self, model: str | None) -> MemoryTable[Hashable, Request]:
        if model not in self._last_with_piece and len(self._last_with_piece) < _MAX_MODELS:
            self._last_with_piece[model] = self.memory.new_table()
        return self._last_with_piece.get(model) or self._last_with_piece[None]


def _keys_of(request: Request) -> Hashable:
    return request.model, request.salt, request.adapter


def probes(start: int, end: int) -> list[int]:
    """Where the stretches to look up end: more densely near both ends.

    The last comes first, since the end of a prompt tells best which request it follows.
    """
    probes = [end]
    while (probe := probes[-1] - max(LONG, (end - probes[-1]) // 2)) > start + LONG:
        probes.append(probe)
    offset = 2 * SHORT - 1
    reached = probes[-1]
    while start + offset < reached - SHORT:
        probes.append(start + offset)
        offset *= 3
    return probes
