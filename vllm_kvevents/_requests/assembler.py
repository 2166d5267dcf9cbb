"""Assembles requests from an engine's records and stores, and joins the halves of a call.

An admission starts a request, the request's stores extend it, and an ending finishes it.
`older_streams.py` adds the guesses for streams that lack those records.
"""

from collections import OrderedDict

from .._cache.layout import MAX_SIZE
from .._cache.naming import call_of
from ..schema import Admission, AllBlocksCleared, BlockRemoved, BlockStored, Ending, KVEventBatch
from ..updates import Batch, Gap, Restarted, Snapshot, StreamId, Update
from .bounded import Latest, clip, plausible_time
from .engine import Engine
from .known_blocks import KnownBlocks
from .request import Request
from .run import Step

# With more on one engine, the request that has been silent the longest is taken to have ended.
_MAX_RUNNING = 65_536
_MAX_MORE_INPUT = 4096


class Assembler:
    """Takes the updates of all streams in order. Not thread-safe.

    Args:
        known: remembers the blocks of earlier requests.
        builds_chains: whether to give each request its chain of blocks.

    Attributes:
        owners: for each store of the last batch, by the store's `id`: the request, and the position
            in the request at which the store starts, if that is known.
    """

    def __init__(self, known: KnownBlocks, *, builds_chains: bool) -> None:
        self.known = known
        self.owners: dict[int, tuple[Request, int | None]] = {}
        self._builds_chains = builds_chains
        self._engines: dict[StreamId, Engine] = {}
        self._running: dict[Engine, OrderedDict[str, Request]] = {}
        self._unsettled: set[Request] = set()
        # For each call that may go on at a decode server: its source, and its prompt's length.
        self._prefills: Latest[str, tuple[str, int]] = Latest()
        self._next_number = 0
        self._step = Step(0)
        self._time = 0.0

    def apply(self, update: Update, step: Step) -> None:
        """Take the next update, and list in `step` the requests that the update moves on."""
        self._begin(step)
        if isinstance(update, Batch):
            self._take_batch(self._engine_of(update.stream), update.batch)
        elif isinstance(update, Gap | Restarted | Snapshot):
            self._take_interruption(update)

    def finish(self, step: Step) -> None:
        """The input is over, so finish every request that is still running."""
        self._begin(step)
        for engine in self._running:
            self._finish_all(engine)

    def _begin(self, step: Step) -> None:
        for request in (*self._step.prefilled, *self._step.finished):
            request.holder = None  # or each request would keep all earlier requests alive
        self._step = step
        self.owners = {}

    def _engine_of(self, stream: StreamId) -> Engine:
        engine = self._engines.get(stream)
        if engine is None:
            engine = self._engines[stream] = Engine(stream)
            self._running[engine] = OrderedDict()
        self._step.engine = engine
        return engine

    def _take_interruption(self, update: Gap | Restarted | Snapshot) -> None:
        """After any of these, no more will be known of the engine's running requests."""
        engine = self._engine_of(update.stream)
        self._finish_all(engine)
        if isinstance(update, Snapshot):
            self._take_snapshot(engine, update)
        engine.batches_since_loss = 0
        has_left = isinstance(update, Gap) and update.left
        if has_left or isinstance(update, Restarted):
            del self._engines[update.stream], self._running[engine]
            self._step.engine = None if has_left else self._engine_of(update.stream)

    def _take_snapshot(self, engine: Engine, snapshot: Snapshot) -> None:
        """A snapshot's stores are no requests, but later hits may end in their blocks."""
        for batch in snapshot.batches:
            engine.learn(batch)
        if snapshot.carried or not self._builds_chains:  # a carry's blocks are in no order
            return
        for batch in snapshot.batches:
            for event in batch.events:
                if isinstance(event, BlockStored) and engine.counts_whole_blocks_of(event):
                    self.known.add_held(event)

    def _take_batch(self, engine: Engine, batch: KVEventBatch) -> None:
        self._time = plausible_time(batch.ts) or self._time
        self._learn(engine, batch)
        running = self._running[engine]
        for event in batch.events:
            if isinstance(event, AllBlocksCleared) or not event.request_id:
                continue
            request_id = clip(event.request_id)
            if event.admission is not None and _is_plausible(event.admission):
                request = self._take_admission(engine, request_id, event.admission)
                if request is not None:
                    self._take_hit(request, event.admission, event)
            if isinstance(event, BlockStored):
                self._take_store(engine, request_id, event)
            elif request_id in running:
                self._take_record(running[request_id], event)

    def _learn(self, engine: Engine, batch: KVEventBatch) -> None:
        engine.learn(batch)

    def _take_admission(
        self, engine: Engine, request_id: str, admission: Admission
    ) -> Request | None:
        """Returns the request, unless a request is readmitted whose start was not seen."""
        request = self._running[engine].get(request_id)
        if admission.readmitted:
            if request is not None:
                request.readmissions += 1
        elif request in self._unsettled and request.loaded_tokens:  # the load has failed
            request.hit_tokens = admission.hit_tokens
            request.loaded_tokens = admission.loaded_tokens
        else:
            request = self._start(engine, request_id, admission)
        self._step.admissions.append((admission, request))
        return request

    def _take_hit(
        self, request: Request, admission: Admission, event: BlockStored | BlockRemoved
    ) -> None:
        engine = request.engine
        assert engine is not None
        self._join_call(engine, request)
        if not request.loaded_tokens:
            self._settle(request)
        if self._builds_chains and admission.hit_hash is not None:
            self._follow_hit(request, admission, event)

    def _follow_hit(
        self, request: Request, admission: Admission, event: BlockStored | BlockRemoved
    ) -> None:
        engine = request.engine
        assert engine is not None and admission.hit_hash is not None
        # A reuse report lists the hit's blocks, unless the engine stores only some blocks.
        is_reported = isinstance(event, BlockStored) and event.origin == "REUSED"
        if not is_reported or engine.is_sparse:
            reused_tokens = (admission.hit_tokens or 0) - admission.loaded_tokens
            self.known.follow_hit(request, admission.hit_hash, reused_tokens // request.block_size)
            self._note_if_prefilled(request)

    def _start(self, engine: Engine, request_id: str, admission: Admission | None) -> Request:
        running = self._running[engine]
        if request_id in running:
            self._finish(running[request_id])
        elif len(running) >= _MAX_RUNNING:
            self._finish(next(iter(running.values())))
        step = self._step
        request = Request(
            request_id=request_id,
            number=self._next_number,
            order=self._next_number,
            call=clip(admission.call) if admission and admission.call else call_of(request_id),
            server=engine.name,
            model=engine.model,
            admitted_at=self._time,
            counts=step.counts,
            engine=engine,
            seen_at=self._time,
            admitted_step=step.number,
            last_step=step.number,
        )
        if admission is not None:
            _copy_admission(admission, request)
        self._next_number += 1
        running[request_id] = request
        self._unsettled.add(request)
        step.started.append(request)
        return request

    def _take_store(self, engine: Engine, request_id: str, store: BlockStored) -> None:
        request = self._running[engine].get(request_id)
        if request is None:
            return
        request.last_step = self._step.number
        depth = None
        if engine.counts_whole_blocks_of(store):
            self._step.stores.append((request, store))
            if self._builds_chains:
                depth = self._extend_chain(request, store)
        self._note_store(request, store, depth)

    def _extend_chain(self, request: Request, store: BlockStored) -> int | None:
        return self.known.add_store(request, store)

    def _note_store(self, request: Request, store: BlockStored, depth: int | None) -> None:
        """`depth` is the number of the request's blocks before the store, if that is known."""
        if store.load_seconds is not None and request.load_seconds is None:
            request.load_seconds = plausible_time(store.load_seconds)
        if request.prefilled_step is None and depth is not None and request.admission is not None:
            self._note_if_prefilled(request)
        self.owners[id(store)] = (request, None if depth is None else depth * request.block_size)

    def _take_record(self, request: Request, record: BlockRemoved) -> None:
        request.last_step = self._step.number
        if record.more_input is not None and len(request.more_input) < _MAX_MORE_INPUT:
            request.more_input += (record.more_input,)
        if record.ending is not None:
            _copy_ending(record.ending, request)
            if record.ending.output_tokens <= 1:
                self._note_possible_prefill(request)
            self._finish(request)

    def _note_if_prefilled(self, request: Request) -> None:
        if request.prefilled_step is not None or len(request.chain) < (request.prompt_blocks or 1):
            return
        request.prefilled_step = self._step.number
        if text := "".join(request.later_text):
            request.text = text[: request.prompt_tokens]
            request.later_text = [text[request.prompt_tokens :]]
        self._step.prefilled.append(request)

    def _note_possible_prefill(self, request: Request) -> None:
        if not request.decodes:
            self._prefills.put(request.call, (request.stream.source, request.prompt_tokens))

    def _join_call(self, engine: Engine, request: Request) -> None:
        """Not every connector marks a call's decode half, but that half loads the same prompt."""
        source, length = self._prefills.get(request.call, (engine.stream.source, 0))
        if source != engine.stream.source and abs(length - request.prompt_tokens) <= 1:
            request.decodes |= request.loaded_tokens > 0
        engine.decodes |= request.decodes

    def _settle(self, request: Request) -> None:
        if request in self._unsettled:
            self._unsettled.remove(request)
            self._step.settled.append(request)

    def _finish(self, request: Request) -> None:
        assert request.engine is not None
        del self._running[request.engine][request.request_id]
        if self._builds_chains and request.weight:
            self.known.add_finished(request)
        if len(request.later_text) > 1:
            request.later_text = ["".join(request.later_text)]
        self._settle(request)
        self._step.finished.append(request)

    def _finish_all(self, engine: Engine) -> None:
        for request in list(self._running[engine].values()):
            self._finish(request)


def _is_plausible(admission: Admission) -> bool:
    hit_tokens = admission.hit_tokens or 0
    return (
        0 <= admission.loaded_tokens <= hit_tokens <= admission.prompt_tokens <= MAX_SIZE
        and 0 <= admission.block_size <= MAX_SIZE
        and admission.unstored_prompt_tokens >= 0
        and 0 <= admission.blocks * admission.block_size <= admission.prompt_tokens
    )


def _copy_admission(admission: Admission, request: Request) -> None:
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


def _copy_ending(ending: Ending, request: Request) -> None:
    """A load counts only with the tokens that arrived."""
    arrived_tokens = max(0, min(ending.loaded_tokens, request.loaded_tokens))
    request.hit_tokens = request.reused_tokens + arrived_tokens
    request.loaded_tokens = arrived_tokens
    request.output_tokens = max(0, ending.output_tokens)
    request.first_token_at = plausible_time(ending.first_token_at)
    request.ended_at = plausible_time(ending.ended_at)
    request.finish_reason = clip(ending.reason)
