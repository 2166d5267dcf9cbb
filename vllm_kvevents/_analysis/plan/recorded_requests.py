"""Puts the stores of a recording together into requests.

No event marks the end of a request, so it is taken to end with its last store. Older engines do
not give a prompt's length either. The prompt is then all that a request stored in the step that
admitted it, and in any later store of several blocks, which is a further chunk of its prefill.
"""

from collections.abc import Iterator

import msgspec

from ...schema import Admission, BlockHash
from ..accounting.bounded import RequestNotes
from ..accounting.entries import Entry
from .prefix_tree import Position, root
from .workload import Action, Request, Step, Workload

_BEFORE_ALL_BATCHES = -1
_UNKNOWN = root(1)  # stands for the start of a prompt that the recording does not show


class Life(msgspec.Struct, gc=False):
    """A request, and the numbers of the batches in which it was seen."""

    request: Request
    admitted: int
    prefilled: int  # the last batch with a part of its prompt
    finished: int
    last_hash: BlockHash | None = None
    time: float = 0.0
    hit_blocks: int = 0  # what the engine found for it at its first admission
    is_computing: bool = False  # whether it has stored a block of its own
    fills_last_block: bool = False  # its prompt has no partial block
    is_inferred: bool = False  # its first store has a parent: a hit that was not reported
    is_placed: bool = True  # the recording shows its prompt's first blocks
    may_be_older: bool = False  # it may have been running when the stream was taken up
    admission: Admission | None = None  # what the engine said when it was first seen

    def prompt_tokens(self, block_size: int) -> int:
        """What it adds to vLLM's count of prompt tokens, or else the tokens of its full blocks."""
        if self.admission is None:
            return self.request.prompt[1] * block_size
        own = self.admission.prompt_tokens if self.admission.reads_cache else 0
        return max(0, own + self.admission.unstored_prompt_tokens)

    def hit_tokens(self, block_size: int) -> int:
        """What it reused or loaded at its first admission."""
        if self.admission is None or self.admission.hit_tokens is None:
            return self.hit_blocks * block_size
        return self.admission.hit_tokens


