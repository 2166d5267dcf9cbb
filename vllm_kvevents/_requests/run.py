"""A `Run`: any input, read as requests. The analysis reads nothing else.

A run yields `Step`s. A request appears in a step when it starts, when its prompt is whole and when
it has finished. The diagnosis needs the middle stage, because a prompt can be held only against
what the caches had at that moment. Besides its steps, a run states as data what the input has.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import msgspec

from .._cache.health import Health
from ..schema import Admission, BlockHash, BlockStored
from ..updates import StreamId
from .engine import Engine, MediumGroup
from .request import Request
from .workload import Workload

if TYPE_CHECKING:
    from .servers import WatchedServer

DEFAULT_HISTORY = 2_000_000
LEAST_PROMPT_HISTORY = 8192
MAX_STREAMS = 1024
MAX_MISSING_SHARE = 0.05  # with more of the traffic missing, a hit rate cannot be judged

ORIGINS = ("new", "reused", "loaded", "in_place", "unlabelled")
# Why a new block was computed, in order of precedence. All causes but the last mean "recomputed".
CAUSES = ("duplicate", "other_tier", "other_server", "evicted", "cold")


class Needs(NamedTuple):
    """What an analysis reads from a run. The run saves the work for the rest.

    Attributes:
        hits: each request's `hit_tokens`, and the requests in the order of their admission.
        spans: the spans of each step, with their causes.
        all_spans: False lets the run end the spans once the input has grown large.
        chains: each request's chain of blocks, and which of those blocks were known before.
        tokens: each request's tokens, if the input has them. This needs `chains`.
        workloads: the requests as `Run.workloads` gives them.
        stock_origins: take the stores of stock vLLM for computed, and guess their requests.
        coverage: the unheard ranks and the missing share in `Run.losses`.
    """

    hits: bool = True
    spans: bool = False
    all_spans: bool = True
    chains: bool = False
    tokens: bool = False
    workloads: bool = False
    stock_origins: bool = False
    coverage: bool = False


class Counters(NamedTuple):
    """What servers counted themselves: requests, and prompt tokens looked up and found."""

    requests: int = 0
    prompt_tokens: int = 0
    hit_tokens: int = 0

    def with_report_of(self, request: Request) -> "Counters":
        """Add the hit that a row's own server reported, if the reported length can hold the hit."""
        tokens, hit_tokens = request.measured_prompt_tokens, request.measured_hit_tokens
        if tokens is None or hit_tokens is None or hit_tokens > tokens:
            return self
        return Counters(
            self.requests + 1, self.prompt_tokens + tokens, self.hit_tokens + hit_tokens
        )


class Metrics(NamedTuple):
    """The counters of live servers' /metrics.

    Attributes:
        counters: the sums over the servers.
        since_start: the servers were idle or were not watched, so the sums are of their whole life.
        missing_share: the share of the watched traffic that the sums leave out.
    """

    counters: Counters
    since_start: bool
    missing_share: float


@dataclass(slots=True, eq=False)
class StreamTier:
    """One medium and KV cache group of an engine.

    Attributes:
        medium: such as "GPU" or "CPU".
        group: the index of the group.
        removed_blocks: the removals that count.
        shares_hashes: an offload tier has named a block that the engine is known to have had.
        foreign_stores: the offload tier's stores until then.
    """

    medium: str
    group: int
    removed_blocks: int = 0
    shares_hashes: bool = False
    foreign_stores: int = 0


