"""Runs of real engines: from updates that a caller pushes, or from recordings.

Each update goes once through the assembler, and once through its stream's copy of the cache.
"""

from collections.abc import Iterable, Iterator, Mapping

from msgspec.structs import replace

from .._cache.fleet import FleetCaches
from .._cache.stream_cache import StreamUpdate
from .._errors import UserError
from .._recording.excerpt import Excerpt, Item
from .._recording.records import Capacity
from ..schema import BlockHash
from ..updates import Batch, Gap, Snapshot, StreamId, Synced, Trouble, Update
from .bounded import Memory, clip
from .conversations import SamplingAssembler
from .coverage import Coverage
from .followed_stream import CauseFinder, FollowedStream
from .known_blocks import KnownBlocks
from .older_streams import GuessingAssembler, StockOrigins
from .recorded_workloads import WorkloadRecorder
from .run import DEFAULT_HISTORY, LEAST_PROMPT_HISTORY, MAX_STREAMS, Losses, Needs, Run, Step
from .small_blocks import SmallBlocks
from .workload import Workload

MAX_RESIDENT_BLOCKS = 50_000_000
_HISTORY_FOR_GUESSES = 100_000
_EVICTIONS_WITHOUT_CAUSES = 10_000  # enough to tell whether a tier has the engine's hashes
_CHECKS_PER_LIMIT = 50
_BLOCKS_OF_A_LARGE_INPUT = 100_000


