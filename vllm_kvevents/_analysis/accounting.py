"""Adds a run's spans and requests up: by origin and cause, by stream, by group and over time."""

import heapq
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

import msgspec

from .._requests.bounded import Latest
from .._requests.engine import MediumGroup
from .._requests.request import Request
from .._requests.run import CAUSES, Span, Step, Stream
from ..schema import Admission, BlockHash
from ..updates import StreamId

GROUPINGS = ("session", "tag", "model", "adapter", "server")
MAX_GROUPS = 1_000_000
AGE_BOUNDS = (1, 10, 60, 300, 1800, 3600, 21600)  # seconds
_MAX_INTERVALS = 120
_KEPT_PREFIXES = 20_000

Sums = defaultdict[str, int]  # a `Counter` takes three times as long to add to


def _no_sums() -> Sums:
    return defaultdict(int)


def _add_up(sums: Sums, more: Sums) -> None:
    for name, amount in more.items():
        sums[name] += amount


@dataclass(slots=True)
class Tally:
    """The sums of spans.

    Attributes:
        blocks: the blocks by origin. New blocks are also there by cause.
        tokens: the same for tokens.
        ages: the evicted blocks by the first of `AGE_BOUNDS` that covers their age, and then the
            older ones.
        age_sum: the ages of all evicted blocks together, in seconds.
    """

    blocks: Sums = field(default_factory=_no_sums)
    tokens: Sums = field(default_factory=_no_sums)
    ages: list[int] = field(default_factory=lambda: [0] * (len(AGE_BOUNDS) + 1))
    age_sum: float = 0.0

    def add(self, span: Span) -> None:
        """Count a span."""
        blocks = span.blocks
        self.blocks[span.origin] += blocks
        self.tokens[span.origin] += span.tokens
        if span.cause is not None:
            self.blocks[span.cause] += blocks
            self.tokens[span.cause] += span.tokens
        if span.evicted_seconds is not None:
            self.ages[bisect_left(AGE_BOUNDS, span.evicted_seconds)] += blocks
            self.age_sum += span.evicted_seconds * blocks

    def merge(self, other: "Tally") -> None:
        """Add another tally's figures to these."""
        _add_up(self.blocks, other.blocks)
        _add_up(self.tokens, other.tokens)
        self.ages = [ours + theirs for ours, theirs in zip(self.ages, other.ages, strict=True)]
        self.age_sum += other.age_sum


class Prompts(msgspec.Struct, gc=False):
    """The sums of requests, which vLLM's own hit rate counts. None stands for "unknown".

    Attributes:
        tokens: prompt tokens at first admission, as in vLLM's `prefix_cache_queries`. A request
            that does not read the cache is left out.
        hit_tokens: the prompt tokens that were reused or loaded.
        readmissions: how often a request came back after a preemption.
        readmitted_tokens: the tokens that preempted requests needed again.
        readmitted_hit_tokens: the part of those tokens that was still cached. The rest is the cost
            of preemption.
        requests: how many requests were admitted.
        handed_over_tokens: the part of `hit_tokens` that a decode server loaded from the same
            call's prefill server.
        decode_tokens: the part of `tokens` that belongs to the decode halves of calls.
        decode_hit_tokens: the part of `hit_tokens` that belongs to those halves.
    """

    tokens: int | None = 0
    hit_tokens: int | None = 0
    readmissions: int | None = 0
    readmitted_tokens: int | None = 0
    readmitted_hit_tokens: int | None = 0
    requests: int | None = 0
    handed_over_tokens: int | None = 0
    decode_tokens: int | None = 0
    decode_hit_tokens: int | None = 0

    def hit_rate_terms(self) -> tuple[int, int] | None:
        """The hit tokens and the prompt tokens of the headline, which counts each prompt once.

        A decode server computes no prompt, so it counts only if no other server does.
        """
        if self.tokens is None or self.hit_tokens is None:
            return None
        if self.tokens == self.decode_tokens:
            return self.hit_tokens - (self.handed_over_tokens or 0), self.tokens
        hit_tokens = self.hit_tokens - (self.decode_hit_tokens or 0)
        return hit_tokens, self.tokens - (self.decode_tokens or 0)

    def add(self, request: Request) -> None:
        """Count a request whose hit is settled."""
        tokens = hit_tokens = None
        if request.admission is not None:
            tokens = request.prompt_tokens if request.reads_cache else 0
            hit_tokens = None if request.admission.hit_tokens is None else request.hit_tokens
        self.requests = _plus(self.requests, 1)
        self.tokens = _plus(self.tokens, tokens)
        self.hit_tokens = _plus(self.hit_tokens, hit_tokens if request.reads_cache else 0)
        if request.decodes:
            self.handed_over_tokens = _plus(self.handed_over_tokens, request.loaded_tokens)
            self.decode_tokens = _plus(self.decode_tokens, tokens)
            self.decode_hit_tokens = _plus(self.decode_hit_tokens, hit_tokens)

    def add_admission(self, admission: Admission) -> None:
        """Count what an admission tells besides its request's first hit."""
        self.tokens = _plus(self.tokens, admission.unstored_prompt_tokens)
        if admission.readmitted:
            self.readmissions = _plus(self.readmissions, 1)
            self.readmitted_tokens = _plus(self.readmitted_tokens, admission.prompt_tokens)
            self.readmitted_hit_tokens = _plus(self.readmitted_hit_tokens, admission.hit_tokens)


