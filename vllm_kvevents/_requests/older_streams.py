"""The one adapter for streams that lack today's records. It guesses what the records would say.

| stream | what it sends |
|---|---|
| stock vLLM | Stores with no origin and no request id |
| the plugin before 0.1 | Stores with an origin and a request id |
| plugin 0.1 | Also each prompt's length, and its hit if the engine reports reuse |

None of them says when a request ends, so a guessed request ends with its last store. A guess may
have to be taken back when a later batch shows more. So the adapter extends the assembler, and does
not rewrite the events before the assembler sees them.
"""

from weakref import WeakKeyDictionary, WeakSet

import msgspec

from .._cache.copies import GPU
from .._cache.stream_cache import StreamUpdate
from ..schema import Admission, BlockHash, BlockRemoved, BlockStored, Event, KVEventBatch
from ..updates import Batch, StreamId
from .assembler import Assembler
from .blocks import Chain
from .bounded import Latest, clip
from .engine import Engine, MediumGroup
from .known_blocks import KnownBlocks
from .request import Request

# With more on one engine, the guessed request that has been silent the longest has ended.
_MAX_GUESSED = 1024


class StockOrigins:
    """Gives stock vLLM's stores the origin and the request id that an early plugin would.

    Each store on a GPU is taken for computed, although a connector may have loaded its blocks.

    Attributes:
        requests: how many requests were guessed. Requests that stored nothing are missing.
    """

    def __init__(self) -> None:
        self.requests = 0
        # By the last block of each recent request: the request's id, and its last batch.
        self._tips: Latest[tuple[StreamId, BlockHash], tuple[str, int]] = Latest()

    def added_to(self, update: StreamUpdate) -> StreamUpdate:
        """The update itself, or a copy in which the stock stores have an origin and a request."""
        if not isinstance(update, Batch) or not any(map(_is_stock, update.batch.events)):
            return update
        events = list(update.batch.events)
        for index, event in enumerate(events):
            if isinstance(event, BlockStored) and _is_stock(event):
                request_id = self._guess_request(event, update)
                events[index] = msgspec.structs.replace(event, origin="NEW", request_id=request_id)
        return msgspec.structs.replace(update, batch=KVEventBatch(update.batch.ts, events))

    def _guess_request(self, store: BlockStored, update: Batch) -> str:
        """A reply grows by one block at a time, and a prefill goes on in the very next batch."""
        parent = store.parent_block_hash
        tip = None if parent is None else self._tips.pop((update.stream, parent), None)
        if tip and (len(store.block_hashes) == 1 or update.seq <= tip[1] + 1):
            request_id = tip[0]
        else:
            self.requests += 1
            request_id = f"stock-{self.requests}"
        self._tips.put((update.stream, store.block_hashes[-1]), (request_id, update.seq))
        return request_id


def _is_stock(event: Event) -> bool:
    if not isinstance(event, BlockStored) or event.origin is not None:
        return False
    return (event.medium or GPU) == GPU and bool(event.block_hashes)


