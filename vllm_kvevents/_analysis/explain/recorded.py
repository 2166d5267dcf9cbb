"""What a recording says of one request. `explain --json` prints these structs."""

import heapq
import math
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

from ..._cache.copies import GPU
from ..._errors import UserError
from ..._recording.excerpt import Excerpt
from ...schema import Admission, BlockHash, BlockStored
from ...updates import Batch, Snapshot, StreamId
from ..accounting.accountant import Accountant
from ..accounting.bounded import clip
from ..accounting.entries import Entry
from ..accounting.summary import incomplete, unknown_past
from ..diagnosis.diagnoser import Diagnoser
from ..diagnosis.prompts import Prompt
from ..diagnosis.reasons import Finding
from .divergence import Detokenize, Divergence, divergence_of
from .phases import CallTime, Leg, call_time
from .request_ids import CUT_SHORT, IdMatcher

MAX_MATCHES = 64
MAX_REQUEST_BLOCKS = 2_000_000


class Step(msgspec.Struct):
    """Consecutive blocks that a request came by in the same way."""

    time: float
    what: str  # reused, loaded, computed, recomputed, in_place or unlabelled
    blocks: int
    tokens: int
    cause: str | None = None
    held_by: str | None = None
    evicted_seconds: float | None = None
    load_seconds: float | None = None
    own_blocks: bool = False  # the request had these blocks before, and lost them
    inferred: bool = False  # a hit that was not reported, known from the first store's parent


class Hit(msgspec.Struct):
    """What the request did not have to compute when it was first admitted."""

    blocks: int | None
    tokens: int | None
    ended_by: str | None = None  # the cause of its first NEW block
    held_by: str | None = None
    evicted_seconds: float | None = None


class Overlap(msgspec.Struct):
    """An earlier request, and the length of the prefix that it shares."""

    request_id: str
    blocks: int
    tokens: int
    source: str
    rank: int
    time: float


class EngineRequest(msgspec.Struct):
    """One request on one engine. A client's call can make several."""

    request_id: str
    source: str
    rank: int
    topic: str
    hit: Hit
    timeline: list[Step]
    overlaps: list[Overlap]
    # None if its miss was new content, or an eviction or the routing explains it. But if
    # `undiagnosed` gives a reason, it is not known.
    divergence: Divergence | None = None
    undiagnosed: str | None = None
    admission: Admission | None = None  # its first


class RecordedRequest(msgspec.Struct, tag_field="kind", tag="recording"):
    """All that is known of the id that the user gave."""

    request_id: str
    requests: list[EngineRequest]
    incomplete: list[str]
    time: CallTime | None = None


class _Run(msgspec.Struct, gc=False):
    parent: BlockHash | None
    hashes: Sequence[BlockHash]
    block_size: int


class _Past:
    """The latest runs of blocks, to find a hit that no event of its request names."""

    def __init__(self, max_blocks: int) -> None:
        self._runs: deque[_Run] = deque()
        self._room = max_blocks

    def add(self, run: _Run) -> None:
        run.hashes = tuple(run.hashes)  # which the garbage collector need not visit again
        self._runs.append(run)
        self._room -= len(run.hashes)
        while self._room < 0:
            self._room += len(self._runs.popleft().hashes)

    def lineage(self, last: BlockHash | None) -> list[_Run]:
        """The runs that lead up to `last`, as far back as they are known."""
        found = []
        for run in reversed(self._runs):
            if last is None:
                break
            if last in run.hashes:
                hashes = run.hashes[: run.hashes.index(last) + 1]
                found.append(_Run(run.parent, hashes, run.block_size))
                last = run.parent
        return found[::-1]


class _Position(NamedTuple):
    """An event's place in a recording."""

    update: int
    event: int


class _Candidate(NamedTuple):
    """An overlap, and the number of the store that showed it."""

    overlap: Overlap
    order: int


@dataclass
class _Target:
    """An engine request that is being explained."""

    request_id: str
    stream: StreamId
    position: _Position  # of its first event
    lineage: list[_Run]
    sparse: bool
    prompt: Prompt | None
    entries: list[Entry] = field(default_factory=list)
    # For each of its blocks, the (blocks, tokens) up to that block's end.
    depths: dict[BlockHash | None, tuple[int, int]] = field(default_factory=dict)
    overlaps: dict[tuple[StreamId, str], _Candidate] = field(default_factory=dict)
    finding: Finding | None = None
    admission: Admission | None = None

    @property
    def rooted(self) -> bool:
        """Whether its blocks are known back to the prompt's start."""
        return (self.lineage[0] if self.lineage else self.entries[0]).parent is None


