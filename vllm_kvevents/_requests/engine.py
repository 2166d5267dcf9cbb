"""What is known of one engine process, from its records and its stores."""

import math
from typing import NamedTuple

from .._cache.copies import GPU
from .._cache.layout import (
    MAX_SIZE,
    SPARSE_KINDS,
    EngineDescription,
    Layout,
    read_description,
    read_layout,
)
from ..schema import Admission, AllBlocksCleared, BlockStored, KVEventBatch
from ..updates import StreamId
from .bounded import clip

MAX_TIERS = 64

MediumGroup = tuple[str, int]  # a medium and a KV cache group, which together are a tier


class _TierKind(NamedTuple):
    """What a tier stores. The greater of two kinds is the better tier to count requests in."""

    is_labelled: bool
    is_dense: bool  # the tier stores every block


class Engine:
    """One engine, from its start or from when it was first followed.

    Attributes:
        stream: where the engine's events come from.
        model: the name under which the engine serves its model.
        description: the engine's description of itself, once one has arrived.
        layout: the groups and settings that decide hits, once they have arrived.
        decodes: the engine has taken over a request from a prefill server.
        sends_admissions: the engine gives the lengths of prompts.
        sends_records: the engine also reports every hit and every request's end.
        shows_reuse: the engine has sent a `REUSED` store.
        batches_since_loss: the batches since the last gap or snapshot. Infinite if there was none.
        counted: the tier whose blocks count as the requests' blocks. Every group of a hybrid
            model stores the same tokens, so one group has to stand for all.
        block_size: the tokens in a full block of the counted tier.
    """

    def __init__(self, stream: StreamId) -> None:
        self.stream = stream
        self.name = clip(str(stream))
        self.model: str | None = None
        self.description: EngineDescription | None = None
        self.layout: Layout | None = None
        self.decodes = False
        self.sends_admissions = False
        self.sends_records = False
        self.shows_reuse = False
        self.batches_since_loss = math.inf
        self.counted: MediumGroup | None = None
        self.block_size = 0
        self._kinds: dict[MediumGroup, _TierKind] = {}
        self._named_group: int | None = None
        self._layout_text: str | None = None
        self._description_text: str | None = None

    @property
    def is_sparse(self) -> bool:
        """Whether no group stores every block."""
        return self.counted in self._kinds and not self._kinds[self.counted].is_dense

    @property
    def is_hybrid(self) -> bool:
        """Whether the engine has several groups, or a single group that is not full attention."""
        return self.is_sparse or sum(kind.is_labelled for kind in self._kinds.values()) > 1

    def could_serve_for(self, other: "Engine") -> bool:
        """Whether a router might send the other engine's requests to this engine."""
        may_be_one_model = self.model == other.model or None in (self.model, other.model)
        return may_be_one_model and self.decodes == other.decodes

    def counts_whole_blocks_of(self, store: BlockStored) -> bool:
        """Whether the store is in the counted tier, and is no partial entry."""
        is_counted = (store.medium or GPU, store.group_idx or 0) == self.counted
        return is_counted and store.block_size == self.block_size > 0 and bool(store.block_hashes)

    def learn(self, batch: KVEventBatch) -> None:
        """Learn what a batch says of the engine. Call this before counting the batch's stores."""
        self.batches_since_loss += 1
        for event in batch.events:
            if isinstance(event, AllBlocksCleared):
                continue
            if event.admission is not None:
                self._learn_of_admission(event.admission)
            if isinstance(event, BlockStored):
                self._learn_of_store(event)
            elif event.request_id is not None:
                self.sends_admissions = self.sends_records = True
            elif event.engine is not None and event.engine != self._description_text:
                self._learn_description(event.engine)

    def _learn_of_admission(self, admission: Admission) -> None:
        self.sends_admissions = True
        if admission.model is not None:
            self.model = clip(admission.model)
        if 0 < admission.block_size <= MAX_SIZE:
            self.sends_records = True
            if self._named_group != admission.group:
                self._named_group = admission.group
                self._choose_counted()
            self.block_size = admission.block_size

    def _learn_of_store(self, store: BlockStored) -> None:
        if store.layout is not None and store.layout != self._layout_text:
            self._layout_text = store.layout
            self._learn_layout(read_layout(store.layout))
        tier = (store.medium or GPU, store.group_idx or 0)
        known = self._kinds.get(tier)
        is_labelled = store.origin is not None
        self.shows_reuse |= store.origin == "REUSED"
        is_news = known is None or (is_labelled and not known.is_labelled)
        if is_news and (is_labelled or tier[0] == GPU):
            is_dense = store.kv_cache_spec_kind not in SPARSE_KINDS
            self._learn_kind(tier, _TierKind(is_labelled, is_dense))
        if tier == self.counted and self.block_size < store.block_size <= MAX_SIZE:
            self.block_size = store.block_size  # partial entries are smaller

    def _learn_description(self, text: str) -> None:
        self._description_text = text
        self.description = read_description(text)
        if self.description is not None:
            self.sends_admissions = self.sends_records = True
            self.model = clip(self.description.model) or None
            self._learn_layout(self.description.layout)

    def _learn_layout(self, layout: Layout | None) -> None:
        self.layout = layout
        groups = layout.groups if layout else ()
        for group in groups:
            self._learn_kind(
                (group.medium, group.index), _TierKind(True, group.kind not in SPARSE_KINDS)
            )
        for group in groups:
            if (group.medium, group.index) == self.counted:
                self.block_size = group.block_size

    def _learn_kind(self, tier: MediumGroup, kind: _TierKind) -> None:
        if len(self._kinds) < MAX_TIERS and clip(tier[0]) == tier[0]:
            self._kinds[tier] = kind
            self._choose_counted()

    def _choose_counted(self) -> None:
        """Count in the group that the engine names, or else in the first tier of the best kind."""
        named = self._named_group
        tiers = [tier for tier in self._kinds if named in (None, tier[1])]
        best = max(tiers, key=self._kinds.__getitem__, default=(GPU, named or 0))
        if best != self.counted:
            self.counted = best
            if named is None:
                self.block_size = 0  # the new tier's stores will show its size