def unknown_prompts() -> Prompts:
    """The sums for an engine that does not send its admissions."""
    return Prompts(**dict.fromkeys(Prompts.__struct_fields__))


def total_of(parts: Iterable[Prompts]) -> Prompts:
    """The sum of the parts. A figure is unknown if it is for any part, or if there is no part."""
    columns = list(zip(*map(msgspec.structs.astuple, parts), strict=True))
    if not columns:
        return unknown_prompts()
    return Prompts(*(None if None in column else sum(column) for column in columns))


def _plus(total: int | None, more: int | None) -> int | None:
    return None if total is None or more is None else total + more


class Group(Prompts):
    """The sums of the requests that share a `key`. The key is None for requests that have none."""

    key: str | None = None


class Groups:
    """Adds requests up by one of `GROUPINGS`.

    Attributes:
        left_out: the requests that are in no group, because there are too many groups.
    """

    def __init__(self, by: str) -> None:
        self.left_out = 0
        self._by = by
        self._groups: dict[str | None, Group] = {}

    def add(self, step: Step) -> None:
        """Count the step's readmissions and settled hits."""
        for admission, request in step.admissions:
            if admission.readmitted and step.counts and request is not None and request.counts:
                group = self._group_of(request)
                if group is not None:
                    group.add_admission(admission)
        for request in step.settled:
            if not request.counts:
                continue
            group = self._group_of(request)
            if group is None:
                self.left_out += 1
            else:
                group.add(request)

    def ranked(self) -> list[Group]:
        """A copy of each group. The group that computed the most prompt tokens comes first."""
        groups = map(msgspec.structs.replace, self._groups.values())
        return sorted(groups, key=lambda group: (group.hit_tokens or 0) - (group.tokens or 0))

    def _group_of(self, request: Request) -> Group | None:
        key = getattr(request, self._by)
        if key not in self._groups and len(self._groups) < MAX_GROUPS:
            self._groups[key] = Group(key=key)
        return self._groups.get(key)


