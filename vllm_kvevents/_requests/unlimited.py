"""The run of a trace or a log: its requests, served one at a time by a cache that never evicts."""

from collections import defaultdict
from collections.abc import Iterator

from .._cache.copies import GPU
from .._cache.health import Health
from .._cache.hit_rules import hit_on_prefix
from .._cache.layout import MAX_SIZE, plain_layout
from .._errors import UserError
from ..schema import Admission, BlockHash
from ..updates import StreamId
from .blocks import MAX_TREE_BLOCKS, Chain
from .bounded import plausible_time
from .engine import MediumGroup
from .logs.log import Log
from .request import Request
from .run import Counters, Needs, Run, Span, Step, Stream, StreamTier
from .traces.trace import Trace
from .workload import Workload

MAX_BLOCKS = 50_000_000
_ONLY_TIER = (GPU, 0)


def missing_share(rows: Trace | Log) -> float:
    """The share of the rows that were left out, or that came out at another length."""
    unread = rows.unread_rows / max(1, rows.rows)
    misrendered = rows.rows_of_other_length / max(1, rows.rows_with_usage)
    return 1 - (1 - unread) * (1 - misrendered)


class _UnlimitedStream(Stream):
    """One model's engine, which has full attention and never evicts."""

    def __init__(self, model: str | None) -> None:
        super().__init__(StreamId(model or "model"))
        self.engine.model = model
        self.engine.counted = _ONLY_TIER
        self.tiers[_ONLY_TIER] = StreamTier(*_ONLY_TIER)
        self.sends_admissions = True
        self.blocks = 0
        self.time = 0.0

    @property
    def health(self) -> Health:
        return Health.EXACT

    @property
    def is_in_step(self) -> bool:
        return True

    def resident_blocks(self) -> dict[MediumGroup, int]:
        return {_ONLY_TIER: self.blocks}


class UnlimitedRun(Run):
    """Each request is served in two steps, as by an engine: its prefill, and then its reply."""

    has_caches = False

    def __init__(self, rows: Trace | Log, history: int) -> None:
        super().__init__(history)
        self.name = rows.name
        self.has_tokens = rows.has_tokens
        self._rows = rows
        self._workloads = _WorkloadsByModel(rows.name)

    def read(self, needs: Needs) -> Iterator[Step]:
        """Read the input from its start. In the last step, every request has finished."""
        self._workloads = _WorkloadsByModel(self.name)
        cache = _UnlimitedCache(self.name, keeps_holders=needs.chains)
        self.streams = cache.streams
        for request in self._rows.in_order() if needs.hits else self._rows:
            if not needs.hits:
                yield Step(0, finished=[request])
            elif needs.spans:
                yield from cache.steps_of(request)
            else:
                cache.serve(request)
                yield Step(0, finished=[request])
            if needs.workloads:
                self._workloads.add(request.without_tokens())
        self.reported = cache.reported if cache.reported.requests else None
        self._conclude()

    def workloads(self) -> list[Workload]:
        """The requests of each model, with the busiest model first."""
        return self._workloads.finish()

    def _conclude(self) -> None:
        rows = self._rows
        self.read_as = rows.describe()
        self.flaws = rows.flaws
        self.losses.missing_share = missing_share(rows)


