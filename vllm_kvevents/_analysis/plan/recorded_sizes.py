"""The sizes of a recorded server's caches: as it stated them, or as its events imply."""

from bisect import bisect_left, bisect_right
from collections import deque
from statistics import median

from ..._cache.copies import GPU
from ..._recording.records import Capacity
from ..._requests.request import Request
from ..accounting.stream_account import StreamAccount
from .engines import cpu_tier
from .setups import UNLIMITED

_KEPT_SAMPLES = 1000
_MOST_GROWTH = 1.1


class SizeWatch:
    """Notes how much one engine's caches hold whenever they evict, which is when they are full."""

    def __init__(self, account: StreamAccount) -> None:
        self._account = account
        self._most_held: dict[str, int] = {}
        self._gpu_samples: deque[tuple[int, int]] = deque(maxlen=_KEPT_SAMPLES)

    def note_evictions(self, medium: str, batch: int) -> None:
        """Call this after a batch that removed blocks from the medium."""
        held = self._held(medium)
        self._most_held[medium] = max(held, self._most_held.get(medium, 0))
        if medium == GPU and self._account.cache.complete:
            self._gpu_samples.append((batch, held))

    def blocks(self, stated: Capacity | None, requests: list[Request]) -> int:
        """The engine's `num_gpu_blocks`, given its requests. UNLIMITED if it never evicted."""
        if description := self._account.engine.description:
            return description.blocks
        if stated and stated.blocks:
            return stated.blocks
        if GPU not in self._most_held:
            return UNLIMITED
        admissions = sorted(request.admitted_step for request in requests)
        finishes = sorted(request.last_step for request in requests)
        # Events show neither vLLM's null block nor each running request's partial one.
        estimates = [
            held + 1 + bisect_right(admissions, batch) - bisect_left(finishes, batch)
            for batch, held in self._gpu_samples
        ]
        blocks = max(self._most_held[GPU] + 1, round(median(estimates or [0])))
        # A cache that has grown since was not full. A failed load removes blocks too.
        return blocks if self._held(GPU) <= _MOST_GROWTH * blocks else UNLIMITED

    def offload_blocks(self, stated: Capacity | None, requests: list[Request]) -> int:
        """The size of the engine's offload tier. UNLIMITED if it has one that never evicted."""
        description = self._account.engine.description
        if description and (tier := cpu_tier(description)) and tier.blocks:
            return tier.blocks
        if stated and stated.offload_blocks:
            return stated.offload_blocks
        sizes = [held for medium, held in self._most_held.items() if medium != GPU]
        if any(sizes):
            return max(sizes)
        has_tier = any(tier.medium != GPU for tier in self._account.tiers.values())
        return UNLIMITED if has_tier or any(each.loaded_tokens for each in requests) else 0

    def has_an_empty_tier(self) -> bool:
        """Whether the engine has had blocks outside its GPU, and now has none."""
        media = {tier.medium for tier in self._account.tiers.values()} - {GPU}
        return bool(media) and not any(map(self._held, media))

    def _held(self, medium: str) -> int:
        counted = self._account.engine.counted
        return sum(
            len(copies.hashes) + copies.num_extra
            for tier, copies in self._account.cache.tiers.items()
            if tier.medium == medium and tier.group == (counted[1] if counted else 0)
        )