class Timeline:
    """Tokens in intervals of `seconds`. The intervals double whenever they get too many."""

    def __init__(self) -> None:
        self.seconds = 0.125
        self._tokens: defaultdict[int, Sums] = defaultdict(_no_sums)
        self._cold_kinds: dict[str, None] = {}

    def add(self, span: Span) -> None:
        """Count a span in the interval of its time."""
        sums = self._sums_at(span.time)
        sums[span.origin] += span.tokens
        if span.cause is not None:
            sums[span.cause] += span.tokens

    def add_request(self, request: Request) -> None:
        """Count a settled request's prompt and hit in the interval of its admission."""
        if not request.reads_cache:
            return
        sums = self._sums_at(request.seen_at)
        if request.decodes:
            sums["decode_prompt"] += request.prompt_tokens
            sums["decode_hit"] += request.reused_tokens
        else:
            sums["prompt"] += request.prompt_tokens
            sums["hit"] += request.hit_tokens or 0

    def hit_rate_terms(self) -> list[tuple[float, int, int]]:
        """The start, the hit tokens and the prompt tokens of every interval.

        As in the headline, decode servers count only if no other server does.
        """
        intervals = self.intervals()
        half = "" if any(sums["prompt"] for _, sums in intervals) else "decode_"
        return [(start, sums[f"{half}hit"], sums[f"{half}prompt"]) for start, sums in intervals]

    def name_cold(self, time: float, kind: str, tokens: int) -> None:
        """This many of the cold tokens from `time` on are of one of the diagnosis's kinds."""
        self._cold_kinds[kind] = None
        self._sums_at(time)[kind] += tokens

    def intervals(self, rest: str = "unexplained") -> list[tuple[float, Sums]]:
        """The start and the tokens of every interval, the idle ones too.

        The tokens are by origin, by cause and by kind. Cold tokens of no kind are under `rest`.
        """
        intervals = []
        waiting = _no_sums()  # named at a prompt's admission, and computed in a later interval
        for index in range(min(self._tokens, default=0), max(self._tokens, default=-1) + 1):
            sums = self._tokens.get(index, _no_sums()).copy()
            unnamed = sums["cold"]
            for kind in self._cold_kinds:
                waiting[kind] += sums[kind]
                sums[kind] = min(waiting[kind], unnamed)
                waiting[kind] -= sums[kind]
                unnamed -= sums[kind]
            sums[rest] = unnamed
            intervals.append((index * self.seconds, sums))
        return intervals

    def _sums_at(self, time: float) -> Sums:
        index = int(time // self.seconds)
        if index in self._tokens:
            return self._tokens[index]
        self._tokens[index] = _no_sums()
        while max(self._tokens) - min(self._tokens) >= _MAX_INTERVALS:
            self.seconds *= 2
            finer, self._tokens = self._tokens, defaultdict(_no_sums)
            for index, tokens in finer.items():
                _add_up(self._tokens[index // 2], tokens)
        return self._tokens[int(time // self.seconds)]


@dataclass(slots=True)
class Prefix:
    """All recomputation that starts at `first_block`. `request_id` names the latest request."""

    first_block: BlockHash
    times: int = 0
    blocks: int = 0
    tokens: int = 0
    request_id: str | None = None
    tokens_by_cause: list[int] = field(default_factory=lambda: [0] * len(CAUSES))

    @property
    def main_cause(self) -> str:
        """The cause with the most tokens."""
        return CAUSES[self.tokens_by_cause.index(max(self.tokens_by_cause))]


class Prefixes:
    """Adds recomputation up by prefix, for at least the `kept` costliest prefixes.

    Attributes:
        was_pruned: a prefix may have been recomputed more often than its figures show.
    """

    def __init__(self, kept: int = _KEPT_PREFIXES) -> None:
        self.kept = kept
        self.was_pruned = False
        self._prefixes: dict[BlockHash, Prefix] = {}
        # For each recent request, the first and the last of its latest recomputed blocks in a row.
        self._so_far: Latest[tuple[StreamId, str | None], tuple[BlockHash, BlockHash]] = Latest()

    def add(self, span: Span) -> None:
        """Count a span of recomputed blocks. A prefix goes on over causes and prefill chunks."""
        request = span.stream, span.request_id
        so_far = self._so_far.get(request)
        if so_far is not None and so_far[1] == span.parent and so_far[0] in self._prefixes:
            first = so_far[0]
        else:
            first = span.hashes[0]
            if first not in self._prefixes:
                self._make_room()
                self._prefixes[first] = Prefix(first)
            self._prefixes[first].times += 1
        self._so_far.put(request, (first, span.hashes[-1]))
        prefix = self._prefixes[first]
        prefix.blocks += span.blocks
        prefix.tokens += span.tokens
        prefix.tokens_by_cause[CAUSES.index(span.cause)] += span.tokens
        prefix.request_id = span.request_id

    def top(self, count: int) -> list[Prefix]:
        """The prefixes with the most recomputed tokens, costliest first."""
        return heapq.nlargest(count, self._prefixes.values(), key=lambda prefix: prefix.tokens)

    def _make_room(self) -> None:
        if len(self._prefixes) >= 2 * self.kept:
            self._prefixes = {prefix.first_block: prefix for prefix in self.top(self.kept)}
            self.was_pruned = True


class BeforeStart(msgspec.Struct):
    """What engines replayed from before the recording began, and how much of it is in the sums."""

    batches: int = 0
    tokens: int = 0
    counted_tokens: int = 0

    def add(self, step: Step) -> None:
        """Count a step that predates the recording."""
        tokens = sum(span.tokens for span in step.spans if span.counted)
        self.batches += 1
        self.tokens += tokens
        if step.counts:
            self.counted_tokens += tokens


@dataclass(slots=True)
class Account:
    """The sums of one stream.

    Attributes:
        tally: the spans of the medium and group that stand for the engine.
        tiers: the spans of each medium and group.
        prompts: the requests.
    """

    tally: Tally = field(default_factory=Tally)
    tiers: defaultdict[MediumGroup, Tally] = field(default_factory=lambda: defaultdict(Tally))
    prompts: Prompts = field(default_factory=Prompts)


@dataclass
class Departed:
    """The sums of the streams that the run no longer lists, so that no total ever goes back."""

    streams: int = 0
    gaps: int = 0
    restarts: int = 0
    tally: Tally = field(default_factory=Tally)
    prompts: Prompts = field(default_factory=Prompts)
    reports_reuse: bool = True
    times: list[float] = field(default_factory=list)  # the earliest and the latest of any batch


class Accounts:
    """Takes each step of a run, and keeps the sums. Not thread-safe.

    Args:
        by: the groupings to add the requests up by.
        with_prefixes: whether to find the most recomputed prefixes.
        timeline: is given the tokens that count.
    """

    def __init__(
        self,
        *,
        by: Iterable[str] = (),
        with_prefixes: bool = False,
        timeline: Timeline | None = None,
    ) -> None:
        self.groups = {grouping: Groups(grouping) for grouping in by}
        self.prefixes = Prefixes() if with_prefixes else None
        self.before_start = BeforeStart()
        self.departed = Departed()
        self._timeline = timeline
        self._accounts: defaultdict[StreamId, Account] = defaultdict(Account)

    def add(self, step: Step) -> None:
        """Count a step."""
        if step.settled or step.admissions:
            self._add_requests(step)
        if step.spans and step.counts:
            self._add_spans(step.spans)
        if step.predates:
            self.before_start.add(step)
        for stream in step.closed:
            self._close(stream)

    def of(self, stream: Stream) -> Account:
        """The sums of a stream."""
        return self._accounts[stream.id]

    def prompts_of(self, stream: Stream) -> Prompts:
        """A copy of the sums of a stream's requests, which are unknown without admissions."""
        if stream.gives_prompt_lengths:
            return msgspec.structs.replace(self.of(stream).prompts)
        return unknown_prompts()

    def total_tally(self) -> Tally:
        """The spans of all streams, the departed ones included."""
        total = Tally()
        total.merge(self.departed.tally)
        for _, account in sorted(self._accounts.items()):
            total.merge(account.tally)
        return total

    def total_prompts(self, streams: Iterable[Stream]) -> Prompts:
        """The requests of the run's streams, and of the departed streams."""
        parts = [self.prompts_of(stream) for stream in streams]
        if self.departed.streams:
            parts.append(self.departed.prompts)
        return total_of(parts)

    def period(self, streams: Iterable[Stream]) -> tuple[float | None, float | None]:
        """The times of the earliest and the latest batch that count."""
        ends = (time for stream in streams for time in (stream.start, stream.end))
        times = [time for time in ends if time is not None] + self.departed.times
        return min(times, default=None), max(times, default=None)

    def _add_requests(self, step: Step) -> None:
        for request in step.settled:
            if request.counts and request.admission is not None:
                self._accounts[request.stream].prompts.add(request)
                if self._timeline is not None:
                    self._timeline.add_request(request)
        if step.counts and step.engine is not None:
            for admission, _ in step.admissions:
                if admission.readmitted or admission.unstored_prompt_tokens:
                    self._accounts[step.engine.stream].prompts.add_admission(admission)
        for groups in self.groups.values():
            groups.add(step)

    def _add_spans(self, spans: list[Span]) -> None:
        account = self._accounts[spans[0].stream]
        for span in spans:
            account.tiers[span.medium, span.group].add(span)
            if not span.counted:
                continue
            account.tally.add(span)
            if self._timeline is not None:
                self._timeline.add(span)
            if self.prefixes is not None and span.cause is not None and span.cause != "cold":
                self.prefixes.add(span)

    def _close(self, stream: Stream) -> None:
        departed = self.departed
        departed.streams += 1
        departed.gaps += stream.gaps
        departed.restarts += stream.restarts
        departed.tally.merge(self.of(stream).tally)
        departed.prompts = total_of([departed.prompts, self.prompts_of(stream)])
        departed.reports_reuse &= stream.reports_reuse
        if stream.start is not None and stream.end is not None:
            times = [stream.start, stream.end, *departed.times]
            departed.times = [min(times), max(times)]
        del self._accounts[stream.id]