class _UnlimitedCache:
    """Serves requests in the order of their arrival.

    A served request's hashes are the numbers of its blocks, so they tell nothing of the content.
    """

    def __init__(self, name: str, *, keeps_holders: bool) -> None:
        self.streams: dict[StreamId, Stream] = {}
        self.reported = Counters()
        self._name = name
        self._engines: dict[str | None, _UnlimitedStream] = {}
        self._numbers: dict[int, int] = {}  # by a digest of a block's parent and the block's id
        # By a block's number: the latest request that computed the block, or ended its hit there.
        self._holders: list[Request] | None = [] if keeps_holders else None
        self._served = 0

    def serve(self, request: Request) -> tuple[list[BlockHash], int]:
        """Give the request its hit. Returns its hashes, and how many of those were cached."""
        if request.prompt_tokens > MAX_SIZE:
            raise UserError(f"request {request.number} has over {MAX_SIZE:,} tokens")
        size = request.block_size
        hashes, cached_blocks = self._look_up_and_add(request)
        usable_tokens = (
            min(cached_blocks, request.prompt_blocks) * size if request.reads_cache else 0
        )
        request.hit_tokens = hit_on_prefix(plain_layout(size), request.prompt_tokens, usable_tokens)
        request.order = self._served
        request.engine = self._stream_of(request).engine
        request.seen_at = request.arrived_at or 0.0
        request.chain = Chain(hashes)
        self._served += 1
        self.reported = self.reported.with_report_of(request)
        return hashes, cached_blocks

    def steps_of(self, request: Request) -> Iterator[Step]:
        """Serve the request. Yields the step of its prefill, and then the step of its reply."""
        hashes, cached_blocks = self.serve(request)
        stream = self._stream_of(request)
        time = plausible_time(request.seen_at)
        request.seen_at = stream.time = stream.time if time is None else time
        request.admitted_step = 2 * request.order + 1
        request.last_step = request.admitted_step + 1
        request.admission = _admission_of(request)
        if hashes:
            request.prefilled_step = request.admitted_step
        stream.blocks += len(hashes) - cached_blocks
        _keep_shown_tokens(request, len(hashes))
        if self._holders is not None:
            _find_holder(request, hashes, cached_blocks, self._holders)

        prompt_blocks = request.prompt_blocks
        hit_blocks = (request.hit_tokens or 0) // request.block_size
        prefill = Step(request.admitted_step, engine=stream.engine)
        prefill.admissions = [(request.admission, request)]
        prefill.started = prefill.settled = [request]
        if hit_blocks:
            prefill.spans = [_span(request, hashes, 0, hit_blocks, cause=None)]
        prefill.spans += _computed_spans(request, hashes, hit_blocks, prompt_blocks, cached_blocks)
        reply = Step(request.last_step, engine=stream.engine, finished=[request])
        reply.spans = _computed_spans(request, hashes, prompt_blocks, len(hashes), cached_blocks)
        # A prompt that fills no block shows only with the first block of its reply.
        if hashes:
            (prefill if prompt_blocks else reply).prefilled = [request]

        stream.count_batch(time)
        if reply.spans or request.output_tokens is not None:
            stream.count_batch(time)
        stream.origins.update(span.origin for span in (*prefill.spans, *reply.spans))
        yield prefill
        yield reply
        request.holder = None  # or each request would keep all earlier requests alive

    def _stream_of(self, request: Request) -> _UnlimitedStream:
        stream = self._engines.get(request.model or "model")
        if stream is None:
            stream = self._engines[request.model or "model"] = _UnlimitedStream(request.model)
            self.streams[stream.id] = stream
        return stream

    def _look_up_and_add(self, request: Request) -> tuple[list[BlockHash], int]:
        numbers = self._numbers
        blocks_before = len(numbers)
        parent = hash((request.scope, request.block_size))
        hashes: list[BlockHash] = []
        for block_id in request.chain.own:
            parent = numbers.setdefault(hash((parent, block_id)), len(numbers))
            hashes.append(parent)
        if len(numbers) > MAX_BLOCKS:
            raise UserError(f"{self._name} has over {MAX_BLOCKS:,} distinct blocks. Give a part")
        return hashes, len(hashes) - (len(numbers) - blocks_before)


def _admission_of(request: Request) -> Admission:
    return Admission(
        request.prompt_tokens,
        request.hit_tokens,
        reads_cache=request.reads_cache,
        call=request.call,
        model=request.model,
        session_id=request.session,
        tag=request.tag,
        block_size=request.block_size,
        blocks=request.prompt_blocks,
    )