class RecordedRequests:
    """Adds requests to a workload. Batches are numbered through all streams."""

    def __init__(self, workload: Workload) -> None:
        self.lives: list[Life] = []  # in the order of the workload's requests
        self._workload = workload
        self._tree = workload.tree
        self._open: dict[int, RequestNotes[str, Life]] = {}  # by server
        self._resets: list[tuple[int, Step]] = []

    def add(self, entry: Entry, request_id: str, server: int, batch: int, counts: bool) -> Life:
        """Take the next entry of a server's counted group. Returns its request."""
        lives = self._open.setdefault(server, RequestNotes())
        life = lives.get(request_id)
        if life is None or not self._continue(life, entry, batch):
            life = self._begin(entry, server, batch, counts)
        life.finished = batch
        lives.put(request_id, life)
        return life

    def add_held(
        self, parent: BlockHash | None, hashes: list[BlockHash], server: int, batch: int | None
    ) -> None:
        """Take blocks that a server held at a batch, or with None from the very first."""
        start = root() if parent is None else self._tree.find(parent)
        if start is None or not hashes:
            return
        end = self._tree.extend(start, hashes)
        request = Request(end, end, server=server, counts=False, is_routed=False)
        when = _BEFORE_ALL_BATCHES if batch is None else batch
        self._keep(Life(request, when, when, when))

    def add_reset(self, action: Action, server: int, batch: int) -> None:
        """Take a restart or a clear, which comes before the requests of `batch`."""
        self._resets.append((batch, Step(action, server)))

    def steps(self) -> list[Step]:
        """All that happened, in order. This also settles each request's prompt."""
        whole_prompts = {life.request.prompt for life in self.lives if life.fills_last_block}
        timed = list(self._resets)
        for number, life in enumerate(self.lives):
            self._settle_prompt(life, whole_prompts)
            if life.request.is_routed:
                timed += self._steps_of(number, life)
        timed.sort()
        return list(self._with_held_blocks(timed))

    def _settle_prompt(self, life: Life, whole_prompts: set[Position]) -> None:
        request = life.request
        size = self._workload.block_size
        if life.admission is None:
            _, blocks = request.prompt
            # A prompt that missed does not show that it has no partial block, but its repeats do.
            is_whole = request.prompt in whole_prompts and life.hit_blocks < blocks
            request.hittable = blocks - is_whole
            request.loadable = request.hittable
            return
        tokens = max(1, life.admission.prompt_tokens)
        request.prompt = self._tree.cut(request.end, tokens // size)
        if life.admission.reads_cache:
            request.hittable = (tokens - 1) // size
            request.loadable = tokens // size

    def _steps_of(self, number: int, life: Life) -> Iterator[tuple[int, Step]]:
        yield life.admitted, Step(Action.ADMIT, number)
        if life.request.end != life.request.prompt:
            # A reply grows steadily, so on average it takes its room half-way through.
            yield (life.prefilled + life.finished + 1) // 2, Step(Action.REPLY, number)
        yield life.finished, Step(Action.FINISH, number)

    def _with_held_blocks(self, timed: list[tuple[int, Step]]) -> Iterator[Step]:
        """Blocks that were simply there are no running requests, so each is freed at once."""
        held = [
            (life.admitted, n) for n, life in enumerate(self.lives) if not life.request.is_routed
        ]
        held.sort(reverse=True)
        for batch, step in timed:
            while held and held[-1][0] < batch:
                _, number = held.pop()
                yield Step(Action.ADMIT, number)
                yield Step(Action.FINISH, number)
            yield step

    def _begin(self, entry: Entry, server: int, batch: int, counts: bool) -> Life:
        start = root()
        if entry.parent is not None:
            start = self._tree.find(entry.parent) or self._tree.extend(_UNKNOWN, [entry.parent])
        request = Request(start, start, server=server, counts=counts)
        life = Life(request, batch, batch, batch, time=entry.time, hit_blocks=start[1])
        life.admission = entry.admission
        if entry.admission and entry.admission.readmitted:
            request.counts = False
        life.is_inferred = entry.parent is not None
        life.is_placed = entry.parent is None or self._tree.root_of(start) != _UNKNOWN
        self._keep(life)
        self._grow(life, entry, self._tree.extend(start, entry.hashes), batch)
        return life

    def _keep(self, life: Life) -> None:
        self._workload.add(life.request)
        self.lives.append(life)

    def _continue(self, life: Life, entry: Entry, batch: int) -> bool:
        """Add the entry to a request. False if it is of another request with the same id."""
        known_end = life.request.end
        if entry.parent == life.last_hash:
            self._grow(life, entry, self._tree.extend(known_end, entry.hashes), batch)
            return True
        # After a preemption or a failed load, a request goes over its blocks again.
        start = root() if entry.parent is None else self._tree.find_on_path(entry.parent, known_end)
        if start is None:
            return False
        end = self._tree.extend(start, entry.hashes)
        if self._tree.leads_to(end, known_end):
            return True
        if not self._tree.leads_to(known_end, end):
            return False
        if end[1] > known_end[1] + 1:  # it had not finished its prefill
            life.request.prompt = end
            life.prefilled = batch
        life.request.end = end
        life.last_hash = entry.hashes[-1]
        return True

    def _grow(self, life: Life, entry: Entry, end: Position, batch: int) -> None:
        request = life.request
        is_hit = entry.origin != "new" and not life.is_computing
        if is_hit:
            life.hit_blocks = end[1]
        if is_hit or batch == life.prefilled or len(entry.hashes) > 1:
            request.prompt = end
            life.prefilled = batch
            # vLLM computes a cached block again only for the sake of a prompt's last token.
            is_cached = entry.cause in ("duplicate", "other_tier")
            life.fills_last_block = is_cached and end[1] == life.hit_blocks + 1
        life.is_computing |= not is_hit
        life.last_hash = entry.hashes[-1]
        request.end = end
