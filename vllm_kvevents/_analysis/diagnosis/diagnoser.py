"""Follows each request through its stores, and diagnoses it once its prompt is whole."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from itertools import count

from ..._cache.layout import Layout
from ...schema import Admission
from ...updates import StreamId
from ..accounting.bounded import RequestNotes
from ..accounting.entries import Entry
from ..accounting.stream_account import StreamAccount
from .history import History
from .prompts import Prompt
from .reasons import Finding, diagnose

# The memory for earlier prompts follows `--history`, which counts blocks.
_BYTES_PER_BLOCK_OF_HISTORY = 200
_MIN_HISTORY_BYTES = 1 << 20

_Key = tuple[StreamId, str]


class Diagnoser:
    """Not thread-safe.

    Args:
        accounts: the accountant's, for each engine's layout.
        history: how many blocks to remember.
        has_tokens: whether the stores have their tokens.
        found: is told of each diagnosis, or None where nothing is wrong with the prompt.

    Attributes:
        cold: the cold tokens that are `generated`, `evicted_elsewhere` or lost for a reason.
        undiagnosed: how many requests began with blocks that the recording does not show.
    """

    def __init__(
        self,
        accounts: Mapping[StreamId, StreamAccount],
        history: int,
        *,
        has_tokens: bool,
        found: Callable[[Prompt, Finding | None], None],
    ) -> None:
        self.has_tokens = has_tokens
        self.history = History(max(_BYTES_PER_BLOCK_OF_HISTORY * history, _MIN_HISTORY_BYTES))
        self.cold: Counter[str] = Counter()
        self.undiagnosed = 0
        self._accounts = accounts
        self._found = found
        self._counts = True
        self._generation = 0
        self._numbers = count()
        self._prompts: RequestNotes[_Key, Prompt | None] = RequestNotes()  # None: not followed
        self._admissions: RequestNotes[_Key, Admission] = RequestNotes()  # the first of each

    def prompt_of(self, stream: StreamId, request_id: str) -> Prompt | None:
        """A request that is being followed."""
        return self._prompts.get((stream, request_id))

    def admission_of(self, stream: StreamId, request_id: str) -> Admission | None:
        """The first admission of a request that has just stored something."""
        return self._admissions.get((stream, request_id))

    def add(self, entries: Sequence[Entry], counts: bool = True) -> None:
        """Take the entries of one batch. Unless it `counts`, they are only remembered."""
        self._counts = counts
        unsure: dict[Prompt, None] = {}
        for entry in entries:
            if entry.request_id is None:
                continue
            key = (entry.stream, entry.request_id)
            admission = entry.admission
            if admission is not None and not admission.readmitted and not entry.offset:
                self._prompts.pop(key, None)  # a client may use an id again
                self._admissions.put(key, admission)
            if not entry.counted or not entry.block_size:
                continue
            prompt = self._follow(key, entry)
            if prompt is None or prompt.is_diagnosed:
                continue
            if prompt.admission is None:
                unsure[prompt] = None
            elif self._is_whole(prompt, prompt.admission):
                self._diagnose(prompt)
        # An engine that does not give a prompt's length has stored its first chunk by now.
        for prompt in unsure:
            self._diagnose(prompt)
        if self._generation != self.history.generation:
            self._generation = self.history.generation
            self._let_go()

    def _let_go(self) -> None:
        """Stop following the requests that the history has forgotten. Their prompts may be long."""
        for key, prompt in list(self._prompts.items()):
            if prompt is not None and prompt.generation < self._generation - 1:
                del self._prompts[key]

    def _layout(self, stream: StreamId) -> Layout | None:
        return self._accounts[stream].layout

    def _is_whole(self, prompt: Prompt, admission: Admission) -> bool:
        layout = self._layout(prompt.stream)
        hashed = admission.prompt_tokens - (0 if layout is None else layout.lookahead)
        return prompt.num_tokens + prompt.block_size > hashed

    def _diagnose(self, prompt: Prompt) -> None:
        prompt.is_diagnosed = True
        prompt.close()
        if self._counts:
            finding = diagnose(prompt, self.history, self._layout(prompt.stream))
            if finding is not None:
                self.cold[finding.reason] += min(finding.lost_tokens, prompt.cold_tokens)
            self._found(prompt, finding)
        prompt.holder = None  # or each request would keep all before it alive
        self.history.add_content(prompt, prompt.known)

    def _follow(self, key: _Key, entry: Entry) -> Prompt | None:
        """Add the entry's blocks to its request, unless it has them already."""
        block_size = self._accounts[entry.stream].block_size_of(entry)
        if entry.block_size != block_size:  # a partial entry. Its block comes again when full
            return None
        if key not in self._prompts:
            self._prompts.put(key, self._begin(key, entry))
        prompt = self._prompts[key]
        if prompt is None or prompt.block_size != block_size:
            return None
        had = _blocks_had(prompt, entry)
        if had is not None and had < len(entry.hashes):
            self._prompts.move_to_end(key)
            self._extend(prompt, entry, had)
        return prompt

    def _begin(self, key: _Key, entry: Entry) -> Prompt | None:
        stream, request_id = key
        admission = self._admissions.get(key)
        prompt = Prompt(request_id, stream, next(self._numbers), entry.block_size, admission)
        prompt.adapter = entry.lora_name
        if entry.parent is None:
            return prompt
        # It had a hit that was not reported, or it was running when the recording began.
        holder = self.history.holder_of(entry.parent)
        if holder is None or holder.block_size != entry.block_size:
            self.undiagnosed += self._counts
            return None
        hashes = holder.hashes[: holder.hashes.index(entry.parent) + 1]
        end = len(hashes) * entry.block_size
        if self.has_tokens:
            prompt.add_tokens_of(holder, end)
        prompt.hashes = hashes
        prompt.known = end
        prompt.hit = end
        prompt.resident = end
        prompt.holder = holder
        self.history.add_blocks(prompt, hashes, end * self.has_tokens)
        return prompt

    def _extend(self, prompt: Prompt, entry: Entry, had: int) -> None:
        hashes = entry.hashes[had:] if had else entry.hashes
        start = prompt.num_tokens
        end = start + len(hashes) * prompt.block_size
        seen = self.history.count_seen(hashes) if entry.cause == "cold" else len(hashes)
        seen_end = start + seen * prompt.block_size
        holder = self.history.holder_of(hashes[seen - 1]) if seen else None
        if prompt.known == start and seen and not prompt.is_diagnosed:
            prompt.known = seen_end
            prompt.holder = holder or prompt.holder
        if prompt.hit == start and entry.origin != "new":
            prompt.hit = end
        if prompt.resident == start and entry.cause in (None, "duplicate"):
            prompt.resident = end
        if entry.cause == "cold" and self._counts:
            self._count_cold(prompt, start, seen_end, end - max(0, end - start - entry.tokens))

        store = entry.store
        if self.has_tokens and store is not None:
            has_own = len(store.token_ids) == len(store.block_hashes) * store.block_size
            # Copying an earlier request's text is much quicker than converting tokens.
            can_copy = seen_end == end and holder is not None and not holder.hidden
            if has_own and not (can_copy and len(hashes) > 1):
                prompt.add_tokens(store, entry.offset + had, len(hashes))
            else:
                prompt.add_tokens_of(holder, end)
        prompt.hashes += hashes
        prompt.generation = self.history.generation
        self.history.add_blocks(prompt, hashes, (end - start) * self.has_tokens)

    def _count_cold(self, prompt: Prompt, start: int, seen_end: int, end: int) -> None:
        prompt_end = end if prompt.admission is None else prompt.admission.prompt_tokens
        prompt_end = min(max(prompt_end, start), end)
        seen_end = min(seen_end, prompt_end)
        self.cold["generated"] += end - prompt_end
        self.cold["evicted_elsewhere"] += seen_end - start
        prompt.cold_tokens += prompt_end - seen_end


def _blocks_had(prompt: Prompt, entry: Entry) -> int | None:
    """How many of the entry's blocks the request has stored before, as after a preemption.

    None if the entry does not follow on from its blocks.
    """
    hashes = prompt.hashes
    if entry.parent == (hashes[-1] if hashes else None):
        return 0
    if entry.parent is None:
        return len(hashes)
    return len(hashes) - 1 - hashes.index(entry.parent) if entry.parent in hashes else None