def explain(
    recording: Excerpt,
    request_id: str,
    *,
    top_k: int,
    history: int,
    detokenize: Detokenize | None = None,
) -> RecordedRequest:
    """Reads the recording twice: for the request's blocks, and for who had them before.

    The result has text from prompts only if `detokenize` is given.
    """
    accountant = Accountant(history)
    targets, flaws = _find(recording, accountant, request_id)
    flaws = [*recording.flaws, *incomplete(accountant), *unknown_past(accountant), *flaws]
    if not targets:
        raise UserError(
            f"no event in {recording.name} names the request {request_id!r}. A request leaves "
            "none if its engine lacks the plugin, or if it stored no full block and its reuse "
            "was not reported (KVEVENTS_REPORT_REUSE=hashes reports it)"
            + (f". The recording is incomplete: {flaws[0]!r}" if flaws else "")
        )
    for target in targets:
        _measure(target)
        if not target.rooted:
            flaws.append(
                f"{target.request_id}: the start of its prefix is not known, so overlaps count "
                "from the first block that is"
            )
    _find_overlaps(recording, targets, top_k)
    requests = [
        EngineRequest(
            target.request_id,
            *target.stream,
            _hit(target),
            _timeline(target),
            [best.overlap for best in heapq.nlargest(top_k, target.overlaps.values(), _rank)],
            _divergence(target, detokenize),
            _why_undiagnosed(target, has_tokens=recording.has_tokens),
            target.admission,
        )
        for target in targets
    ]
    return RecordedRequest(request_id, requests, flaws, call_time(list(map(_leg, targets))))


def _divergence(target: _Target, detokenize: Detokenize | None) -> Divergence | None:
    if target.prompt is None or target.finding is None:
        return None
    return divergence_of(target.prompt, target.finding, detokenize)


def _why_undiagnosed(target: _Target, *, has_tokens: bool) -> str | None:
    if target.finding is not None:
        return None
    if target.prompt is None:
        return "the recording does not show how its prompt starts"
    if not target.prompt.is_diagnosed:
        return "the recording does not show its whole prompt"
    if not has_tokens and target.prompt.cold_tokens:
        return (
            "the recording has no tokens. With `record --tokens`, this would name the earlier "
            "request that it is most like, the first token that differs, and why"
        )
    return None


def _leg(target: _Target) -> Leg:
    prompt_tokens = target.admission.prompt_tokens if target.admission else 0
    prompt_done_at = target.entries[0].time
    for entry in target.entries:
        _, tokens = target.depths[entry.hashes[-1]]
        if tokens > prompt_tokens:
            break
        prompt_done_at = entry.time
    return Leg(target.request_id, target.stream, target.admission, prompt_done_at, target.entries)


def _find(
    recording: Excerpt, accountant: Accountant, wanted: str
) -> tuple[list[_Target], list[str]]:
    """The engine requests whose ids are closest to `wanted`, and why some may be missing."""
    matcher = IdMatcher(wanted)
    past = _Past(accountant.history)
    targets: dict[tuple[StreamId, str], _Target] = {}
    findings: dict[Prompt, Finding | None] = {}  # those of one batch
    diagnoser = Diagnoser(
        accountant.accounts,
        accountant.history,
        has_tokens=recording.has_tokens,
        found=findings.__setitem__,
    )
    closest = CUT_SHORT
    room = MAX_REQUEST_BLOCKS
    left_out = False
    for number, (update, counts, _) in enumerate(recording):
        entries = accountant.apply(update, counts)
        diagnoser.add(entries, counts)
        if isinstance(update, Snapshot):
            for run in _counted_runs(update, accountant):
                past.add(run)
        for entry in (entry for entry in entries if entry.counted):
            name = entry.request_id or ""
            distance = matcher.distance(name) if name and counts else None
            if distance is not None and distance < closest:
                closest = distance
                targets = {}
                room = MAX_REQUEST_BLOCKS
                left_out = False
            if distance == closest and isinstance(update, Batch):
                key = entry.stream, name
                room -= len(entry.hashes)
                if room < 0 or (key not in targets and len(targets) >= MAX_MATCHES):
                    left_out = True
                elif key in targets:
                    targets[key].entries.append(entry)
                else:
                    group = accountant.accounts[entry.stream].counted_group
                    sparse = group is not None and group.sparse
                    position = _Position(number, _first_event(update, name))
                    lineage = past.lineage(entry.parent)
                    prompt = diagnoser.prompt_of(entry.stream, name)
                    target = _Target(name, entry.stream, position, lineage, sparse, prompt, [entry])
                    target.admission = diagnoser.admission_of(entry.stream, name)
                    targets[key] = target
            entry.store = None
            past.add(_Run(entry.parent, entry.hashes, entry.block_size))
        if findings:
            for target in targets.values():
                if target.prompt in findings:
                    target.finding = findings[target.prompt]
            findings.clear()
    flaws = []
    if left_out:
        flaws.append(
            f"only the first {MAX_MATCHES} matching requests and {MAX_REQUEST_BLOCKS:,} blocks "
            "are shown. Give the engine's own id"
        )
    if targets and closest == CUT_SHORT:
        flaws.append("the engine cut the id short, so others that start alike match too")
    return list(targets.values()), flaws


