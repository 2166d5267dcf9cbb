"""The latest requests, found by their session, their conversation or a passage of their text.

An insertion shifts every later block, so hashes cannot find the text that follows it. Passages can.
Long passages tell apart the conversations that have the same tool results, and short passages find
short matches.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Hashable, Sequence
from itertools import pairwise
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from ..._requests.bounded import Memory
from ..._requests.known_blocks import REQUEST_WEIGHT, TOKENS_PER_WEIGHT
from ..._requests.request import Request
from ..._requests.token_text import common_run, common_run_back
from .apps import Owner
from .comparison import Lineage
from .passages import (
    LEAST_RUN,
    PASSAGE_TOKENS,
    JoinedTexts,
    Passages,
    PassageTable,
    Positions,
    scope_of,
)

LONG = 64  # a long passage is known by its first and its last short passage
_TOKENS_PER_BLOCK = 16  # of the history
_NEAR = 20  # a passage is near a position if it ends within this many tokens before
_LONG_FACTOR = np.uint64(0x2545F4914F6CDD1D)
_ENDS_LONG = np.uint64(1 << 40)  # half of the short passages have this bit

_NOT_DIAGNOSED = Lineage()


class Repeat(NamedTuple):
    """A run of a prompt's tokens that an earlier request had, and the latest such request."""

    start: int
    end: int
    owner: Request


class NewText(NamedTuple):
    """A request's text so far, which is new to the history from `start` on."""

    request: Request
    text: str
    start: int


class _Matches(NamedTuple):
    """The passages of one length that were seen before: their starts, and their earlier places."""

    starts: Sequence[int]
    places: Sequence[int]


class _Indexed(NamedTuple):
    """A stretch of a request's text. Its token at `position` has the place `offset + position`."""

    request: Request
    offset: int
    generation: int


