"""A hybrid model's misses: full attention had the prefix, and another group had not kept it."""

from collections import defaultdict
from typing import NamedTuple

from ..._cache.hit_rules import hit_on_prefix
from ..._cache.layout import CHUNKED, MAMBA, SLIDING_KINDS, SPARSE_KINDS, CacheGroup, Layout
from ..._requests.engine import Engine
from ..._requests.request import Request
from ..._requests.run import Span
from ...schema import BlockHash

RETENTION = "prefix_cache_retention_interval"
_STEP_TOKENS = 1024  # shorter steps would slow a prefill down too much


class Unretained(NamedTuple):
    """A group that lacked a window or a state, and what would make the engine keep that.

    Attributes:
        group: the index of the group.
        tokens: the hit that full attention alone allowed.
        needs_room: the engine had kept the blocks and then evicted them, so no flag helps.
        step_tokens: for a Mamba group, the shortest sensible step. A state is kept after each step.
        keeps_all: for a Mamba group, the engine already keeps every state that exists.
    """

    group: int
    tokens: int
    needs_room: bool = False
    step_tokens: int | None = None
    keeps_all: bool = False


class Residency:
    """What an engine already had of the blocks that one request computed."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._held_tokens = request.hit_tokens or 0  # by full attention
        self._causes: defaultdict[int, dict[BlockHash, str]] = defaultdict(dict)  # by group

    def add(self, span: Span) -> None:
        """Take a span of the request's prefill."""
        if span.cause is None:
            return
        if not span.counted:
            self._causes[span.group].update(dict.fromkeys(span.hashes, span.cause))
        elif span.cause == "duplicate" and span.start is not None:
            end = span.start + span.blocks * span.block_size
            if span.start <= self._held_tokens < end:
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
        lacking = next((group for group in groups if causes[group] != "duplicate"), None)
        group = lacking or groups[0]  # whose window may lack an earlier block
        if causes[group] == "evicted" or group.kind == CHUNKED:
            return Unretained(group.index, tokens, needs_room=True)
        return _never_kept(engine, layout, group, tokens)


def forgets_replies(engine: Engine | None) -> Unretained | None:
    """A window group that keeps nothing of a reply, if the engine has one."""
    if engine is None or engine.layout is None or _interval(engine) != 0:
        return None
    for group in engine.layout.groups:
        if group.kind in SLIDING_KINDS:
            return _never_kept(engine, engine.layout, group, 0)
    return None


def _interval(engine: Engine) -> object:
    """The engine's retention interval, or vLLM's default if the engine has not said."""
    return engine.description.settings.get(RETENTION, 0) if engine.description else 0


def _never_kept(engine: Engine, layout: Layout, group: CacheGroup, tokens: int) -> Unretained:
    keeps_all = _interval(engine) is None
    if group.kind != MAMBA:
        return Unretained(group.index, tokens, needs_room=keeps_all)
    settings = engine.description.settings if engine.description else {}
    max_num_seqs = settings.get("max_num_seqs")  # vLLM refuses a step of fewer tokens
    least_step = max(_STEP_TOKENS, max_num_seqs if isinstance(max_num_seqs, int) else 0)
    step_tokens = least_step + -least_step % layout.common_block
    return Unretained(group.index, tokens, step_tokens=step_tokens, keeps_all=keeps_all)
