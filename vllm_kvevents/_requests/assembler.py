"""Turns the updates of live streams or of a recording into requests, and joins their calls."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator

import msgspec

from .._cache.layout import MAX_SIZE
from .._cache.naming import call_of
from ..schema import Admission, AllBlocksCleared, BlockRemoved, BlockStored, Ending, KVEventBatch
from ..updates import Batch, Gap, Restarted, Snapshot, StreamId, Update
from . import guesses
from .bounded import Notes, clip, plausible_time
from .engine import Engine
from .known_blocks import KnownBlocks
from .request import Request

DEFAULT_HISTORY = 2_000_000
# Past these on one engine, the request that has been silent the longest is taken to have ended.
_MAX_RUNNING = 65_536
_MAX_GUESSED = 1024
_MAX_MORE_INPUT = 4096
_HISTORY_FOR_GUESSES = 100_000


class News(msgspec.Struct, gc=False):
    """What one update says of requests.

    Attributes:
        engine: the one that sent it.
        stores: by a store's `id`, its request and the token of that at which it starts, if known.
        admissions: each one, with its request if that is known.
        started: the requests that were first admitted.
        prefilled: those whose prompts' blocks are now all there.
        settled: those whose hits are now final. A load may fail, so it is only at the end.
        ended: those that are over, or of which no more will be known.
    """

    engine: Engine | None = None
    stores: dict[int, tuple[Request, int | None]] = {}
    admissions: list[tuple[Admission, Request | None]] = []
    started: list[Request] = []
    prefilled: list[Request] = []
    settled: list[Request] = []
    ended: list[Request] = []


class Assembler:
    """Not thread-safe.

    Args:
        history: how many blocks of earlier requests to remember. With 0, it puts together
            only those chains that its guesses need.
        has_tokens: whether the stores have their tokens, and requests should get them.

    Attributes:
        step: the number of the last update.
    """

    def __init__(self, history: int = 0, *, has_tokens: bool = False) -> None:
        self.step = 0
        self.known = KnownBlocks(history or _HISTORY_FOR_GUESSES, has_tokens=has_tokens)
        self._follows_hits = history > 0
        self._engines: dict[StreamId, Engine] = {}
        self._running: dict[Engine, OrderedDict[str, Request]] = {}
        self._unsettled: set[Request] = set()
        self._prefills: Notes[str, tuple[str, int]] = Notes()  # by call: its source and length
        self._numbered = 0
        self._turned_at = (0, 0)  # the generation of `known`, and the step at which it began
        # Of the update at hand.
        self._news = News()
        self._time = 0.0
        self._counts = True

    def apply(self, update: Update, counts: bool = True) -> News:
        """Take the next update. The requests that it admits count if it does."""
        self.step += 1
        self._counts = counts
        for request in (*self._news.prefilled, *self._news.ended):
            request.holder = None  # or each request would keep all before it alive
        self._news = News()
        if isinstance(update, Batch):
            self._take_batch(self._engine_of(update.stream), update.batch)
        elif isinstance(update, Gap | Restarted | Snapshot):
            engine = self._engine_of(update.stream)
            self._end_all(engine)
            if isinstance(update, Snapshot):
                self._take_snapshot(engine, update)
            engine.batches_since_loss = 0
            if isinstance(update, Restarted) or (isinstance(update, Gap) and update.left):
                del self._engines[update.stream], self._running[engine]
                self._news.engine = (
                    None if isinstance(update, Gap) else self._engine_of(update.stream)
                )
        return self._news

    def finish(self) -> News:
        """The input is over, so end every request that is still running."""
        self._news = News()
        for engine in self._running:
            self._end_all(engine)
        return self._news

    def requests(self, updates: Iterable[tuple[Update, bool]]) -> Iterator[Request]:
        """Take updates, each with whether it counts. Yields each request when it has ended."""
        for update, counts in updates:
            yield from self.apply(update, counts).ended
        yield from self.finish().ended

    def _engine_of(self, stream: StreamId) -> Engine:
        engine = self._engines.get(stream)
        if engine is None:
            engine = Engine(stream)
            self._engines[stream] = engine
            self._running[engine] = OrderedDict()
        self._news.engine = engine
        return engine

    def _take_batch(self, engine: Engine, batch: KVEventBatch) -> None:
        self._time = plausible_time(batch.ts) or self._time
        running = self._running[engine]
        before = (engine.counted, engine.sends_admissions, engine.shows_reuse)
        engine.learn(batch)
        if (engine.counted, engine.sends_admissions, engine.shows_reuse) != before:
            guesses.correct(engine, running.values(), before[0])
        for event in batch.events:
            if isinstance(event, AllBlocksCleared) or not event.request_id:
                continue
            request_id = clip(event.request_id)
            if event.admission is not None:
                self._admit(engine, request_id, event.admission, event)
            if isinstance(event, BlockStored):
                self._take_store(engine, request_id, event)
            elif request_id in running:
                self._take_record(running[request_id], event)
        for request in self._news.started:
            if request.is_guessed:
                self._settle_guesses(engine, request)
        if self._turned_at[0] < self.known.memory.generation:
            self._end_silent_guesses()

    def _admit(
        self,
        engine: Engine,
        request_id: str,
        admission: Admission,
        event: BlockStored | BlockRemoved,
    ) -> None:
        if not _is_plausible(admission):
            return
        request = self._running[engine].get(request_id)
        if admission.readmitted:
            if request is not None:
                request.readmissions += 1
        elif request in self._unsettled and request.loaded_tokens:  # its load has failed
            request.hit_tokens = admission.hit_tokens
            request.loaded_tokens = admission.loaded_tokens
        else:
            request = self._start(engine, request_id, admission)
        self._news.admissions.append((admission, request))
        if request is None or request.is_guessed:
            return
        self._join_call(engine, request)
        if not request.loaded_tokens:
            self._settle(request)
        is_listed = isinstance(event, BlockStored) and event.origin == "REUSED"
        if (
            self._follows_hits
            and admission.hit_hash is not None
            and (not is_listed or engine.is_sparse)
        ):
            reused = (admission.hit_tokens or 0) - admission.loaded_tokens
            self.known.follow_hit(request, admission.hit_hash, reused // request.block_size)
            self._note_if_prefilled(request)

    def _start(self, engine: Engine, request_id: str, admission: Admission | None) -> Request:
        running = self._running[engine]
        if request_id in running:
            self._end(running[request_id])
        elif len(running) >= (_MAX_RUNNING if engine.sends_records else _MAX_GUESSED):
            self._end(next(iter(running.values())))
        request = Request(
            request_id=request_id,
            number=self._numbered,
            call=clip(admission.call) if admission and admission.call else call_of(request_id),
            server=engine.name,
            model=engine.model,
            admitted_at=self._time,
            is_guessed=admission is None or not admission.block_size,
            counts=self._counts,
            engine=engine,
            seen_at=self._time,
            admitted_step=self.step,
            last_step=self.step,
        )
        if admission is not None:
            _take_admission(request, admission)
        self._numbered += 1
        running[request_id] = request
        self._unsettled.add(request)
        self._news.started.append(request)
        return request

    def _take_store(self, engine: Engine, request_id: str, store: BlockStored) -> None:
        request = self._running[engine].get(request_id)
        is_whole = engine.counts_whole_blocks_of(store)
        may_start_one = is_whole and not engine.sends_admissions and store.origin is not None
        if may_start_one and (request is None or guesses.is_of_another_request(request, store)):
            request = self._start(engine, request_id, None)
        if request is None:
            return
        request.last_step = self.step
        if store.load_seconds is not None and request.load_seconds is None:
            request.load_seconds = plausible_time(store.load_seconds)
        depth = None
        if request.is_guessed:
            self._running[engine].move_to_end(request_id)
            request.ended_at = self._time
            depth = guesses.add_store(request, store, self.known) if is_whole else None
        elif is_whole and self._follows_hits:
            depth = self.known.add_store(request, store)
        if depth is not None and request.admission is not None:
            self._note_if_prefilled(request)
        start = None if depth is None else depth * request.block_size
        self._news.stores[id(store)] = (request, start)

    def _take_record(self, request: Request, record: BlockRemoved) -> None:
        request.last_step = self.step
        if record.more_input is not None and len(request.more_input) < _MAX_MORE_INPUT:
            request.more_input += (record.more_input,)
        if record.ending is not None:
            _take_ending(request, record.ending)
            if record.ending.output_tokens <= 1:
                self._note_prefill(request)
            self._end(request)

    def _take_snapshot(self, engine: Engine, snapshot: Snapshot) -> None:
        """Its stores are no requests, but later hits may end in them."""
        for batch in snapshot.batches:
            engine.learn(batch)
        if snapshot.carried or not self._follows_hits:  # a carry's blocks are in no order
            return
        for event in (event for batch in snapshot.batches for event in batch.events):
            if isinstance(event, BlockStored) and engine.counts_whole_blocks_of(event):
                self.known.add_held(event)

    def _note_if_prefilled(self, request: Request) -> None:
        if request.prefilled_step is None and len(request.chain) >= (request.prompt_blocks or 1):
            request.prefilled_step = self.step
            if whole := "".join(request.later_text):
                request.text = whole[: request.prompt_tokens]
                request.later_text = [whole[request.prompt_tokens :]]
            if request.is_guessed:
                request.first_token_at = self._time
            self._news.prefilled.append(request)

    def _join_call(self, engine: Engine, request: Request) -> None:
        """Not every connector marks the decode half of a call, but it loads the other's prompt."""
        source, length = self._prefills.get(request.call, (engine.stream.source, 0))
        if source != engine.stream.source and abs(length - request.prompt_tokens) <= 1:
            request.decodes |= request.loaded_tokens > 0
        engine.decodes |= request.decodes

    def _note_prefill(self, request: Request) -> None:
        if not request.decodes:
            self._prefills.put(request.call, (request.stream.source, request.prompt_tokens))

    def _settle_guesses(self, engine: Engine, request: Request) -> None:
        """A guessed request's first batch is over."""
        self._join_call(engine, request)
        self._note_prefill(request)
        self._note_if_prefilled(request)
        self._settle(request)

    def _settle(self, request: Request) -> None:
        if request in self._unsettled:
            self._unsettled.remove(request)
            self._news.settled.append(request)

    def _end(self, request: Request) -> None:
        assert request.engine is not None
        del self._running[request.engine][request.request_id]
        if self._follows_hits and request.engine.is_sparse:
            self.known.complete(request)
        self._settle(request)
        self._news.ended.append(request)

    def _end_all(self, engine: Engine) -> None:
        for request in list(self._running[engine].values()):
            self._end(request)

    def _end_silent_guesses(self) -> None:
        """Let go of those whose blocks have been forgotten, since their prompts may be long."""
        silent_since = self._turned_at[1]
        self._turned_at = (self.known.memory.generation, self.step)
        for running in self._running.values():
            for request in list(running.values()):
                if request.is_guessed and request.last_step < silent_since:
                    self._end(request)


