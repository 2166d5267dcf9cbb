"""The sizes of a recorded engine's caches: as the engine stated them, or as its events imply."""

from bisect import bisect_left, bisect_right
from collections import deque
from statistics import median

from .._cache.copies import GPU
from .._recording.records import Capacity
from .connectors import cpu_tier
from .followed_stream import FollowedStream
from .request import Request
from .workload import UNLIMITED

_KEPT_SAMPLES = 1000
_MOST_GROWTH = 1.1


class CacheSizes:
    """Notes how much one engine's caches hold whenever they evict, which is when they are full."""

    def __init__(self, stream: FollowedStream) -> None:
        self._stream = stream
        self._most_held: dict[str, int] = {}  # by medium
        self._gpu_samples: deque[tuple[int, int]] = deque(maxlen=_KEPT_SAMPLES)  # step and blocks

    def note_evictions(self, medium: str, step: int) -> None:
        """Call this after a step that removed blocks from the medium."""
        held = self._held(medium)
        self._most_held[medium] = max(held, self._most_held.get(medium, 0))
        if medium == GPU and self._stream.cache.complete:
            self._gpu_samples.append((step, held))

    def blocks(self, stated: Capacity | None, requests: list[Request]) -> int:
        """The engine's `num_gpu_blocks`. UNLIMITED if it is not stated and nothing was evicted."""
        if description := self._stream.engine.description:
            return description.blocks
        if stated and stated.blocks:
            return stated.blocks
        if GPU not in self._most_held:
            return UNLIMITED
        admissions = sorted(request.admitted_step for request in requests)
        finishes = sorted(request.last_step for request in requests)
        # Events show neither vLLM's null block nor each running request's partial block.
        estimates = [
            held + 1 + bisect_right(admissions, step) - bisect_left(finishes, step)
            for step, held in self._gpu_samples
        ]
        blocks = max(self._most_held[GPU] + 1, round(median(estimates or [0])))
        # A failed load removes blocks too. A cache that has grown since then was not full.
        return blocks if self._held(GPU) <= _MOST_GROWTH * blocks else UNLIMITED

    def offload_blocks(self, stated: Capacity | None, requests: list[Request]) -> int:
        """The size of the engine's offload tier. UNLIMITED for a tier that never evicted."""
        description = self._stream.engine.description
        if description and (tier := cpu_tier(description)) and tier.blocks:
            return tier.blocks
        if stated and stated.offload_blocks:
            return stated.offload_blocks
        sizes = [held for medium, held in self._most_held.items() if medium != GPU]
        if any(sizes):
            return max(sizes)
        has_loads = any(request.loaded_tokens for request in requests)
        return UNLIMITED if has_loads or self._offload_media() else 0

    def has_an_empty_tier(self) -> bool:
        """Whether the engine has had blocks outside its GPU, and now has none there."""
        media = self._offload_media()
        return bool(media) and not any(map(self._held, media))

    def _offload_media(self) -> set[str]:
        return {tier.medium for tier in self._stream.tiers.values()} - {GPU}

    def _held(self, medium: str) -> int:
        _, counted_group = self._stream.engine.counted or (GPU, 0)
        return sum(
            len(copies.hashes) + copies.num_extra
            for tier, copies in self._stream.cache.tiers.items()
            if tier.medium == medium and tier.group == counted_group
        )
