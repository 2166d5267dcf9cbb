"""Tells which conversation each request belongs to, and samples whole conversations.

A cache of 1/k the size, which gets one conversation in k, hits about as the real cache does. That
holds only if requests that share blocks are sampled together. So a request joins the conversation
of the earlier request that it shares most with, unless many other requests share as much, as with
a system prompt.
"""

import random
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from .._cache.naming import landmark_depths
from ..schema import Admission, BlockHash, BlockRemoved, BlockStored
from .bounded import Latest, Memory
from .engine import Engine
from .known_blocks import KnownBlocks
from .older_streams import GuessingAssembler
from .request import Request
from .token_text import as_text

_MAX_MARKS = 1_500_000
_LANDMARKS_KEPT = 8  # the deepest ones, which lie in the last three quarters of a prompt
_PASSAGES_KEPT = 3
_PASSAGE_TOKENS = 16
_PASSAGE_SPACING = 64
# A mark is common if this many requests, and this share of all, have gone separate ways after it.
_LEAST_FORKS = 16
_LEAST_SHARE_OF_FORKS = 0.002


class Conversations:
    """Gives each conversation a random number, and finds that number again by the requests' marks.

    A mark is the hash of one of a request's last blocks. A changed prompt shares no such hash with
    its last turn, so a few passages from the end of its text are marks too.
    """

    def __init__(self) -> None:
        self._memory: Memory[Hashable, int] = Memory(_MAX_MARKS)
        self._marks = self._memory.new_table()
        self._forks: Latest[Hashable, int] = Latest()
        self._requests = 0
        self._pick = random.Random(0)  # the same input gives the same sample

    def find(
        self, admission: Admission, stored: Sequence[BlockHash], text: Callable[[], str]
    ) -> int:
        """The number of a request's conversation.

        Args:
            admission: the request's first admission.
            stored: the hashes of the prompt's last blocks, back to the hit at least.
            text: gives the tokens of those blocks, or "" if the input has none.
        """
        self._requests += 1
        marks: list[Hashable] = [*admission.landmarks[-_LANDMARKS_KEPT:]]
        conversation = self._by_blocks(admission, stored)
        if conversation is None and (tokens := text()):
            passages = _passages_of(tokens)
            known = self._marks.among(passages)
            conversation = self._by_first_private(
                passage for passage in passages[::-1] if passage in known
            )
            marks += [passage for passage in passages if passage not in known][-_PASSAGES_KEPT:]
        if conversation is None:
            conversation = self._pick.getrandbits(32)
        self._memory.add(self._marks, marks, conversation)
        return conversation

    def add_end(self, last_hash: BlockHash, conversation: int) -> None:
        """Note where a request's reply ended, which is where the next turn's hit will end."""
        self._memory.add(self._marks, [last_hash], conversation)

    def _by_blocks(self, admission: Admission, stored: Sequence[BlockHash]) -> int | None:
        """Look at the deepest known landmark, and then between that landmark and the next."""
        depths = landmark_depths(admission.blocks)
        known_depth, next_depth = 0, admission.blocks
        for depth, landmark in reversed(list(zip(depths, admission.landmarks, strict=False))):
            if self._marks.get(landmark) is not None:
                if (conversation := self._by_first_private([landmark])) is not None:
                    return conversation
                known_depth = depth
                break
            next_depth = depth
        hit_depth = admission.blocks - len(stored)
        between = list(stored[max(0, known_depth - hit_depth) : max(0, next_depth - hit_depth)])
        if admission.hit_hash is not None and hit_depth > known_depth:
            between.insert(0, admission.hit_hash)
        known = self._marks.among(between)
        return self._by_first_private([mark for mark in between if mark in known][-1:])

    def _by_first_private(self, known_marks: Iterable[Hashable]) -> int | None:
        """The conversation of the first mark that is not common."""
        most_forks = max(_LEAST_FORKS, _LEAST_SHARE_OF_FORKS * self._requests)
        for mark in known_marks:
            forks = self._forks.get(mark, 0) + 1
            self._forks.put(mark, forks)
            if forks <= most_forks:
                return self._marks.get(mark)
        return None