def _is_plausible(admission: Admission) -> bool:
    hit = admission.hit_tokens or 0
    if not 0 <= admission.loaded_tokens <= hit <= admission.prompt_tokens <= MAX_SIZE:
        return False
    if not (0 <= admission.block_size <= MAX_SIZE and admission.unstored_prompt_tokens >= 0):
        return False
    return 0 <= admission.blocks * admission.block_size <= admission.prompt_tokens


def _take_admission(request: Request, admission: Admission) -> None:
    request.admission = admission
    request.session = admission.session_id and clip(admission.session_id)
    request.tag = admission.tag and clip(admission.tag)
    request.adapter = admission.adapter and clip(admission.adapter)
    request.prompt_tokens = admission.prompt_tokens
    request.hit_tokens = admission.hit_tokens
    request.loaded_tokens = admission.loaded_tokens
    request.decodes = admission.decodes
    request.reads_cache = admission.reads_cache
    request.block_size = admission.block_size
    request.prompt_blocks = admission.blocks
    arrived_at = plausible_time(admission.arrived_at)
    queue_seconds = plausible_time(admission.queue_seconds)
    if arrived_at is not None and queue_seconds is not None:
        request.arrived_at = arrived_at
        request.admitted_at = arrived_at + queue_seconds


def _take_ending(request: Request, ending: Ending) -> None:
    arrived = max(0, min(ending.loaded_tokens, request.loaded_tokens))
    request.hit_tokens = request.reused_tokens + arrived
    request.loaded_tokens = arrived
    request.output_tokens = max(0, ending.output_tokens)
    request.first_token_at = plausible_time(ending.first_token_at)
    request.ended_at = plausible_time(ending.ended_at)
    request.finish_reason = clip(ending.reason)