class Stream(ABC):
    """What a run knows of one engine, apart from the engine's requests.

    Attributes:
        id: where the engine's events come from.
        engine: what the engine's current process has said or shown of itself.
        tiers: each medium and group that has had an event.
        origins: the origins of the spans that count.
        batches: the batches that count.
        gaps: how often batches were lost.
        restarts: how often the engine restarted.
        start: the time of the earliest batch that counts.
        end: the time of the latest.
        sends_admissions: the engine has given the length of a prompt.
        has_unreported_hits: some admission did not give its hit.
        was_running: the engine worked before it was followed, and that work is unknown.
        was_carried: the stream starts from a carried snapshot, and the work before is unknown.
        has_left: the engine has left the fleet.
        stale_reason: why the stream is behind its engine, if the subscriber said.
        flaws: the reasons why the stream's figures are incomplete, each with a count.
    """

    def __init__(self, stream_id: StreamId) -> None:
        self.id = stream_id
        self.engine = Engine(stream_id)
        self.tiers: dict[MediumGroup, StreamTier] = {}
        self.origins: set[str] = set()
        self.batches = 0
        self.gaps = 0
        self.restarts = 0
        self.start: float | None = None
        self.end: float | None = None
        self.sends_admissions = False
        self.has_unreported_hits = False
        self.was_running = False
        self.was_carried = False
        self.has_left = False
        self.stale_reason: str | None = None
        self.flaws: Counter[str] = Counter()

    @property
    @abstractmethod
    def health(self) -> Health:
        """How far the run's copy of the engine's cache can be trusted."""

    @property
    @abstractmethod
    def is_in_step(self) -> bool:
        """Whether the stream has caught up with its publisher."""

    @abstractmethod
    def resident_blocks(self) -> dict[MediumGroup, int]:
        """How many blocks each tier holds now."""

    @property
    def gives_prompt_lengths(self) -> bool:
        """False if the engine has worked without sending any admission."""
        return self.sends_admissions or not self.origins

    @property
    def reports_reuse(self) -> bool:
        """Whether all hits are known. Without admissions, only a reported hit shows that."""
        if self.sends_admissions:
            return not self.has_unreported_hits
        return "reused" in self.origins or not self.origins

    def count_batch(self, time: float | None) -> None:
        """Count a batch, and widen the stream's period to the batch's time."""
        self.batches += 1
        if time is None:
            return
        if self.start is None or time < self.start:
            self.start = time
        if self.end is None or time > self.end:
            self.end = time


class Span(msgspec.Struct, gc=False):
    """Consecutive blocks of one store, or of one hit, that share an origin and a cause.

    Attributes:
        time: the time of the step.
        stream: the stream of the engine that has the blocks.
        medium: where the blocks are.
        group: the KV cache group of the blocks.
        counted: whether this medium and group stand for the engine in the totals.
        origin: one of `ORIGINS`.
        blocks: the number of blocks.
        hashes: the blocks' hashes. A hit has at most its first hash.
        parent: the hash of the block before the first.
        block_size: the tokens in each block.
        tokens: the tokens, less any that an earlier span of the request had.
        request_id: the id in the event.
        lora_name: the adapter's name in the event.
        load_seconds: for a load, how long the load took.
        cause: for new blocks, one of `CAUSES`.
        held_by: the other tier or server that had the blocks.
        evicted_seconds: how long before `time` the blocks were evicted.
        request: the request, if the run knows it.
        start: the position of the first token in the request, if the run knows it.
    """

    time: float
    stream: StreamId
    medium: str
    group: int
    counted: bool
    origin: str
    blocks: int
    hashes: list[BlockHash]
    parent: BlockHash | None
    block_size: int
    tokens: int
    request_id: str | None
    lora_name: str | None
    load_seconds: float | None = None
    cause: str | None = None
    held_by: str | None = None
    evicted_seconds: float | None = None
    request: Request | None = None
    start: int | None = None

    @property
    def recomputed(self) -> bool:
        """Whether the blocks were computed although some cache had them, or once had them."""
        return self.cause is not None and self.cause != "cold"


class Step(msgspec.Struct, gc=False):
    """What happened in one step of one engine, or at the end of the input.

    Attributes:
        number: the step's place in the run.
        counts: False before the part of the input that counts. The step then only warms the caches.
        predates: an engine replayed the step from before the recording began.
        engine: the engine, if the step has one.
        spans: how requests came by their blocks.
        stores: the stores of whole blocks in the counted tier, each with its request.
        admissions: each admission, with its request if that is known.
        started: the requests that were admitted for the first time.
        prefilled: the requests whose prompts' blocks are now all there.
        settled: the requests whose hits are now final. A load may fail, so a request that loads
            settles only at its end.
        finished: the requests that are over, or of which no more will be known.
        closed: the streams that have left, and that the run no longer lists.
    """

    number: int
    counts: bool = True
    predates: bool = False
    engine: Engine | None = None
    spans: list[Span] = []
    stores: list[tuple[Request, BlockStored]] = []
    admissions: list[tuple[Admission, Request | None]] = []
    started: list[Request] = []
    prefilled: list[Request] = []
    settled: list[Request] = []
    finished: list[Request] = []
    closed: tuple[Stream, ...] = ()