def _keep_shown_tokens(request: Request, blocks: int) -> None:
    """Keep only the tokens of full blocks, so that a log is diagnosed as a recording is."""
    size = request.block_size
    shown = request.all_text()[: blocks * size]
    prompt_end = request.prompt_blocks * size or request.prompt_tokens
    request.text = shown[:prompt_end]
    request.later_text = [shown[prompt_end:]]
    request.media = tuple(media for media in request.media if media.start < len(shown))
    if not blocks:
        request.salt = None


def _find_holder(
    request: Request, hashes: list[BlockHash], cached_blocks: int, holders: list[Request]
) -> None:
    """Find the request that had the cached blocks, and share that request's chain."""
    numbers: list[int] = hashes  # type: ignore[assignment]
    known_blocks = min(cached_blocks, request.prompt_blocks or len(numbers))
    if known_blocks:
        request.known_tokens = known_blocks * request.block_size
        holder = holders[numbers[known_blocks - 1]]
        request.set_holder(holder)
        request.chain = holder.chain.continued(known_blocks, hashes[known_blocks:])
    hit_blocks = (request.hit_tokens or 0) // request.block_size
    for number in numbers[max(0, hit_blocks - 1) : cached_blocks]:
        holders[number] = request
    holders += [request] * (len(numbers) - cached_blocks)


def _computed_spans(
    request: Request, hashes: list[BlockHash], start: int, end: int, cached_blocks: int
) -> list[Span]:
    """The spans of the blocks from `start` to `end`. A cached block is computed as a duplicate."""
    first_cold = max(start, min(cached_blocks, end))
    ranges = ((start, first_cold, "duplicate"), (first_cold, end, "cold"))
    return [_span(request, hashes, *blocks) for blocks in ranges if blocks[0] < blocks[1]]


def _span(
    request: Request, hashes: list[BlockHash], start: int, end: int, cause: str | None
) -> Span:
    """The blocks from `start` to `end`. They are new if they have a cause, and else reused."""
    size = request.block_size
    return Span(
        request.seen_at,
        request.stream,
        *_ONLY_TIER,
        counted=True,
        origin="new" if cause else "reused",
        blocks=end - start,
        hashes=hashes[start:end] if cause else hashes[:1],
        parent=hashes[start - 1] if start else None,
        block_size=size,
        tokens=(end - start) * size,
        request_id=request.request_id,
        lora_name=None,
        cause=cause,
        request=request,
        start=start * size,
    )


class _WorkloadsByModel:
    """Collects requests that each end before the next one arrives."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._workloads: defaultdict[str | None, Workload] = defaultdict(Workload)

    def add(self, request: Request) -> None:
        workload = self._workloads[request.model]
        size = workload.block_size = workload.block_size or request.block_size
        if request.block_size != size:
            small, large = sorted((request.block_size, size))
            raise UserError(
                f"request {request.number} of {self._name} mixes blocks of {small} and {large} "
                "tokens into the trace, and a cache has one size. Plan for each size apart"
            )
        # A reply's last token is never computed.
        blocks = (request.prompt_tokens + max(0, (request.output_tokens or 0) - 1)) // size
        if blocks > MAX_TREE_BLOCKS:
            raise UserError(
                f"request {request.number} of the trace has over {MAX_TREE_BLOCKS:,} blocks"
            )
        request.unnamed_blocks = max(0, blocks - len(request.chain))
        workload.add(request)
        request.drop_content()

    def finish(self) -> list[Workload]:
        for model, workload in self._workloads.items():
            workload.model = model
            arrivals = [request.arrived_at or 0.0 for request in workload.requests]
            for index in sorted(range(len(arrivals)), key=arrivals.__getitem__):
                workload.operations += workload.operations_of(index)
            workload.seconds = max(arrivals) - min(arrivals)
            workload.straighten()
        workloads = [workload for workload in self._workloads.values() if workload.prompt_tokens]
        if not workloads:
            raise UserError(f"{self._name} holds no requests")
        return sorted(workloads, key=lambda workload: -workload.prompt_tokens)
