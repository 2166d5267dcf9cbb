"""Counts each app's prompt, hit and repeated tokens, for a run that never ends.

Repeated tokens are computed prompt tokens whose text an earlier prompt or reply of the same model
and adapter had, at any position. Tokens are held while their request runs, and then in a short
queue. After that, only digests of their passages remain, in a table of a fixed size.
"""

import zlib
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._requests.request import Request
from .._requests.run import Step
from .._requests.token_text import as_text
from ..schema import BlockHash, BlockStored
from .diagnosis.passages import LEAST_RUN, PASSAGE_TOKENS, JoinedTexts, PassageTable, Positions

MAX_APPS = 200
OTHER = "(other)"

_TOKENS_PER_BLOCK = 16  # of a run's history
_MAX_REMEMBERED_TOKENS = 1_000_000_000
_MAX_HELD_REPLY_TOKENS = 1024
_MAX_QUEUED_TOKENS = 32_768  # numpy costs much for each call, so short texts go through together
_MEDIA_SHIFTS = 1 << 19  # a shifted token is still a character


class AppLabels(NamedTuple):
    """The requests of one model that have one tag. A name that is missing is empty."""

    model: str
    tag: str


@dataclass(slots=True)
class AppCount:
    """The sums of an app's requests. `repeated_tokens` is None until a request shows its tokens."""

    prompt_tokens: int = 0
    hit_tokens: int = 0
    repeated_tokens: int | None = None


@dataclass(slots=True)
class _HeldText:
    """The tokens of a running request that are not yet in the table.

    Attributes:
        start: the position in the request of the first token in `parts`.
        end: the position after the last token in `parts`.
        last_hash: the hash of the block that ends at `end`.
        parts: the tokens, as text.
        is_measured: the prompt has been handed in, and the rest is the reply.
    """

    start: int
    end: int
    last_hash: BlockHash | None
    parts: list[str] = field(default_factory=list)
    is_measured: bool = False


class _QueuedText(NamedTuple):
    """A text that waits to be digested.

    Attributes:
        text: the tokens.
        scope: only texts of one scope can repeat each other.
        sums: the sums to add the repeated tokens to, if the text has a prompt that counts.
        computed_start: where in `text` the computed part of the prompt starts.
        computed_end: where that part ends.
    """

    text: str
    scope: int
    sums: AppCount | None
    computed_start: int
    computed_end: int


class AppCounts:
    """Takes each step of a run, and keeps sums that never fall. Not thread-safe.

    The first `MAX_APPS` apps have sums of their own. All further apps share those of `OTHER`.

    Args:
        history: for about how many blocks of computed text to keep digests.
        has_tokens: False if some of the input lacks tokens. Repeated tokens are then unknown.
    """

    def __init__(self, history: int, *, has_tokens: bool) -> None:
        self._has_tokens = has_tokens
        self._table = PassageTable(min(history * _TOKENS_PER_BLOCK, _MAX_REMEMBERED_TOKENS))
        self._counts: dict[AppLabels, AppCount] = {}
        self._held: dict[Request, _HeldText] = {}
        self._queue: list[_QueuedText] = []
        self._queued_tokens = 0

    def add(self, step: Step) -> None:
        """Count a step."""
        for request in step.settled:
            if _is_counted(request):
                count = self._count_of(request)
                count.prompt_tokens += request.prompt_tokens
                count.hit_tokens += request.hit_tokens or 0
        if self._has_tokens:
            for request, store in step.stores:
                self._add_store(request, store)
        for request in step.finished:
            held = self._held.pop(request, None)
            if held is not None and held.end - held.start >= PASSAGE_TOKENS:
                self._hand_in(request, held)

    def counts(self) -> dict[AppLabels, AppCount]:
        """A copy of each app's sums."""
        self._digest_queue()
        return {app: replace(count) for app, count in self._counts.items()}

    def _count_of(self, request: Request) -> AppCount:
        app = AppLabels(request.model or "", request.tag or "")
        if app not in self._counts and len(self._counts) >= MAX_APPS:
            app = AppLabels(OTHER, OTHER)
        if app not in self._counts:
            self._counts[app] = AppCount()
        return self._counts[app]

    def _add_store(self, request: Request, store: BlockStored) -> None:
        if not _shows_computed_text(request, store):
            return
        size, hashes = store.block_size, store.block_hashes
        held = self._held.get(request)
        if held is None:
            start = (request.hit_tokens or 0) // size * size
            held = self._held[request] = _HeldText(start, start, store.parent_block_hash)
        text = _text_of(store)
        if store.parent_block_hash != held.last_hash:
            # After a preemption, a request stores blocks again that it has shown before.
            if held.last_hash is None or held.last_hash not in hashes:
                return
            text = text[(hashes.index(held.last_hash) + 1) * size :]
        held.parts.append(text)
        held.end += len(text)
        held.last_hash = hashes[-1]
        # A prompt is looked up whole, so that its later chunks do not match its earlier chunks.
        due = held.start + _MAX_HELD_REPLY_TOKENS if held.is_measured else request.prompt_tokens
        if held.end >= due:
            self._hand_in(request, held)

    def _hand_in(self, request: Request, held: _HeldText) -> None:
        """Queue the held text for the table."""
        text = "".join(held.parts)
        count = self._count_of(request) if not held.is_measured and _is_counted(request) else None
        start = min(max((request.hit_tokens or 0) - held.start, 0), len(text))
        end = min(max(request.prompt_tokens - held.start, start), len(text))
        scope = _checksum((request.model, request.adapter))
        self._queue.append(_QueuedText(text, scope, count, start, end))
        self._queued_tokens += len(text)
        if self._queued_tokens >= _MAX_QUEUED_TOKENS:
            self._digest_queue()
        held.is_measured = True
        start_of_next_passage = text[1 - PASSAGE_TOKENS :]
        held.parts = [start_of_next_passage]
        held.start = held.end - len(start_of_next_passage)

    def _digest_queue(self) -> None:
        """Put the queued texts into the table, and count the parts of prompts that were there."""
        if not self._queue:
            return
        texts, scopes, counts, computed_starts, computed_ends = zip(*self._queue, strict=True)
        self._queue, self._queued_tokens = [], 0
        joined = JoinedTexts(texts, scopes)
        was_seen = self._table.exchange(joined.kept, first_place=1) > 0
        starts, ends, texts_of_runs = _repeated_runs(joined, was_seen)
        computed = joined.borders[:-1] + np.array([computed_starts, computed_ends])
        least, most = computed[:, texts_of_runs]
        lengths = np.clip(ends, least, most) - np.clip(starts, least, most)
        tokens_by_text = np.bincount(texts_of_runs, lengths, len(texts)).astype(int)
        for count, repeated in zip(counts, tokens_by_text.tolist(), strict=True):
            if count is not None:
                count.repeated_tokens = (count.repeated_tokens or 0) + repeated