@dataclass
class Losses:
    """Why a run may not show all that its engines did, apart from the flaws of single streams.

    Attributes:
        troubles: the latest trouble of each source.
        troubled: the sources that have given nothing since their trouble.
        unheard_ranks: the ranks that a server is known to have, and that sent nothing.
        left_stale: how often a stream was behind its engine when the engine left.
        closed_streams: the streams that the run no longer lists.
        flawed_closed_streams: those of the closed streams that had flaws.
        too_many_streams: the streams after the first `MAX_STREAMS` were left out.
        missing_share: an estimate of the share of the traffic that is missing, from 0 to 1.
    """

    troubles: dict[str, str] = field(default_factory=dict)
    troubled: set[str] = field(default_factory=set)
    unheard_ranks: list[StreamId] = field(default_factory=list)
    left_stale: int = 0
    closed_streams: int = 0
    flawed_closed_streams: int = 0
    too_many_streams: bool = False
    missing_share: float = 0.0


@dataclass
class WatchedTime:
    """How long live servers were watched.

    Attributes:
        planned_seconds: how long the watch should have taken.
        seconds: how long the watch took. This is 0 if no server had events to send.
        history_seconds: how far the servers' replayed history that counts reaches back before that.
        started_at: when the watch began, in Unix seconds.
    """

    planned_seconds: float
    seconds: float = 0.0
    history_seconds: float = 0.0
    started_at: float = 0.0

    @property
    def share(self) -> float:
        """The share of the planned time that was watched. A watch that never began misses none."""
        return min(1.0, self.seconds / self.planned_seconds) if self.seconds else 1.0


class Run(ABC):
    """An input, read as requests. Most attributes are whole only once `read` is over.

    What the input has:
        name: the names of the files or servers.
        has_tokens: the requests have their tokens.
        has_caches: real caches served the requests. Otherwise each hit is that of one unlimited
            cache, which serves the requests one at a time.
        modelled_as: the model whose engine served a log, with no GPU.
        overstates_hits: the unlimited cache has full attention, and the log's model hits less.
        tokenizer: the tokenizer that rendered a log for that model.
        history: how many evictions, and how many blocks of earlier prompts, the run remembers.
        read_as: how files of rows were understood, in words.
        reported: for the requests whose own servers reported a hit, the sums of those reports.
        metrics: the servers' own counters, if the servers' events cannot give a hit rate.
        servers: what live servers said over HTTP.
        watched: the time of the watch, if the servers are live.

    What reading has shown:
        streams: the engines.
        has_spans: False if the steps stopped having spans, because the input is large.
        sample: only one conversation in this many has blocks and tokens.
        stock_requests: how many requests were guessed from the stores of stock vLLM.
        flaws: the reader's own reasons why the figures may be wrong, in words.
        harmless_flaws: those of `flaws` that cost none of the traffic.
        losses: all else that may be missing.
    """

    name = ""
    has_tokens = False
    has_caches = True
    modelled_as: str | None = None
    overstates_hits = False
    tokenizer: str | None = None

    def __init__(self, history: int) -> None:
        self.history = history
        self.read_as: list[str] = []
        self.reported: Counters | None = None
        self.metrics: Metrics | None = None
        self.servers: list[WatchedServer] = []
        self.watched: WatchedTime | None = None
        self.streams: dict[StreamId, Stream] = {}
        self.has_spans = True
        self.sample = 1
        self.stock_requests = 0
        self.flaws: list[str] = []
        self.harmless_flaws: list[str] = []
        self.losses = Losses()

    @property
    def has_prompts(self) -> bool:
        """Whether the input can show why a prompt missed. Hash ids with no cache cannot."""
        return self.has_tokens or self.has_caches

    @property
    def forgotten_evictions(self) -> int:
        """How many evictions the history had no room for."""
        return 0

    @property
    def has_forgotten_prompts(self) -> bool:
        """Whether the history had no room for some earlier prompts' blocks."""
        return False

    @abstractmethod
    def read(self, needs: Needs) -> Iterator[Step]:
        """Read the input from its start. In the last step, every request has finished."""

    @abstractmethod
    def workloads(self) -> list[Workload]:
        """The requests of each model so far, ready for replays, if `read` needs workloads.

        Raises:
            UserError: the input has no request that can be replayed.
        """

    def read_workloads(self) -> list[Workload]:
        """Read the input for its workloads alone."""
        for _ in self.read(Needs(hits=False, workloads=True)):
            pass
        return self.workloads()

    def requests(self, needs: Needs) -> Iterator[Request]:
        """Read the input, and yield each request once it has finished."""
        for step in self.read(needs):
            yield from step.finished