class StreamRun(Run):
    """The streams of a fleet. Call `start`, then `apply` for each update, and then `finish`.

    Not thread-safe.

    Args:
        history: how many evictions to remember. At least the latest half of that many is kept.
        keeps_departed: list a stream that has left, for as long as there is room.
        max_blocks: with more resident blocks in all, the largest cache is forgotten.

    Attributes:
        capacities: the cache sizes that the servers stated, by source and rank.
    """

    streams: dict[StreamId, FollowedStream]  # type: ignore[assignment]
    _recorder: WorkloadRecorder | None

    def __init__(
        self,
        history: int = DEFAULT_HISTORY,
        *,
        keeps_departed: bool = True,
        max_blocks: int = MAX_RESIDENT_BLOCKS,
    ) -> None:
        super().__init__(history)
        self.capacities: Mapping[tuple[str, int], Capacity] = {}
        self._keeps_departed = keeps_departed
        self._max_blocks = max_blocks
        self.start(Needs(spans=True))

    @property
    def forgotten_evictions(self) -> int:
        """How many evictions the history had no room for."""
        return self._evictions.forgotten

    @property
    def has_forgotten_prompts(self) -> bool:
        """Whether the history had no room for some earlier prompts' blocks."""
        return self._assembler.known.memory.generation > 1

    def read(self, needs: Needs) -> Iterator[Step]:
        """Read the input from its start. In the last step, every request has finished."""
        self.start(needs)
        for update, counts, predates in self._items():
            yield self.apply(update, counts, predates)
        last_step = self.finish()
        self._conclude()
        yield last_step

    def workloads(self) -> list[Workload]:
        """The requests of each model, with the model that computed most first."""
        if self._recorder is None:
            raise UserError("the stores of stock vLLM name no requests")
        workloads = self._recorder.workloads(self.capacities)
        for workload in workloads:
            self._small_blocks.mark_shared_tails(workload)
        return workloads

    def start(self, needs: Needs) -> None:
        """Forget all updates so far. A new run needs spans, unless this says otherwise."""
        self.streams = {}
        self.losses = Losses()
        self._follows_caches = needs.spans or needs.workloads
        self.has_spans, self.sample = True, 1
        self._may_end_spans = needs.workloads and not (needs.spans and needs.all_spans)
        self._assembler = GuessingAssembler(self._known_blocks(needs), builds_chains=needs.chains)
        if needs.workloads:
            self._assembler = SamplingAssembler(self._assembler.known)
        self._stock_origins = StockOrigins() if needs.stock_origins else None
        self._recorder = WorkloadRecorder() if needs.workloads else None
        self._small_blocks = SmallBlocks()
        self._coverage = Coverage() if needs.coverage else None
        self._fleet = FleetCaches()
        self._causes = CauseFinder(self._fleet, self.streams) if needs.spans else None
        evictions = self.history if needs.spans else _EVICTIONS_WITHOUT_CAUSES
        self._evictions: Memory[BlockHash, float] = Memory(evictions, counts_forgotten=True)
        self._steps = 0
        self._stored_blocks = 0  # since the resident blocks were last counted

    def apply(self, update: Update, counts: bool = True, predates: bool = False) -> Step:
        """Take the next update, notices too. See `Step` for `counts` and `predates`."""
        if self._coverage is not None:
            self._coverage.add(update, counts)
        if isinstance(update, Trouble):
            self._note_trouble(update)
            return Step(self._steps, counts)
        if self._stock_origins is not None:
            update = self._with_stock_origins(update, self._stock_origins)
        self._steps += 1
        step = Step(self._steps, counts, predates)
        if not self._follows_caches:
            self._assembler.apply(update, step)
        elif isinstance(update, Gap) and update.left:
            self._take_departure(update, step)
        else:
            self._take_update(update, step)
        return step

    def finish(self) -> Step:
        """The input is over. Returns a step that finishes the requests that were still running."""
        step = Step(self._steps + 1)
        self._assembler.finish(step)
        if self._follows_caches:
            self._note_settled(step)
        if self._recorder is not None:
            self._recorder.add_finished(step)
        return step

    # What a subclass with an input of its own provides

    def _items(self) -> Iterable[Item]:
        """The input's updates."""
        return ()

    def _conclude(self) -> None:
        """State what is known only once the input is over."""

    # Reading

    def _known_blocks(self, needs: Needs) -> KnownBlocks:
        if not (needs.chains or needs.workloads):
            return KnownBlocks(_HISTORY_FOR_GUESSES, has_tokens=False)
        # A replay needs the true chain of every hit, however short the user's history is.
        history = max(self.history, DEFAULT_HISTORY if needs.workloads else LEAST_PROMPT_HISTORY)
        return KnownBlocks(history, has_tokens=needs.tokens and self.has_tokens)

    def _with_stock_origins(self, update: StreamUpdate, origins: StockOrigins) -> StreamUpdate:
        update = origins.added_to(update)
        self.stock_requests = origins.requests
        if origins.requests:  # the requests that stored nothing would be missing from a replay
            self._recorder = None
        return update

    def _take_update(self, update: StreamUpdate, step: Step) -> None:
        stream = self.streams.get(update.stream)
        if stream is None:
            update = replace(update, stream=_clipped(update.stream))
            stream = self.streams.get(update.stream) or self._open(update.stream, step)
        if stream is None:
            return
        if stream.has_left:
            stream.has_left = False
            self._fleet.add(stream.id, stream.cache)
        if self.losses.troubled and isinstance(update, Batch | Synced):
            self.losses.troubled.discard(stream.id.source)
        self._assembler.apply(update, step)
        stream.apply(update, step)
        if step.settled:
            self._note_settled(step)
        if self._recorder is not None:
            self._recorder.add(update, stream, step)
            if isinstance(update, Batch):
                self._small_blocks.add(update.batch, step)
            if step.finished:
                self._keep_in_bounds(self._recorder)
        for span in step.spans:
            self._stored_blocks += len(span.hashes)
        is_due = self._stored_blocks * _CHECKS_PER_LIMIT >= self._max_blocks
        if is_due or isinstance(update, Snapshot):
            self._bound_resident_blocks()

    def _keep_in_bounds(self, recorder: WorkloadRecorder) -> None:
        is_large = recorder.window.blocks > _BLOCKS_OF_A_LARGE_INPUT
        if is_large and self._may_end_spans and self.has_spans and recorder.needs_no_caches():
            self._end_spans()
        if recorder.window.is_full and recorder.needs_longer_window():
            self._halve_sample()
        recorder.drop_oldest_requests()

    def _halve_sample(self) -> None:
        """From now on, and in the window, keep half as many conversations, if the caches allow."""
        recorder, assembler = self._recorder, self._assembler
        if recorder and recorder.can_halve_sample() and isinstance(assembler, SamplingAssembler):
            self.sample = assembler.sample = recorder.halve_sample()
            self._end_spans()

    def _end_spans(self) -> None:
        """Copies of the caches take a quarter of the time, and most of a large fleet's memory."""
        self.has_spans = False
        self._fleet = FleetCaches()
        self._causes = None
        for stream in self.streams.values():
            stream.stop_following_cache()
            if not stream.has_left:
                self._fleet.add(stream.id, stream.cache)

    def _note_settled(self, step: Step) -> None:
        for request in step.settled:
            admission = request.admission
            lacks_hit = admission is not None and admission.hit_tokens is None
            if lacks_hit and request.counts and request.reads_cache:
                self.streams[request.stream].has_unreported_hits = True

    def _note_trouble(self, trouble: Trouble) -> None:
        source = clip(trouble.source)
        troubles, troubled = self.losses.troubles, self.losses.troubled
        if trouble.settled:
            troubled.discard(source)
            # A server's last trouble is usually just that the server was shut down.
            if not self._keeps_departed or any(stream.source == source for stream in self.streams):
                troubles.pop(source, None)
            return
        if len(troubles) >= MAX_STREAMS > len(troubled):
            del troubles[next(old for old in troubles if old not in troubled)]
        if source in troubles or len(troubles) < MAX_STREAMS:
            troubles[source] = clip(trouble.reason)
            troubled.add(source)

    def _take_departure(self, gap: Gap, step: Step) -> None:
        stream = self.streams.get(_clipped(gap.stream))
        if stream is None or stream.has_left:
            return
        if gap.missed != 0 and step.counts:
            self.losses.left_stale += 1
        self._assembler.apply(replace(gap, stream=stream.id), step)
        self._note_settled(step)
        if self._recorder is not None:
            self._recorder.add_departure(stream, step)
        stream.leave()
        self._fleet.remove(stream.id)
        if not self._keeps_departed:
            self._close(stream, step)

    def _open(self, stream_id: StreamId, step: Step) -> FollowedStream | None:
        """A new stream. If there are too many, the oldest stream that has left makes room."""
        if len(self.streams) >= MAX_STREAMS:
            departed = next((old for old in self.streams.values() if old.has_left), None)
            if departed is None:
                self.losses.too_many_streams = True
                return None
            self._close(departed, step)
        stream = FollowedStream(stream_id, self._assembler, self._evictions, self._causes)
        stream.follows_cache = self.has_spans
        self.streams[stream_id] = stream
        self._fleet.add(stream_id, stream.cache)
        return stream

    def _close(self, stream: FollowedStream, step: Step) -> None:
        del self.streams[stream.id]
        stream.close()
        step.closed += (stream,)
        self.losses.closed_streams += 1
        if stream.flaws:
            self.losses.flawed_closed_streams += 1

    def _bound_resident_blocks(self) -> None:
        self._stored_blocks = 0
        sizes = {cache: cache.num_blocks() for cache in self._fleet.caches.values()}
        if sum(sizes.values()) > self._max_blocks:
            largest = max(sizes, key=sizes.__getitem__)
            largest.forget_all(
                f"its blocks were forgotten, with over {self._max_blocks:,} resident in all"
            )


def _clipped(stream: StreamId) -> StreamId:
    return StreamId(clip(stream.source), stream.rank, clip(stream.topic))


class RecordedRun(StreamRun):
    """The run in a part of some recordings."""

    def __init__(self, excerpt: Excerpt, history: int, *, keeps_departed: bool = True) -> None:
        super().__init__(history, keeps_departed=keeps_departed)
        self.name = excerpt.name
        self.has_tokens = excerpt.has_tokens
        self._excerpt = excerpt

    def workloads(self) -> list[Workload]:
        """The requests of each model, with the model that computed most first."""
        workloads = super().workloads()
        for workload in workloads:
            workload.has_one_key = self._excerpt.has_one_key
        return workloads

    def _items(self) -> Iterable[Item]:
        return self._excerpt

    def _conclude(self) -> None:
        self.capacities = self._excerpt.capacities
        self.flaws = self._excerpt.flaws
        self.harmless_flaws = self._excerpt.harmless_flaws
        if self._coverage is not None:
            self.losses.unheard_ranks = self._coverage.unheard_ranks(self.capacities)
            missing_share = self._coverage.missing_share(self.capacities)
            self.losses.missing_share = max(missing_share, self._excerpt.unread_share)
