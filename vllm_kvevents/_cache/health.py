"""How far a stream can be trusted, and how its publisher says so."""

from enum import StrEnum

from ..schema import BlockHash, BlockRemoved


class Health(StrEnum):
    """How far a mirror of one stream can be trusted."""

    EXACT = "exact"
    """The mirror equals the engine's cache as of the last batch."""
    PARTIAL = "partial"
    """Events were lost. Every block in the mirror is resident, but the engine may hold more."""
    STALE = "stale"
    """The stream is silent, behind or being repaired. The mirror may be out of date."""


# A snapshot of a partial cache includes an event of this type. No decoder knows the type, so every
# mirror that takes the snapshot becomes partial too.
EARLIER_LOSS = "kvevents:earlier-loss"

_BY_MEDIUM: dict[str | None, Health] = {f"kvevents:{health}": health for health in Health}
# The bytes of "kv:exact", "kv:parti" and "kv:stale". No block has one of these hashes.
_HASHES = {health: int.from_bytes(f"kv:{health}".encode()[:8]) for health in Health}
_BY_HASH: dict[BlockHash, Health] = {value: health for health, value in _HASHES.items()}


def health_report(health: Health) -> BlockRemoved:
    """The event by which a publisher states the health of its stream, until its next report.

    The report is a removal of no blocks, because routers refuse a batch with an unknown event
    type or key.
    """
    return BlockRemoved([], f"kvevents:{health}")


def health_report_for_routers(health: Health) -> BlockRemoved:
    """A report that vllm-router accepts. It needs a hash, so this removes one that no cache has."""
    return BlockRemoved([_HASHES[health]], "GPU")


def reported_health(event: BlockRemoved) -> Health | None:
    """The health that a report of either form states, or None for any other removal."""
    hashes = event.block_hashes
    return _BY_HASH.get(hashes[0]) if hashes else _BY_MEDIUM.get(event.medium)