def _passages_of(text: str) -> list[int]:
    """Digests of a few short passages, in order. The same text has the same passages anywhere."""
    tokens = np.frombuffer(text.encode("utf-32-le", "surrogatepass"), np.uint32)
    pairs = tokens[:-1] * np.uint32(0x9E3779B1) + tokens[1:] * np.uint32(0x85EBCA6B)
    starts = np.flatnonzero(pairs[:-_PASSAGE_TOKENS] >= (1 << 32) - (1 << 32) // _PASSAGE_SPACING)
    return [hash(text[start : start + _PASSAGE_TOKENS]) for start in starts.tolist()]


@dataclass(slots=True)
class _Undecided:
    """A request whose conversation is not known yet, and the work that waits for the decision."""

    stores: list[BlockStored] = field(default_factory=list)
    blocks: int = 0
    work: list[Callable[[], object]] = field(default_factory=list)


class SamplingAssembler(GuessingAssembler):
    """An assembler that builds chains only for the requests of the sampled conversations.

    Attributes:
        sample: one conversation in this many is sampled. It is a power of two, and may grow.
    """

    def __init__(self, known: KnownBlocks) -> None:
        super().__init__(known, builds_chains=True)
        self.sample = 1
        self._conversations = Conversations()
        self._undecided: dict[Request, _Undecided] = {}
        self._last_hashes: dict[Request, BlockHash] = {}  # of the requests outside the sample

    def _start(self, engine: Engine, request_id: str, admission: Admission | None) -> Request:
        request = super()._start(engine, request_id, admission)
        if request.is_guessed:
            request.conversation = random.Random(request.order).getrandbits(32)
        elif self.sample > 1:
            self._undecided[request] = _Undecided()
        return request

    def _follow_hit(
        self, request: Request, admission: Admission, event: BlockStored | BlockRemoved
    ) -> None:
        if undecided := self._undecided.get(request):
            undecided.work.append(partial(super()._follow_hit, request, admission, event))
            if not isinstance(event, BlockStored):
                self._decide_if_whole(request, undecided)
        elif request.weight:
            super()._follow_hit(request, admission, event)

    def _extend_chain(self, request: Request, store: BlockStored) -> int | None:
        if undecided := self._undecided.get(request):
            undecided.work.append(partial(super()._extend_chain, request, store))
            if store.origin != "REUSED":
                undecided.stores.append(store)
                undecided.blocks += len(store.block_hashes)
            self._decide_if_whole(request, undecided)
            return None
        if request.weight:
            return super()._extend_chain(request, store)
        self._last_hashes[request] = store.block_hashes[-1]
        return None

    def _note_if_prefilled(self, request: Request) -> None:
        if request.prefilled_step is not None:
            return
        super()._note_if_prefilled(request)
        if request.prefilled_step is not None and request.conversation is None:
            self._name_conversation(request)

    def _finish(self, request: Request) -> None:
        if request in self._undecided:
            self._decide(request)
        elif request.conversation is None:
            self._name_conversation(request)
        last_hash = self._last_hashes.pop(request, None) or request.chain.at(len(request.chain))
        if last_hash is not None and request.conversation is not None:
            self._conversations.add_end(last_hash, request.conversation)
        super()._finish(request)

    def _name_conversation(self, request: Request) -> None:
        """All conversations are sampled so far, but a later sample may leave this one out."""
        assert request.admission is not None
        hit_blocks = request.reused_tokens // request.block_size
        stored = request.chain.hashes(hit_blocks)[: max(0, request.prompt_blocks - hit_blocks)]
        start = max(hit_blocks * request.block_size, request.hidden_tokens)
        find = self._conversations.find
        request.conversation = find(request.admission, stored, lambda: request.text[start:])

    def _decide_if_whole(self, request: Request, undecided: _Undecided) -> None:
        if request.reused_tokens // request.block_size + undecided.blocks >= request.prompt_blocks:
            self._decide(request)

    def _decide(self, request: Request) -> None:
        assert request.admission is not None
        undecided = self._undecided.pop(request)
        stored = [block_hash for store in undecided.stores for block_hash in store.block_hashes]

        def text() -> str:
            return "".join(as_text(store.token_ids) for store in undecided.stores)

        request.conversation = self._conversations.find(request.admission, stored, text)
        if request.conversation % self.sample:
            request.weight = 0
            return
        request.weight = self.sample
        for work in undecided.work:
            work()
        self._note_if_prefilled(request)
