"""The changes that `plan` and `check` try. A change says when it applies, and what it does.

To add a change, write its class here, list the class in `LIKELY_CHANGES`, and give it a sentence in
`_report/changes.py`. Engine flags are in `flags.py`, and prompt fixes in `prompt_fixes.py`.
"""

from collections import Counter
from dataclasses import dataclass

from ..._requests.window import NEW_TIER_FACTOR
from ..._requests.workload import CACHE_AWARE, ROUND_ROBIN, UNLIMITED, Setup, Workload
from ..diagnosis.retention import Unretained
from ..replay.replayer import Problem, Replayer
from .reuse import reuse_of

# From the cheapest to the dearest. Another order suits only traffic that can wait.
KINDS = ("prompt", "engine", "routing", "hardware", "order")
_LEAST_IMBALANCE = 1.5


@dataclass(frozen=True)
class Change:
    """Something that a user could do for a higher hit rate."""

    @property
    def kind(self) -> str:
        """One of `KINDS`."""
        return "hardware"

    @property
    def family(self) -> tuple[type, ...]:
        """The same for all ways to make one change, such as the values of one flag."""
        return (type(self),)

    @classmethod
    def candidates(cls, replayer: Replayer) -> "list[Change]":
        """The ways to make this change to today's setup. Empty if the change does not apply."""
        return [cls()] if cls.applies_to(replayer) else []

    @classmethod
    def applies_to(cls, replayer: Replayer) -> bool:
        """Whether the change can be made to today's setup."""
        return True

    def obstacle(self, replayer: Replayer) -> Problem | None:
        """Why the change cannot be replayed, if it cannot."""
        return None

    def changed_setup(self, setup: Setup) -> Setup:
        """The setup after the change."""
        return setup

    def changed_requests(self, workload: Workload) -> Workload:
        """The requests after the change."""
        return workload


class CacheAwareRouting(Change):
    """Send each request to the server that has the longest part of its prompt."""

    kind = "routing"

    @property
    def family(self) -> tuple[type, ...]:
        return (CacheAwareRouting,)

    @classmethod
    def candidates(cls, replayer: Replayer) -> list[Change]:
        if not cls.applies_to(replayer):
            return []
        return [SpreadTheLoad.if_that_is_the_fault(replayer) or cls()]

    @classmethod
    def applies_to(cls, replayer: Replayer) -> bool:
        return replayer.base.servers > 1

    def changed_setup(self, setup: Setup) -> Setup:
        return setup.changed(routing=CACHE_AWARE)


@dataclass(frozen=True)
class SpreadTheLoad(CacheAwareRouting):
    """The same routing, where today's router overfills some caches and leaves others unused.

    Attributes:
        busiest_share: the share of the requests that the busiest server got.
        idle_servers: how many servers got no request.
    """

    busiest_share: float
    idle_servers: int

    @classmethod
    def if_that_is_the_fault(cls, replayer: Replayer) -> "SpreadTheLoad | None":
        """None if the load is even, or if more is lost to prefixes that other servers have."""
        workload, servers = replayer.workload, replayer.base.servers
        loads = Counter(request.server_index for request in workload.requests if request.counts)
        busiest_share = max(loads.values()) / loads.total()
        if busiest_share * servers < _LEAST_IMBALANCE:
            return None
        reuses = [reuse for reuse in reuse_of(workload) if reuse.request.counts]
        size = workload.block_size
        scattered = sum(
            reuse.shared_tokens // size * size - reuse.server_tokens for reuse in reuses
        )
        if scattered >= sum(reuse.lost_tokens for reuse in reuses):
            return None
        return cls(busiest_share, max(0, servers - len(loads)))


class TwiceTheMemory(Change):
    """Double each server's GPU cache."""

    @classmethod
    def applies_to(cls, replayer: Replayer) -> bool:
        return _is_sized(replayer.base)

    def changed_setup(self, setup: Setup) -> Setup:
        return setup._replace(blocks=_scaled(setup.blocks, 2))


