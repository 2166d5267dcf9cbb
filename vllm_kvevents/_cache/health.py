"""How far a stream can be trusted, and how its publisher says so."""

from enum import StrEnum

from ..schema import BlockRemoved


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


def health_report(health: Health) -> BlockRemoved:
    """The event by which a publisher states the health of what it sends, until its next one.

    It is a removal of no blocks, because routers refuse a batch with an unknown event or key.
    """
    return BlockRemoved([], f"kvevents:{health}")


def reported_health(event: BlockRemoved) -> Health | None:
    """The health that a `health_report` states, or None for any other removal."""
    return None if event.block_hashes else _BY_MEDIUM.get(event.medium)
