"""What decides an engine's hits, besides the blocks that it holds.

Stock events leave much of this layout unsaid. So the plugin sends the layout as JSON, in the
`layout` field of each store that starts a prompt, and in the engine's description of itself.
"""

import math
from functools import lru_cache
from typing import Annotated, Any, TypeVar

import msgspec

from .copies import GPU

FULL_KINDS = ("full_attention", "mla_attention", "sink_full_attention")
SLIDING_KINDS = ("sliding_window", "sliding_window_mla")
CHUNKED = "chunked_local_attention"
MAMBA = "mamba"
# Groups of these kinds store only some of a request's blocks.
SPARSE_KINDS = (*SLIDING_KINDS, CHUNKED, MAMBA, "cross_attention")

OFFLOADING = "OffloadingConnector"
SIMPLE_OFFLOAD = "SimpleCPUOffloadConnector"
MULTI_CONNECTOR = "MultiConnector"
# Values of `Layout.offload` that stand in place of a connector's name.
WRITE_ONLY = "write-only"  # the tier is never read
SHARED_TIER = "shared"  # the tier outlives the engine or serves others, and drops blocks silently
SOME_CPU_TIER = "unknown"  # the tier uses the engine's hashes, and no more is known

# The attributes about speculative decoding that vLLM's scheduler reads from its `VllmConfig`.
DRAFT_SETTINGS = (
    "num_lookahead_tokens",
    "num_prefill_lookahead_tokens",
    "num_scheduled_spec_tokens",
)

T = TypeVar("T")

MAX_SIZE = 1 << 24
_USUAL_MATCH_UNIT = 64
_LEAST_MATCH_UNIT = 16
_MAX_TEXT = 1 << 16
_Size = Annotated[int, msgspec.Meta(gt=0, le=MAX_SIZE)]
_Count = Annotated[int, msgspec.Meta(ge=0, le=MAX_SIZE)]


class CacheGroup(msgspec.Struct, frozen=True, omit_defaults=True):
    """One of an engine's KV cache groups. A hit needs cached blocks in every group.

    Attributes:
        index: the group's `group_idx` in events.
        kind: such as "full_attention", "sliding_window" or "mamba". None if the engine does not
            say.
        block_size: the tokens in each of the group's blocks.
        window: the tokens in the group's sliding window or attention chunk. None if the group has
            neither, or the size is not known.
        medium: where the group's blocks are.
        held_back: the tokens past a hit that must be cached too, and are computed again.
            Speculative decoding holds tokens back unless the hashes cover a lookahead.
    """

    index: int
    kind: str | None
    block_size: _Size
    window: _Size | None = None
    medium: str = GPU
    held_back: _Count = 0


class Layout(msgspec.Struct, frozen=True, omit_defaults=True):
    """An engine's groups and its rules for a hit. See "The layout field" in docs/events.md."""

    groups: tuple[CacheGroup, ...]
    hash_unit: _Size
    hit_unit: _Size
    root_hash: int | None = None
    lookahead: _Count = 0
    offload: str | None = None
    blocks_per_chunk: _Size = 1
    computed_tail: _Size = 1
    replayed_tokens: _Count = 0

    @property
    def common_block(self) -> int:
        """The least number of tokens that fills whole blocks in every group."""
        return math.lcm(*(group.block_size for group in self.groups))

    @property
    def finer_hit_unit(self) -> int:
        """A `--prefix-match-unit` that suits these groups. 0 unless they are a Mamba hybrid's."""
        kinds = {group.kind for group in self.groups}
        if MAMBA not in kinds or len(kinds) < 2:
            return 0
        unit = math.gcd(_USUAL_MATCH_UNIT, *(group.block_size for group in self.groups))
        return unit if unit >= _LEAST_MATCH_UNIT else 0

    def is_consistent(self) -> bool:
        """Whether every block and every hit ends where a hash does."""
        sizes = [self.hit_unit]
        for group in self.groups:
            sizes += [group.block_size, group.held_back]
        return bool(self.groups) and not any(size % self.hash_unit for size in sizes)


@lru_cache
def plain_layout(block_size: int) -> Layout:
    """The layout of a model with one full-attention group and no speculative decoding."""
    return Layout((CacheGroup(0, FULL_KINDS[0], block_size),), block_size, block_size)


class GroupManager(msgspec.Struct, frozen=True, omit_defaults=True):
    """How vLLM manages one KV cache group, even a group that takes no part in hits.

    Attributes:
        name: the name of vLLM's manager class.
        block_size: the tokens in each of the group's blocks, on one rank.
        params: the manager's own settings, such as `sliding_window`.
        is_sharded: decode context parallelism spreads the group's blocks over the ranks.
        is_local: no connector transfers the group's blocks.
        value_bits: the bits of each cached value, if all the group's layers hold plain keys and
            values of one size. 0 if they do not, or if the size is not known.
    """

    name: str
    block_size: _Size
    params: dict[str, Any] = {}
    is_sharded: bool = False
    is_local: bool = False
    value_bits: _Count = 0


class EngineDescription(msgspec.Struct, frozen=True, omit_defaults=True):
    """What an engine says of itself. See "The engine's description" in docs/events.md."""

    model: str
    vllm: str
    blocks: Annotated[int, msgspec.Meta(ge=0, le=1 << 40)]
    layout: Layout | None = None
    settings: dict[str, Any] = {}
    managers: tuple[GroupManager, ...] = ()
    block_bytes: Annotated[int, msgspec.Meta(ge=0, le=1 << 40)] = 0
    tier_block_bytes: Annotated[int, msgspec.Meta(ge=0, le=1 << 50)] = 0


def read_layout(text: str) -> Layout | None:
    """The layout in a store's field, or None if it cannot be used."""
    layout = _read(text, Layout)
    return layout if layout and layout.is_consistent() else None


def read_description(text: str) -> EngineDescription | None:
    """The description in a record's `engine` field, or None if it cannot be used."""
    engine = _read(text, EngineDescription)
    if engine is None or (engine.layout and not engine.layout.is_consistent()):
        return None
    return engine


def _read(text: str, kind: type[T]) -> T | None:
    if len(text) > _MAX_TEXT:
        return None
    try:
        return msgspec.json.decode(text, type=kind)
    except (msgspec.DecodeError, RecursionError):
        return None
