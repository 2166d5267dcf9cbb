"""How far a stream can be trusted, and how its publisher says so."""

from enum import StrEnum

from ..schema import BlockHash, BlockRemoved


class Health(StrEnum):
    """How far a mirror of one stream can be trusted."""

    EXACT = "exact"
    """It equals the engine's cache as of the last batch."""
    PARTIAL = "partial"
    """Events were lost. What it holds is resident, but more may be."""
    STALE = "stale"
    """The stream is silent, behind or being repaired. What it holds may be out of date."""


# The type of an event in a snapshot of a partial cache. No decoder knows it, which makes every
# mirror of that snapshot partial too.
EARLIER_LOSS = "kvevents:earlier-loss"

_BY_MEDIUM: dict[str | None, Health] = {f"kvevents:{health}": health for health in Health}
# The bytes of "kv:exact", "kv:parti" and "kv:stale". No block has one of these hashes.
_HASHES = {health: int.from_bytes(f"kv:{health}".encode()[:8]) for health in Health}
_BY_HASH: dict[BlockHash, Health] = {each: health for health, each in _HASHES.items()}


def health_report(health: Health) -> BlockRemoved:
    """The event by which a publisher states the health of what it sends, until its next one.

    It is a removal of no blocks, because routers refuse a batch with an unknown event or key.
    """
    return BlockRemoved([], f"kvevents:{health}")


def health_report_for_routers(health: Health) -> BlockRemoved:
    """The same as the removal of a block that no cache has, since vllm-router needs a hash."""
    return BlockRemoved([_HASHES[health]], "GPU")


def reported_health(event: BlockRemoved) -> Health | None:
    """The health that a report of either form states, or None for any other removal."""
    hashes = event.block_hashes
    return _BY_HASH.get(hashes[0]) if hashes else _BY_MEDIUM.get(event.medium)