class NewTier(Change):
    """Give each server a CPU tier of `NEW_TIER_FACTOR` times its GPU cache.

    A tier has the GPU's blocks too, so doubling a small tier may gain nothing.
    """

    @classmethod
    def applies_to(cls, replayer: Replayer) -> bool:
        return _is_sized(replayer.base) and replayer.knows_tier and _has_small_tiers(replayer.base)

    def changed_setup(self, setup: Setup) -> Setup:
        return setup._replace(offload_blocks=_scaled(setup.blocks, NEW_TIER_FACTOR))


class TwiceTheTier(Change):
    """Double each server's offload tier. A tier with unknown rules keeps its size."""

    @classmethod
    def applies_to(cls, replayer: Replayer) -> bool:
        base = replayer.base
        has_large_tiers = not _has_small_tiers(base) and UNLIMITED not in base.offload_blocks
        return _is_sized(base) and has_large_tiers and replayer.knows_tier

    def changed_setup(self, setup: Setup) -> Setup:
        return setup._replace(offload_blocks=_scaled(setup.offload_blocks, 2))


class NoTier(Change):
    """Take the offload tier away, which shows what the tier is worth."""

    @classmethod
    def applies_to(cls, replayer: Replayer) -> bool:
        return _is_sized(replayer.base) and any(replayer.base.offload_blocks)

    def changed_setup(self, setup: Setup) -> Setup:
        return setup.changed(offload_blocks=0)


class TwiceTheServers(Change):
    """Double the fleet, and send the requests round-robin."""

    def changed_setup(self, setup: Setup) -> Setup:
        return setup.changed(servers=2 * setup.servers, routing=ROUND_ROBIN)


@dataclass(frozen=True)
class RoutingWith(Change):
    """Cache-aware routing together with more hardware."""

    hardware: Change

    @property
    def family(self) -> tuple[type, ...]:
        return (RoutingWith, *self.hardware.family)

    @classmethod
    def candidates(cls, replayer: Replayer) -> list[Change]:
        pairs: list[Change] = []
        if CacheAwareRouting.applies_to(replayer) and TwiceTheMemory.applies_to(replayer):
            pairs.append(cls(TwiceTheMemory()))
        return [*pairs, cls(TwiceTheServers())]

    def changed_setup(self, setup: Setup) -> Setup:
        return CacheAwareRouting().changed_setup(self.hardware.changed_setup(setup))


@dataclass(frozen=True)
class Together(Change):
    """Several changes at once."""

    changes: tuple[Change, ...]

    @property
    def kind(self) -> str:
        return self.changes[0].kind

    def changed_setup(self, setup: Setup) -> Setup:
        for change in self.changes:
            flags = dict(setup.flags)
            setup = change.changed_setup(setup)
            setup = setup._replace(flags=tuple((flags | dict(setup.flags)).items()))
        return setup


LIKELY_CHANGES = (CacheAwareRouting, TwiceTheMemory, NewTier, TwiceTheTier, NoTier, TwiceTheServers)


# Where nothing can be replayed, these changes get a bound in place of a figure.


class MoreRoom(Change):
    """More memory or a CPU tier, of no particular size."""


@dataclass(frozen=True)
class KeepMoreStates(Change):
    """Have a hybrid model keep more windows or Mamba states, as the diagnosis advises."""

    kind = "engine"
    unretained: Unretained


class IdealServing(Change):
    """Route each request to its prefix and evict nothing, for servers known only from a trace."""

    kind = "routing"


def _is_sized(setup: Setup) -> bool:
    return UNLIMITED not in setup.blocks


def _has_small_tiers(setup: Setup) -> bool:
    """Whether twice today's tiers, if there are any, would be smaller than a new tier."""
    return 2 * sum(setup.offload_blocks) < NEW_TIER_FACTOR * sum(setup.blocks)


def _scaled(sizes: tuple[int, ...], factor: int) -> tuple[int, ...]:
    return tuple(min(UNLIMITED, size * factor) for size in sizes)