class History:
    """Takes about as much memory as `blocks` remembered blocks. Each model's requests are apart."""

    def __init__(self, blocks: int) -> None:
        self.memory: Memory[Hashable, Request] = Memory(blocks)
        self._last_of = self.memory.new_table()  # a conversation, a session, an app or a salt
        self._lineages: WeakKeyDictionary[Request, Lineage] = WeakKeyDictionary()
        self._passages = PassageTable(blocks * _TOKENS_PER_BLOCK)
        self._indexed: list[_Indexed] = []
        self._first_places: list[int] = []  # of each of those stretches
        self._next_place = 1

    def lineage_of(self, request: Request) -> Lineage:
        """Where a request was placed. A request that was never diagnosed is in no conversation."""
        return self._lineages.get(request, _NOT_DIAGNOSED)

    def add_texts(self, new_texts: Sequence[NewText]) -> list["Sightings"]:
        """Index the texts in order. Returns where each text's passages were seen before."""
        # A long passage may end in the new text, and start before it.
        firsts = [max(start - LONG + 1, request.hidden_tokens) for request, _, start in new_texts]
        parts = [new.text[first:] for new, first in zip(new_texts, firsts, strict=True)]
        joined = JoinedTexts(parts, [scope_of(new.request.model) for new in new_texts])
        first_place = self._next_place
        self._forget_old_text()
        for new, first, part in zip(new_texts, firsts, parts, strict=True):
            offset = self._next_place - first
            self._indexed.append(_Indexed(new.request, offset, self.memory.generation))
            self._first_places.append(self._next_place)
            self._next_place += len(part)
            self.memory.add(self._last_of, (), new.request, len(part) // _TOKENS_PER_BLOCK)
        shifts = firsts - joined.borders[:-1]
        short = self._matches(joined.kept, first_place, shifts)
        long = self._matches(_long_passages(joined), first_place, shifts)
        return [Sightings(self, *matches) for matches in zip(short, long, strict=True)]

    def add_prompt(self, request: Request, lineage: Lineage) -> None:
        """Remember a prompt that has been diagnosed."""
        self._lineages[request] = lineage
        if not request.text:
            return
        groups: list[Hashable] = [lineage.conversation, _keys_of(request)]
        if request.session is not None:
            groups.append((request.model, request.session))
        if lineage.app is not None and lineage.conversation == request.order:
            groups += lineage.app, lineage.app.family, lineage.app.kin
        weight = REQUEST_WEIGHT + len(request.text) // TOKENS_PER_WEIGHT
        self.memory.add(self._last_of, groups, request, weight)

    def owner_of(self, place: int) -> tuple[Request, int]:
        """The request whose text has this place, and the place's position in that request."""
        indexed = self._indexed[bisect_right(self._first_places, place) - 1]
        return indexed.request, place - indexed.offset

    def owners_of(self, places: Sequence[int]) -> list[Request]:
        """The request whose text has each of these places."""
        indexed, first_places = self._indexed, self._first_places
        return [indexed[bisect_right(first_places, place) - 1].request for place in places]

    def last_turn(self, request: Request) -> Request:
        """The latest request of this request's conversation."""
        return self._last_of.get(self.lineage_of(request).conversation) or request

    def last_first_turn(self, request: Request) -> Request:
        """The latest request that began a conversation of this request's app."""
        return self._last_of.get(self.lineage_of(request).app) or request

    def last_first_turn_of(self, owner: Owner) -> Request | None:
        """The latest request that began a conversation of an app or a family."""
        return self._last_of.get(owner)

    def last_of_session(self, request: Request) -> Request | None:
        """The latest earlier request with the same session id."""
        return self._last_of.get((request.model, request.session))

    def last_with_keys(self, request: Request) -> Request | None:
        """The latest request with the same salt and adapter, if the request has either."""
        has_keys = request.salt is not None or request.adapter is not None
        return self._last_of.get(_keys_of(request)) if has_keys else None

    def _matches(self, passages: Passages, first_place: int, shifts: Positions) -> list[_Matches]:
        """Note the passages. A text's shift turns a passage's start into a request's position."""
        places = self._passages.exchange(passages, first_place)
        seen = np.flatnonzero(places >= self._first_places[0])
        texts = passages.texts[seen]
        # Few of the numbers are ever read, and a memoryview makes an object only for those.
        seen_starts = (passages.starts[seen] + shifts[texts]).data
        seen_places = places[seen].data
        borders = texts.searchsorted(np.arange(len(shifts) + 1)).tolist()
        return [
            _Matches(seen_starts[start:end], seen_places[start:end])
            for start, end in pairwise(borders)
        ]

    def _forget_old_text(self) -> None:
        oldest_kept = self.memory.generation - 1
        if self._indexed and self._indexed[0].generation < oldest_kept:
            count = bisect_left(self._indexed, oldest_kept, key=lambda indexed: indexed.generation)
            del self._indexed[:count], self._first_places[:count]


class Sightings:
    """Where the passages of one prompt were last seen. Valid until the next `add_texts`."""

    def __init__(self, history: History, short: _Matches, long: _Matches) -> None:
        self._history = history
        self._short = short
        self._long = long

    def __bool__(self) -> bool:
        return bool(self._short.starts)

    def long_owners_near(self, end: int) -> list[Request]:
        """The latest request with each long passage that ends just before `end`."""
        return self._owners(self._long, end - LONG)

    def short_owners_near(self, end: int) -> list[Request]:
        """The same for the short passages."""
        return self._owners(self._short, end - PASSAGE_TOKENS)

    def repeats(self, text: str, start: int) -> list[Repeat]:
        """The runs of `text` from `start` on that earlier requests had, in order."""
        starts, places = self._short
        repeats: list[Repeat] = []
        contents: dict[Request, str] = {}
        done = start
        index = bisect_right(starts, done - PASSAGE_TOKENS)
        while index < len(starts):
            position = starts[index]
            owner, owners_position = self._history.owner_of(places[index])
            theirs = contents.get(owner) or contents.setdefault(owner, owner.content())
            ahead = common_run(text, position, theirs, owners_position)
            index += 1
            if ahead < PASSAGE_TOKENS:
                continue
            room = min(max(position - done, LEAST_RUN), position, owners_position)
            behind = common_run_back(text, position, theirs, owners_position, room)
            if behind + ahead >= LEAST_RUN:
                repeats.append(Repeat(max(done, position - behind), position + ahead, owner))
                done = position + ahead
                index = bisect_right(starts, done - PASSAGE_TOKENS, index)
        return repeats

    def _owners(self, matches: _Matches, last_start: int) -> list[Request]:
        first = bisect_left(matches.starts, last_start - _NEAR)
        last = bisect_right(matches.starts, last_start)
        return self._history.owners_of(matches.places[first:last])


def _long_passages(joined: JoinedTexts) -> Passages:
    short = joined.kept
    starts = short.starts - (LONG - PASSAGE_TOKENS)
    is_in_one_text = starts >= joined.borders[short.texts]
    chosen = np.flatnonzero((short.digests & _ENDS_LONG).astype(bool) & is_in_one_text)
    starts = starts[chosen]
    digests = (short.digests[chosen] + joined.digests[starts]) * _LONG_FACTOR
    return Passages(starts, digests, short.texts[chosen])


def _keys_of(request: Request) -> Hashable:
    return request.model, request.salt, request.adapter