def _is_counted(request: Request) -> bool:
    """Whether the request has a part in the hit rate. A call's decode half computes no prompt."""
    knows_hit = request.admission is not None and request.admission.hit_tokens is not None
    return knows_hit and request.counts and request.reads_cache and not request.decodes


def _shows_computed_text(request: Request, store: BlockStored) -> bool:
    """An engine that stores only some of its blocks shows too little text for a measure."""
    if request.engine is None or request.engine.is_sparse:
        return False
    is_computed = store.origin == "NEW" or store.promotion == "IN_PLACE"
    return is_computed and len(store.token_ids) == len(store.block_hashes) * store.block_size


def _text_of(store: BlockStored) -> str:
    """All images have the same placeholders, so each image shifts the tokens of its blocks."""
    if not store.extra_keys or not any(store.extra_keys):
        return as_text(store.token_ids)
    size = store.block_size
    tokens = list(store.token_ids)
    for start, keys in zip(range(0, len(tokens), size), store.extra_keys, strict=False):
        # A key that is text is an adapter or a salt. An image's key is its digest and its offset.
        media = [key for key in keys or () if not isinstance(key, str)]
        if media:
            names = [key[:1] if isinstance(key, list | tuple) else key for key in media]
            shift = _checksum(names) % _MEDIA_SHIFTS
            tokens[start : start + size] = [token + shift for token in tokens[start : start + size]]
    return as_text(tokens)


def _checksum(names: object) -> int:
    return zlib.crc32(ascii(names).encode())


def _repeated_runs(
    joined: JoinedTexts, was_seen: NDArray[np.bool_]
) -> tuple[Positions, Positions, Positions]:
    """Estimate the long enough runs of seen passages: their starts, their ends and their texts.

    The table keeps only some passages. Each other passage is taken to be like the nearest kept
    passage of its text.

    Args:
        joined: the texts.
        was_seen: for each kept passage, whether the table had the passage.
    """
    kept_starts, _, texts = joined.kept
    # Index i of these arrays is about the gap before passage i.
    is_within_text = np.concatenate(([False], texts[:-1] == texts[1:], [False]))
    is_within_run = is_within_text & np.concatenate(
        ([False], was_seen[:-1] & was_seen[1:], [False])
    )
    midpoints = np.concatenate(([0], (kept_starts[:-1] + kept_starts[1:] + 1) // 2, [0]))

    gaps_before = np.flatnonzero(was_seen & ~is_within_run[:-1])
    gaps_after = np.flatnonzero(was_seen & ~is_within_run[1:]) + 1
    texts = texts[gaps_before]
    starts = np.where(is_within_text[gaps_before], midpoints[gaps_before], joined.borders[texts])
    ends = midpoints[gaps_after] + PASSAGE_TOKENS - 1
    ends = np.where(is_within_text[gaps_after], ends, joined.borders[texts + 1])

    is_long = ends - starts >= LEAST_RUN
    starts, ends = starts[is_long], ends[is_long]
    ends[:-1] = np.minimum(ends[:-1], starts[1:])
    return starts, ends, texts[is_long]
