"""Why a block had to be computed."""

from collections.abc import Mapping
from itertools import groupby
from typing import NamedTuple

import msgspec

from ..._cache.copies import TierId
from ..._cache.fleet import FleetCaches
from ..._requests.bounded import clip
from ...schema import BlockHash
from ...updates import StreamId
from .entries import Entry
from .stream_account import StreamAccount, TierAccount


class _Finding(NamedTuple):
    cause: str
    held_by: str | None = None  # the other tier or server


_Holder = tuple[set[BlockHash], _Finding]
_DUPLICATE = _Finding("duplicate")


class CauseFinder:
    """Looks each computed block up in the fleet's caches and in its own tier's evictions."""

    def __init__(self, fleet: FleetCaches, accounts: Mapping[StreamId, StreamAccount]) -> None:
        self._fleet = fleet
        self._accounts = accounts

    def split(
        self, account: StreamAccount, tier: TierAccount, whole: Entry, gained: list[BlockHash]
    ) -> list[Entry]:
        """Split a NEW store into runs of one cause. `gained` are its hashes that had no copy."""
        hashes = whole.hashes
        holders = self._holders(account, tier, hashes, gained)
        if not holders and not tier.evictions.has_any(hashes):
            whole.cause = "cold"
            return [whole]

        eviction_time = tier.evictions.get

        def find(block_hash: BlockHash) -> _Finding | float | None:
            """Who holds the block, or else when it was evicted."""
            for held, finding in holders:
                if block_hash in held:
                    return finding
            return eviction_time(block_hash)

        entries = []
        parent = whole.parent
        start = whole.start
        for found, same in groupby(hashes, find if holders else eviction_time):
            run = list(same)
            entries.append(_part(whole, run, parent, found))
            entries[-1].start = start
            parent = run[-1]
            start = None if start is None else start + len(run) * whole.block_size
        return entries

    def _holders(
        self,
        account: StreamAccount,
        tier: TierAccount,
        hashes: list[BlockHash],
        gained: list[BlockHash],
    ) -> list[_Holder]:
        """Places that hold `hashes` for the same group, with each hash's first cause first."""
        holders = []
        if len(gained) < len(hashes):
            holders.append((set(hashes).difference(gained), _DUPLICATE))
        for other, copies in account.cache.tiers.items():
            medium = clip(other.medium)
            if medium != tier.medium and _holds(account, other, tier.group, hashes):
                holders.append((copies.hashes, _Finding("other_tier", medium)))
        if len(self._accounts) == 1:
            return holders
        unexplained = set(gained)
        for stream in self._fleet.candidates_while_wanted(unexplained, but=account.stream):
            peer = self._accounts[stream]
            for other, copies in peer.cache.tiers.items():
                if _holds(peer, other, tier.group, hashes) and _could_serve(peer, account):
                    holders.append((copies.hashes, _Finding("other_server", str(stream))))
                    unexplained -= unexplained & copies.hashes
        return holders


def _could_serve(peer: StreamAccount, account: StreamAccount) -> bool:
    return not peer.went_stale and peer.engine.could_serve_for(account.engine)


def _holds(account: StreamAccount, tier: TierId, group: int, hashes: list[BlockHash]) -> bool:
    if tier.group != group:
        known = account.tiers.get((clip(tier.medium), tier.group))
        if known is None or not known.any_group:
            return False
    return not account.cache.tiers[tier].hashes.isdisjoint(hashes)


def _part(
    whole: Entry, hashes: list[BlockHash], parent: BlockHash | None, found: _Finding | float | None
) -> Entry:
    part = msgspec.structs.replace(
        whole,
        blocks=len(hashes),
        hashes=hashes,
        parent=parent,
        tokens=len(hashes) * whole.block_size,
    )
    if isinstance(found, _Finding):
        part.cause = found.cause
        part.held_by = found.held_by
    elif found is None:
        part.cause = "cold"
    else:
        part.cause = "evicted"
        part.evicted_seconds = max(0.0, whole.time - found)
    return part
