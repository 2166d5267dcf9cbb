"""What a stream's stores reveal of its engine: its groups, offload tiers and hash scheme.

Stock vLLM, the native series and any engine behind the relay do not describe themselves, so their
layouts are guessed. Where the events leave a choice, the two extreme layouts are kept, and a
prediction stands only if both give the same hit.
"""

import dataclasses
import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from msgspec.structs import replace

from ..schema import BlockHash, BlockStored
from .copies import CPU, GPU, TierId
from .hashing import FirstBlock, HashScheme, algorithm_and_seed, scheme_of_sample
from .hit_rules import has_rule
from .layout import (
    CHUNKED,
    FULL_KINDS,
    MAMBA,
    MAX_SIZE,
    SOME_CPU_TIER,
    CacheGroup,
    Layout,
    read_description,
    read_layout,
)


class Guesses(NamedTuple):
    """The layouts that an engine may have.

    Attributes:
        layouts: the layout that gives the shortest hits comes first.
        doubt: the reason to report if the layouts give different hits.
    """

    layouts: tuple[Layout, ...]
    doubt: str | None = None

    def with_some_cpu_tier(self) -> "Guesses":
        """The same layouts with a CPU tier, of which only the stored hashes are known."""
        layouts = tuple(replace(layout, offload=SOME_CPU_TIER) for layout in self.layouts)
        return Guesses(layouts, self.doubt)


def guess_layouts(groups: Sequence[CacheGroup], scheme: HashScheme) -> Guesses:
    """The layouts that fit the groups that have stored something."""
    certain = [group for group in groups if group.kind != CHUNKED]
    # Too little is known of an uncertain group. At worst, a hit needs every block of the group,
    # which is the rule for `kind=None`. At best a hit needs none, so the group is left out.
    uncertain = [replace(group, kind=None) for group in groups if group.kind == CHUNKED]
    doubt = "its events do not give the size of its attention chunks"
    indexes = {group.index for group in groups}
    # Groups are numbered from 0, so a hole in the indexes is a group that has stored nothing.
    silent = next(index for index in range(len(groups) + 1) if index not in indexes)
    if silent < len(groups):
        uncertain.append(replace(groups[0], index=silent, kind=None))
        doubt = f"its group {silent} has stored nothing, and may or may not take part in hits"
    if uncertain:
        layouts = (*_layouts(certain + uncertain, scheme), *_layouts(certain, scheme))
        return Guesses(layouts, doubt)
    layouts = _layouts(certain, scheme)
    doubt = "its events do not say where its Mamba group lets a hit end"
    return Guesses(layouts, doubt if len(layouts) > 1 else None)


def _layouts(groups: Sequence[CacheGroup], scheme: HashScheme) -> tuple[Layout, ...]:
    """The layouts that an engine with exactly these groups may have.

    A hit ends inside a block only in a Mamba model whose other groups support that. Only a Mamba
    model may align its prefill chunks, which keeps a prompt's last two tokens out of every hit.
    """
    unit = scheme.block_size
    whole_blocks = math.lcm(*(group.block_size for group in groups))
    # The kinds of the groups whose blocks span several hashes.
    coarse_kinds = {group.kind for group in groups if group.block_size != unit}
    has_mamba = any(group.kind == MAMBA for group in groups)
    if not has_mamba or not coarse_kinds or not coarse_kinds <= {MAMBA, *FULL_KINDS}:
        hit_units = [whole_blocks]
    elif MAMBA in coarse_kinds:
        hit_units = [unit]
    else:  # the hit unit depends on decode context parallelism, which no event shows
        hit_units = [whole_blocks, unit]
    computed_tails = (2, 1) if has_mamba else (1,)
    return tuple(
        Layout(tuple(groups), unit, hit_unit, lookahead=scheme.lookahead, computed_tail=tail)
        for hit_unit in hit_units
        for tail in computed_tails
    )


_MAX_ADAPTERS = 256
_MAX_UNITS_IN_BLOCK = 256  # the most hashes to a block that the search for a scheme tries
_FIRST_HASHES_PER_PROMPT = 64
_MAX_FIRST_HASHES = 1024