class GuessingAssembler(Assembler):
    """An assembler that also makes requests from the stores of an older plugin."""

    def __init__(self, known: KnownBlocks, *, builds_chains: bool) -> None:
        super().__init__(known, builds_chains=builds_chains)
        self._may_be_older: WeakSet[Request] = WeakSet()  # than the first batch after a loss
        self._counted_elsewhere: WeakKeyDictionary[Request, int] = WeakKeyDictionary()
        self._generation = 0  # of the known blocks
        self._generation_step = 0  # the step at which that generation began

    def take_counted_tokens(self, request: Request, most: int) -> int:
        """Up to `most` of the request's tokens that another group's stores were counted for."""
        counted = self._counted_elsewhere.get(request, 0)
        if counted:
            self._counted_elsewhere[request] = max(0, counted - most)
        return min(counted, most)

    def _take_batch(self, engine: Engine, batch: KVEventBatch) -> None:
        super()._take_batch(engine, batch)
        for request in self._step.started:
            if request.is_guessed:
                self._settle_guesses(engine, request)
        if self._generation < self.known.memory.generation:
            self._finish_silent_requests()

    def _learn(self, engine: Engine, batch: KVEventBatch) -> None:
        before = (engine.counted, engine.sends_admissions, engine.shows_reuse)
        engine.learn(batch)
        if (engine.counted, engine.sends_admissions, engine.shows_reuse) != before:
            self._take_back_guesses(engine, had_counted=before[0])

    def _start(self, engine: Engine, request_id: str, admission: Admission | None) -> Request:
        running = self._running[engine]
        is_crowded = not engine.sends_records and len(running) >= _MAX_GUESSED
        if is_crowded and request_id not in running:
            self._finish(next(iter(running.values())))
        request = super()._start(engine, request_id, admission)
        request.is_guessed = admission is None or not admission.block_size
        return request

    def _take_hit(
        self, request: Request, admission: Admission, event: BlockStored | BlockRemoved
    ) -> None:
        if not request.is_guessed:
            super()._take_hit(request, admission, event)

    def _take_store(self, engine: Engine, request_id: str, store: BlockStored) -> None:
        running = self._running[engine]
        request = running.get(request_id)
        if not engine.sends_admissions and _starts_a_request(store, engine, request):
            request = self._start(engine, request_id, None)
        if request is None or not request.is_guessed:
            super()._take_store(engine, request_id, store)
            return
        running.move_to_end(request_id)
        request.last_step = self._step.number
        request.ended_at = self._time
        is_counted = engine.counts_whole_blocks_of(store)
        self._note_store(request, store, self._add_store(request, store) if is_counted else None)

    def _note_if_prefilled(self, request: Request) -> None:
        if request.prefilled_step is None:
            super()._note_if_prefilled(request)
            if request.is_guessed and request.prefilled_step is not None:
                request.first_token_at = self._time

    def _settle_guesses(self, engine: Engine, request: Request) -> None:
        """A guessed request's first batch is over, so its hit is as well known as it will be."""
        self._join_call(engine, request)
        self._note_possible_prefill(request)
        self._note_if_prefilled(request)
        self._settle(request)

    def _take_back_guesses(self, engine: Engine, had_counted: MediumGroup | None) -> None:
        """Correct the running requests by what the engine's latest batch has shown."""
        for request in self._running[engine].values():
            # Where hits are reported, a request whose first store has a parent began earlier.
            began_earlier = engine.shows_reuse and request in self._may_be_older
            if request.admission is None and (engine.sends_admissions or began_earlier):
                request.counts = False
            if engine.counted != had_counted and request.is_guessed:
                self._counted_elsewhere[request] = len(request.chain) * request.block_size
                request.chain = Chain([])
                request.block_size = 0
                request.later_text = []

    def _finish_silent_requests(self) -> None:
        """Let go of the guessed requests whose blocks are forgotten, since prompts may be long."""
        silent_since = self._generation_step
        self._generation = self.known.memory.generation
        self._generation_step = self._step.number
        for running in self._running.values():
            for request in list(running.values()):
                if request.is_guessed and request.last_step < silent_since:
                    self._finish(request)

    def _add_store(self, request: Request, store: BlockStored) -> int | None:
        """As `KnownBlocks.add_store`, and learn from the store what the engine has not said."""
        if not request.block_size:
            self._start_chain(request, store)
        if store.block_size != request.block_size:
            return None
        had_blocks = len(request.chain)
        depth = self.known.add_store(request, store)
        if len(request.chain) > had_blocks:
            _guess_hit(request, store, had_blocks)
            _guess_prompt_length(request, had_blocks)
        return depth

    def _start_chain(self, request: Request, store: BlockStored) -> None:
        """If a request's first store has a parent, the request had a hit up to that parent."""
        engine = request.engine
        assert engine is not None
        request.block_size = store.block_size
        request.session = store.session_id and clip(store.session_id)
        request.adapter = store.lora_name and clip(store.lora_name)
        hashed_tokens = request.prompt_tokens - (engine.layout.lookahead if engine.layout else 0)
        request.prompt_blocks = max(0, hashed_tokens) // store.block_size
        admission = request.admission
        parent = store.parent_block_hash
        if parent is not None and admission is None:
            # A running request stores a block within as many steps as a block has tokens.
            self._may_be_older.discard(request)
            if engine.batches_since_loss <= store.block_size:
                self._may_be_older.add(request)
                request.counts = request.counts and not engine.shows_reuse
        if parent is not None and not self.known.follow_to(request, parent):
            request.is_rooted = False
            request.chain = Chain([parent])
        elif admission is None or admission.hit_tokens is None:
            request.hit_tokens = len(request.chain) * store.block_size


def _starts_a_request(store: BlockStored, engine: Engine, running: Request | None) -> bool:
    """Whether the store's id is new, or in use again. `running` is the request with that id."""
    if store.origin is None or not engine.counts_whole_blocks_of(store):
        return False
    if running is None:
        return True
    if running.admission is not None or store.block_size != running.block_size:
        return False
    if not len(running.chain) or engine.is_sparse:
        return False
    # A store of the same request goes on from the request's blocks, or goes over them again.
    depth = running.chain.depth_of(store.parent_block_hash)
    if depth is None:
        return True
    common = min(len(running.chain) - depth, len(store.block_hashes))
    return common > 0 and running.chain.at(depth + common) != store.block_hashes[common - 1]


def _guess_hit(request: Request, store: BlockStored, had_blocks: int) -> None:
    """The store has just been added to a chain of `had_blocks`."""
    size = request.block_size
    tokens = len(request.chain) * size
    is_reused = store.origin == "REUSED"
    admission = request.admission
    if admission is not None and admission.hit_tokens is not None:
        if request.admitted_step == request.last_step and not had_blocks:
            not_reused = admission.hit_tokens - (tokens if is_reused else 0)
            request.loaded_tokens = not_reused if not_reused >= size else 0
    elif store.origin != "NEW" and request.hit_tokens == had_blocks * size:
        if not is_reused:
            request.loaded_tokens += tokens - had_blocks * size
        request.hit_tokens = tokens


def _guess_prompt_length(request: Request, had_blocks: int) -> None:
    """The prompt is what the request stored in its first step, and in stores of several blocks."""
    size = request.block_size
    tokens = len(request.chain) * size
    is_prefill = request.admitted_step == request.last_step or len(request.chain) > had_blocks + 1
    if request.admission is not None or not (is_prefill or request.hit_tokens == tokens):
        return
    request.prompt_blocks = len(request.chain)
    request.prompt_tokens = tokens
    if request.prefilled_step is not None:
        request.prefilled_step = request.last_step
    # If a prompt ends on a block, vLLM computes that cached block again for the last token's sake.
    holder = request.holder
    repeats_holder = bool(holder and holder.prompt_tokens == tokens and holder.may_end_on_a_block)
    lacks_one_block = tokens == (request.hit_tokens or 0) + size
    is_all_known = request.known_tokens == tokens
    request.may_end_on_a_block = is_all_known and (lacks_one_block or repeats_holder)
