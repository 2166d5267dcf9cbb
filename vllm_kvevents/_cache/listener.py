"""How a cache tells its users what each event did."""

from collections.abc import Mapping

from ..schema import BlockHash, BlockRemoved, BlockStored
from .copies import Copies, Tier


class CacheListener:
    """Each method is called just after its change, and before the next event is applied.

    They do nothing until they are overridden. They must not change the lists that they get.
    """

    def stored(self, event: BlockStored, tier: Tier, gained: list[BlockHash]) -> None:
        """A store or a hit was applied. `gained` are the hashes that got their first copy."""

    def removed(self, event: BlockRemoved, tier: Tier, lost: list[BlockHash]) -> None:
        """A removal was applied. `lost` are the hashes that lost their last copy."""

    def forgot(self, tier: Tier, lost: list[BlockHash]) -> None:
        """A tier that never sends removals passed its bound, and `lost` were its oldest."""

    def cleared(self, lost: Mapping[Tier, Copies]) -> None:
        """`AllBlocksCleared` emptied the GPU tiers, which held `lost`."""

    def started_over(self, lost: Mapping[Tier, Copies]) -> None:
        """Every tier was emptied: by a restart, a gap, a snapshot or a limit."""

    def lost_track(self, reason: str) -> None:
        """Something showed that the cache is no longer known in full."""
