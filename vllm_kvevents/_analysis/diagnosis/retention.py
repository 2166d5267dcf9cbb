"""A hybrid model's misses: full attention had the prefix, and another group had not kept it."""

from collections import defaultdict
from typing import NamedTuple

from ..._cache.hit_rules import hit_on_prefix
from ..._cache.layout import CHUNKED, MAMBA, SLIDING_KINDS, SPARSE_KINDS, CacheGroup, Layout
from ..._requests.engine import Engine
from ..._requests.request import Request
from ...schema import BlockHash
from ..accounting.entries import Entry

_SETTING = "prefix_cache_retention_interval"
# Every release takes None for every model. Since 0.36, a Mamba model refuses any other but 0.
_KEEP_ALL = "--prefix-cache-retention-interval None"
_STEP_TOKENS = 1024  # shorter steps would slow a prefill down too much
_MORE_ROOM = (
    "It had been evicted, since vLLM frees a window's blocks and Mamba states before those of "
    "full attention. Give the cache more memory, or a CPU tier."
)


class Unretained(NamedTuple):
    """The index of the group, the hit that full attention alone allowed, and the advice."""

    group: int
    tokens: int
    fix: str


class Residency:
    """What an engine already had of the blocks that one request computed."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._held_tokens = request.hit_tokens or 0  # by full attention
        self._causes: defaultdict[int, dict[BlockHash, str]] = defaultdict(dict)  # by group

    def add(self, entry: Entry) -> None:
        """Take an entry of the request's prefill."""
        if entry.cause is None:
            return
        if not entry.counted:
            self._causes[entry.group].update(dict.fromkeys(entry.hashes, entry.cause))
        elif entry.cause == "duplicate" and entry.start is not None:
            end = entry.start + entry.blocks * entry.block_size
            if entry.start <= self._held_tokens < end:
                self._held_tokens = end

    def unretained(self) -> Unretained | None:
        """None unless full attention would have allowed a longer hit."""
        request = self._request
        engine = request.engine
        if engine is None or engine.layout is None or request.hit_tokens is None:
            return None
        layout = engine.layout
        tokens = hit_on_prefix(layout, request.prompt_tokens, self._held_tokens + layout.lookahead)
        groups = [group for group in layout.groups if group.kind in SPARSE_KINDS]
        if tokens <= request.hit_tokens or not groups:
            return None
        last_hash = request.chain.at(tokens // request.block_size) or 0
        causes = {group: self._causes[group.index].get(last_hash) for group in groups}
        lacking = next((each for each in groups if causes[each] != "duplicate"), None)
        group = lacking or groups[0]  # whose window may lack an earlier block
        if causes[group] == "evicted" or group.kind == CHUNKED:
            return Unretained(group.index, tokens, _MORE_ROOM)
        return Unretained(group.index, tokens, _advice(engine, layout, group))


def forgets_replies(engine: Engine | None) -> Unretained | None:
    """A window group that keeps nothing of a reply, if the engine has one."""
    if engine is None or engine.layout is None or _interval(engine) != 0:
        return None
    for group in engine.layout.groups:
        if group.kind in SLIDING_KINDS:
            return Unretained(group.index, 0, _advice(engine, engine.layout, group))
    return None


def _interval(engine: Engine) -> object:
    """The engine's own, or vLLM's default if it has not said."""
    return engine.description.settings.get(_SETTING, 0) if engine.description else 0


def _advice(engine: Engine, layout: Layout, group: CacheGroup) -> str:
    keeps_all = _interval(engine) is None
    if group.kind != MAMBA:
        advice = f"Serve with {_KEEP_ALL}, so that every window is kept. That takes more memory."
        return _MORE_ROOM if keeps_all else advice
    settings = engine.description.settings if engine.description else {}
    seqs = settings.get("max_num_seqs")  # vLLM refuses a smaller step
    least = max(_STEP_TOKENS, seqs if isinstance(seqs, int) else 0)
    step = least + -least % layout.common_block
    flags = f"{_KEEP_ALL} " * (not keeps_all) + f"--max-num-batched-tokens {step}"
    return (
        "A Mamba state is kept where a prompt ends, and where an earlier request has missed. Send "
        f"the shared prefix once as a prompt of its own. Or serve with {flags} to keep one after "
        "each step, which takes more memory and slows long prefills."
    )