_NO_STORE = "no store that starts a prompt has shown how it hashes"
_NO_TOKENS = "its stores came without tokens: use tokens=True, or give the mirror a scheme"
_HIDDEN = "this recording hides its hashes under a key. To predict hits, record with --tokens"
_NO_FIT = (
    "its hashes cannot be reproduced. If it sets PYTHONHASHSEED, give the mirror a scheme with "
    "that seed. xxhash needs the xxhash package here, and draws a random seed if none is set"
)


@dataclasses.dataclass(frozen=True, eq=False)
class EngineModel:
    """All that a prediction needs to know of an engine. Equal engines share one object."""

    scheme: HashScheme
    guesses: Guesses
    offload_tiers: tuple[TierId, ...]


_shared_model = lru_cache(maxsize=4096)(EngineModel)


class EngineFacts:
    """Collects facts cheaply as stores pass, and draws conclusions only when asked.

    Where a conclusion cannot be drawn, a method returns the reason as a string.

    Args:
        stated: the hash scheme that the caller says the engine has.
    """

    def __init__(self, stated: HashScheme | None) -> None:
        self._stated = stated
        self._scheme: HashScheme | str | None = None
        self._model: EngineModel | str | None = None
        self.forget()

    def forget(self) -> None:
        """The stream starts over, perhaps with another engine."""
        self._layout_text: str | None = None
        self._engine_text: str | None = None
        self._described_layout: Layout | None = None
        self._groups: dict[int, CacheGroup] = {}
        self._offload_tiers: dict[TierId, None] = {}
        self._samples: dict[str | None, FirstBlock] = {}  # by adapter
        self._as_bytes = False
        self._hashes_are_hidden = False
        self._saw_a_prompt_start = False
        self._first_hashes: set[BlockHash] = set()  # the leading hashes of some recent prompts
        self._cpu_tier_shares_hashes = False
        self._forget_conclusions()

    def note_store(self, event: BlockStored, tier: TierId) -> None:
        """Take a store that has no parent, or has the largest blocks yet in its tier."""
        if not event.block_hashes:
            return
        if event.layout is not None and event.layout != self._layout_text:
            self._layout_text = event.layout
            self._described_layout = read_layout(event.layout)
            self._forget_conclusions()
        if tier.medium != GPU and event.origin is None:
            self._note_offloaded(event, tier)
        elif 0 < event.block_size <= MAX_SIZE:
            self._note_group(event, tier)
            if event.parent_block_hash is None:
                self._note_prompt_start(event)

    def note_engine(self, text: str) -> None:
        """Take the engine's description of itself."""
        if text != self._engine_text:
            self._engine_text = text
            engine = read_description(text)
            if engine is not None and engine.layout is not None:
                self._described_layout = engine.layout
            self._forget_conclusions()

    def note_hidden_hashes(self) -> None:
        """The stream comes from a recording that stores its hashes under a key."""
        if not self._hashes_are_hidden:
            self._hashes_are_hidden = True
            self._forget_conclusions()

    def groups(self) -> list[CacheGroup]:
        """The groups that take part in hits, in the order of their indexes."""
        if self._described_layout is not None:
            return list(self._described_layout.groups)
        return [self._groups[index] for index in sorted(self._groups)]

    def scheme(self, lora: tuple[str, str] | None = None) -> HashScheme | str:
        """The engine's scheme, or why it is not known.

        With `lora`, the scheme must also reproduce the hashes of that adapter's own stores.
        """
        if self._scheme is None:
            self._scheme = self._find_scheme()
        sample = self._samples.get(lora[0]) if lora else None
        if sample is None:
            return self._scheme
        if isinstance(self._scheme, HashScheme):
            found = self._scheme if sample.fits(self._scheme, lora) else None
        else:  # the base model may have had no traffic, so search with the adapter's sample
            found = scheme_of_sample(sample, self._units(sample), self._stated, lora)
        return found or "its hashes for that adapter cannot be reproduced: check lora_path"

    def model(self, lora: tuple[str, str] | None) -> EngineModel | str:
        """The model that predicts the engine's hits, or why there is none."""
        if lora is not None:
            return self._build_model(self.scheme(lora))
        if self._model is None:
            self._model = self._build_model(self.scheme())
        return self._model

    def _forget_conclusions(self) -> None:
        self._scheme = None
        self._model = None

    # Collecting

    def _note_group(self, event: BlockStored, tier: TierId) -> None:
        known = self._groups.get(tier.group)
        if known is None or event.block_size > known.block_size:  # partial entries are smaller
            window = event.kv_cache_spec_sliding_window
            if window is not None and window <= 0:
                window = None
            kind = event.kv_cache_spec_kind
            group = CacheGroup(tier.group, kind, event.block_size, window, tier.medium)
            self._groups[tier.group] = group
            self._as_bytes = isinstance(event.block_hashes[0], bytes)
            self._forget_conclusions()

    def _note_prompt_start(self, event: BlockStored) -> None:
        self._saw_a_prompt_start = True
        if event.lora_name not in self._samples and len(self._samples) < _MAX_ADAPTERS:
            sample = FirstBlock.of(event)
            if sample is not None:
                self._samples[event.lora_name] = sample
                self._forget_conclusions()
        if not self._cpu_tier_shares_hashes:
            if len(self._first_hashes) > _MAX_FIRST_HASHES:
                self._first_hashes.clear()
            self._first_hashes.update(event.block_hashes[:_FIRST_HASHES_PER_PROMPT])

    def _note_offloaded(self, event: BlockStored, tier: TierId) -> None:
        if tier not in self._offload_tiers:
            self._offload_tiers[tier] = None
            self._model = None
        if self._first_hashes and not self._first_hashes.isdisjoint(event.block_hashes):
            self._cpu_tier_shares_hashes = True
            self._first_hashes.clear()
            self._model = None

    # Concluding

    def _find_scheme(self) -> HashScheme | str:
        if self._hashes_are_hidden:
            return _HIDDEN
        sample = self._samples.get(None)
        layout = self._described_layout
        if sample is not None:
            return scheme_of_sample(sample, self._units(sample), self._stated, None) or _NO_FIT
        if layout is not None and layout.root_hash is not None:
            found = algorithm_and_seed(layout.root_hash, self._stated)
            if found is None:
                return _NO_FIT
            algorithm, seed = found
            return HashScheme(layout.hash_unit, algorithm, seed, layout.lookahead, self._as_bytes)
        if self._stated is not None:
            return dataclasses.replace(self._stated, as_bytes=self._as_bytes)
        return _NO_TOKENS if self._saw_a_prompt_start and not self._samples else _NO_STORE

    def _units(self, sample: FirstBlock) -> list[int]:
        """The block sizes that the engine may hash with."""
        if self._described_layout is not None:
            return [self._described_layout.hash_unit]
        size = sample.block_size
        return [size // parts for parts in range(1, _MAX_UNITS_IN_BLOCK + 1) if size % parts == 0]

    def _build_model(self, scheme: HashScheme | str) -> EngineModel | str:
        if isinstance(scheme, str):
            return scheme
        layout = self._described_layout
        if layout is None:
            guesses = guess_layouts(self.groups(), scheme)
        else:
            guesses = Guesses((replace(layout, root_hash=None),))
        for guess in guesses.layouts:
            if not guess.is_consistent() or guess.hash_unit != scheme.block_size:
                return f"its blocks do not fit a hash for every {scheme.block_size} tokens"
            for group in guess.groups:
                if not has_rule(group):
                    return f"the rule of its group {group.index} ({group.kind}) is not known"
        has_only_cpu_tiers = all(
            tier.medium == CPU and tier.ownership is None for tier in self._offload_tiers
        )
        if layout is None and has_only_cpu_tiers and self._cpu_tier_shares_hashes:
            guesses = guesses.with_some_cpu_tier()
        return _shared_model(scheme, guesses, tuple(sorted(self._offload_tiers, key=str)))