def _counted_runs(snapshot: Snapshot, accountant: Accountant) -> Iterator[_Run]:
    account = accountant.accounts.get(snapshot.stream)
    if account is None or account.counted_group is None or snapshot.carried:
        return
    counted = (account.counted_group.medium, account.counted_group.group)
    for batch in snapshot.batches:
        for event in batch.events:
            if not isinstance(event, BlockStored):
                continue
            if (event.medium or GPU, event.group_idx or 0) == counted:
                yield _Run(event.parent_block_hash, event.block_hashes, event.block_size)


def _first_event(update: Batch, request_id: str) -> int:
    return next(
        index
        for index, event in enumerate(update.batch.events)
        if isinstance(event, BlockStored) and clip(event.request_id or "") == request_id
    )


def _measure(target: _Target) -> None:
    """Fill in `target.depths`."""
    depths = target.depths
    reached = (0, 0)
    runs = [*target.lineage, *(_Run(e.parent, e.hashes, e.block_size) for e in target.entries)]
    for run in runs:
        blocks, tokens = (0, 0) if run.parent is None else depths.get(run.parent, reached)
        for count, block_hash in enumerate(run.hashes, 1):
            reached = depths.setdefault(
                block_hash, (blocks + count, tokens + count * run.block_size)
            )


def _hit(target: _Target) -> Hit:
    blocks, tokens = target.depths.get(target.entries[0].parent, (0, 0))
    first_new = None
    for entry in target.entries:
        if entry.origin not in ("reused", "loaded"):
            first_new = entry if entry.origin == "new" else None
            break
        blocks, tokens = target.depths[entry.hashes[-1]]
    hit = Hit(blocks, tokens) if target.rooted and not target.sparse else Hit(None, None)
    if first_new is not None:
        hit.ended_by = first_new.cause
        hit.held_by = first_new.held_by
        hit.evicted_seconds = first_new.evicted_seconds
    return hit


def _timeline(target: _Target) -> list[Step]:
    steps: list[Step] = []
    first = target.entries[0]
    if target.lineage and target.rooted and not target.sparse:
        steps.append(Step(first.time, "reused", *target.depths[first.parent], inferred=True))
    had = {block_hash for run in target.lineage for block_hash in run.hashes}
    for entry in target.entries:
        what = entry.origin
        if what == "new":
            what = "recomputed" if entry.recomputed else "computed"
        seconds = entry.load_seconds
        step = Step(
            entry.time,
            what,
            len(entry.hashes),
            entry.tokens,
            entry.cause,
            entry.held_by,
            entry.evicted_seconds,
            seconds if seconds is not None and 0 <= seconds < math.inf else None,
            own_blocks=what != "in_place" and entry.hashes[0] in had and entry.tokens > 0,
        )
        had.update(entry.hashes)
        if steps and _kind(steps[-1]) == _kind(step):
            steps[-1].blocks += step.blocks
            steps[-1].tokens += step.tokens
        else:
            steps.append(step)
    return steps


def _kind(step: Step) -> tuple[object, ...]:
    return step.what, step.cause, step.held_by, step.load_seconds, step.own_blocks, step.inferred


def _find_overlaps(recording: Excerpt, targets: list[_Target], top_k: int) -> None:
    """Hashes are chained, so the deepest block that an event names tells the whole overlap."""
    last = max(target.position.update for target in targets)
    order = 0
    for number, (update, _, _) in zip(range(last + 1), recording, strict=False):
        if not isinstance(update, Batch):
            continue
        for index, event in enumerate(update.batch.events):
            if not isinstance(event, BlockStored) or not event.request_id:
                continue
            order += 1
            for target in targets:
                if (number, index) < target.position:
                    _note_overlap(target, update, event, order)
                    if len(target.overlaps) > 2 * top_k + 1024:
                        best = heapq.nlargest(top_k, target.overlaps.items(), lambda i: _rank(i[1]))
                        target.overlaps = dict(best)


def _note_overlap(target: _Target, update: Batch, event: BlockStored, order: int) -> None:
    depths = target.depths
    shared = depths.keys() & {event.parent_block_hash, *event.block_hashes}
    if not shared:
        return
    blocks, tokens = max(depths[block_hash] for block_hash in shared)
    stream = update.stream
    name = clip(event.request_id or "")
    known = target.overlaps.get((stream, name))
    if known is None or tokens > known.overlap.tokens:
        overlap = Overlap(name, blocks, tokens, clip(stream.source), stream.rank, update.batch.ts)
        target.overlaps[stream, name] = _Candidate(overlap, order)


def _rank(candidate: _Candidate) -> tuple[int, int]:
    """Longest first, and then latest first."""
    return candidate.overlap.tokens, candidate.order
