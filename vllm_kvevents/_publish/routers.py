"""What each router needs of the relay."""

from typing import NamedTuple

from .._cache.copies import TierId
from .._cache.layout import FULL_KINDS
from ..schema import BlockStored


class RouterNeeds(NamedTuple):
    """One router's needs. The defaults apply when the relay has no `--router`.

    Attributes:
        numbers_from_0: number batches from 0 and not from the clock, and start from 0 again
            for a router that joins once batch 0 can no longer be replayed.
        accepts_lookahead: the router accepts the key `lookahead_token_ids`.
        accepts_publisher_id: the router accepts a batch's fourth element, which snapshots add.
        reads_only_group_0: the router looks prompts up in KV cache group 0 alone.
    """

    numbers_from_0: bool = False
    accepts_lookahead: bool = True
    accepts_publisher_id: bool = True
    reads_only_group_0: bool = False


ANY_ROUTER = RouterNeeds()
ROUTERS = {
    "dynamo": RouterNeeds(accepts_publisher_id=False),
    "llm-d": RouterNeeds(numbers_from_0=True),
    "smg": RouterNeeds(),
    "vllm-router": RouterNeeds(
        accepts_lookahead=False, accepts_publisher_id=False, reads_only_group_0=True
    ),
}


class IndexedGroup:
    """The KV cache group that is sent as group 0 to a router that reads no other group.

    A router can follow only a chain of blocks that starts at a prompt's first token, and only
    full attention always stores such a chain. So the indexed group is the first full-attention
    group that the stream has shown, or else group 0.
    """

    def __init__(self) -> None:
        self._index = 0
        self._is_full_attention = False
        # Some connectors name no group. Their tiers are not in this set, and are always sent.
        self._tiers_with_a_group: set[TierId] = set()

    def includes(self, tier: TierId) -> bool:
        """Whether the router is sent the tier's events."""
        return tier.group == self._index or tier not in self._tiers_with_a_group

    def note_store(self, store: BlockStored, tier: TierId) -> list[TierId]:
        """Learn the kind of a store's group. Returns the tiers that are no longer included."""
        dropped = []
        is_better = not self._is_full_attention or tier.group < self._index
        if is_better and store.kv_cache_spec_kind in FULL_KINDS:
            if tier.group != self._index:
                dropped = list(filter(self.includes, self._tiers_with_a_group))
            self._index = tier.group
            self._is_full_attention = True
        if store.group_idx is not None:
            self._tiers_with_a_group.add(tier)
        return dropped
