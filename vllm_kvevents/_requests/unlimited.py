"""Serves a trace or a log on an unlimited cache, so that it can be read as a recording is."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from .._cache.hit_rules import hit_on_prefix
from .._cache.layout import MAX_SIZE, plain_layout
from .._cache.naming import landmark_depths
from .._errors import UserError
from .._recording.excerpt import Item
from ..schema import Admission, BlockHash, BlockRemoved, BlockStored, Ending, Event, KVEventBatch
from ..updates import Batch, StreamId, Synced
from .logs.log import Log, LoggedRequest
from .request import Request
from .token_text import as_token_ids
from .traces.trace import Trace

MAX_BLOCKS = 50_000_000


class UnlimitedEngine:
    """One engine for each model, which has full attention and never evicts.

    It serves the requests one at a time, in the order of their arrival. Each iteration yields the
    updates that the plugin would send from there.

    Attributes:
        name: that of the files.
        has_tokens: whether its stores have their tokens.
        measured: of the requests whose own servers reported a hit, as of the last iteration:
            their number, and the prompt tokens and hit tokens that those servers reported.
    """

    def __init__(self, source: Trace | Log) -> None:
        self._source = source
        self.name = source.name
        self.has_tokens = isinstance(source, Log)
        self.measured: Counter[str] = Counter()

    @property
    def flaws(self) -> list[str]:
        """Why the figures may be wrong."""
        return self._source.flaws

    @property
    def rows(self) -> int:
        """All rows that were met, the unreadable included. A trace knows after an iteration."""
        return self._source.rows

    @property
    def unread_rows(self) -> int:
        """The rows that were left out."""
        return self._source.unread_rows

    @property
    def rows_with_usage(self) -> int:
        """The rows of a log that give their prompt's length."""
        return self._source.rows_with_usage

    @property
    def rows_of_other_length(self) -> int:
        """The rows with usage that render to another length."""
        return self._source.rows_of_other_length

    @property
    def read_as(self) -> list[str]:
        """How the last whole iteration understood the files, in words."""
        return self._source.describe()

    def requests(self) -> Iterator[Request]:
        """The source's own requests, each with its hit."""
        return (request for request, _ in self._serve())

    def __iter__(self) -> Iterator[Item]:
        batches: dict[StreamId, int] = {}
        for request, hashes in self._serve():
            stream = StreamId(request.model or "model")
            if stream not in batches:
                batches[stream] = 0
                yield Item(Synced(stream))
            for events in filter(None, _steps(request, hashes)):
                batch = KVEventBatch(request.arrived_at or 0.0, events)
                yield Item(Batch(stream, batches[stream], batch))
                batches[stream] += 1

    def _serve(self) -> Iterator[tuple[Request, list[BlockHash]]]:
        """Each request and its hashes. A hash is the block's number, so it tells nothing of it."""
        numbers: dict[int, int] = {}  # by a digest of the block's parent and its id
        self.measured.clear()
        for request in self._source.in_order():
            if request.prompt_tokens > MAX_SIZE:
                raise UserError(f"request {request.number} has over {MAX_SIZE:,} tokens")
            size = request.block_size
            cached = len(numbers)
            parent = hash((request.scope, size))
            hashes: list[BlockHash] = []
            shared = 0
            for block in request.chain.own:
                parent = numbers.setdefault(hash((parent, block)), len(numbers))
                shared += parent < cached
                hashes.append(parent)
            if len(numbers) > MAX_BLOCKS:
                raise UserError(f"{self.name} has over {MAX_BLOCKS:,} distinct blocks. Give a part")
            shared = min(shared, request.prompt_blocks) * size * request.reads_cache
            request.hit_tokens = hit_on_prefix(plain_layout(size), request.prompt_tokens, shared)
            self._count_reported_hit(request)
            yield request, hashes

    def _count_reported_hit(self, request: Request) -> None:
        """A reported hit counts only with a reported length that can hold the hit."""
        tokens: int | None = request.prompt_tokens
        if isinstance(request, LoggedRequest):
            tokens = request.reported_tokens
        hit_tokens = request.measured_hit_tokens
        if tokens is not None and hit_tokens is not None and hit_tokens <= tokens:
            self.measured.update(requests=1, tokens=tokens, hit_tokens=hit_tokens)


def _steps(request: Request, hashes: list[BlockHash]) -> tuple[list[Event], list[Event]]:
    """The events of its prefill, and those of its reply."""
    hit_blocks = (request.hit_tokens or 0) // request.block_size
    admission = Admission(
        request.prompt_tokens,
        request.hit_tokens,
        reads_cache=request.reads_cache,
        call=request.call,
        model=request.model,
        session_id=request.session,
        tag=request.tag,
        block_size=request.block_size,
        blocks=request.prompt_blocks,
        landmarks=tuple(hashes[depth - 1] for depth in landmark_depths(request.prompt_blocks)),
        hit_hash=hashes[hit_blocks - 1] if hit_blocks else None,
    )
    prefill: list[Event] = [BlockRemoved([], request_id=request.request_id, admission=admission)]
    prefill += _stores(request, hashes, hit_blocks, request.prompt_blocks)
    reply: list[Event] = [*_stores(request, hashes, request.prompt_blocks, len(hashes))]
    if request.output_tokens is not None:
        ended_at = request.ended_at or request.arrived_at or 0.0
        reason = request.finish_reason or "stop"
        ending = Ending(request.prompt_tokens, request.output_tokens, ended_at, reason)
        reply.append(BlockRemoved([], request_id=request.request_id, ending=ending))
    return prefill, reply


def _stores(request: Request, hashes: list[BlockHash], start: int, end: int) -> list[BlockStored]:
    """One store of these blocks, if there are any."""
    if start >= end:
        return []
    size = request.block_size
    text = "".join([request.text, *request.later_text])
    keys: list[tuple[Any, ...]] = [()] * (end - start)
    if request.salt is not None and start == 0:
        keys[0] = (request.salt,)
    media = request.media_tokens if isinstance(request, LoggedRequest) else {}
    for name, token in media.items():
        if start <= token // size < end:
            keys[token // size - start] += ((name, token % size),)
    store = BlockStored(
        hashes[start:end],
        hashes[start - 1] if start else None,
        as_token_ids(text[start * size : end * size]),
        size,
        extra_keys=[each or None for each in keys],
        origin="NEW",
        request_id=request.request_id,
    )
    return [store]
