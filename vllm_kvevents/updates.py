"""What a subscriber yields: each stream's batches, and a notice for all else that befalls it."""

from typing import NamedTuple

import msgspec

from .schema import KVEventBatch

__all__ = [
    "Batch",
    "Gap",
    "Notice",
    "Restarted",
    "Snapshot",
    "Stale",
    "StreamId",
    "Synced",
    "Trouble",
    "Update",
]


class StreamId(NamedTuple):
    """One engine's stream: a data-parallel rank of a source.

    Attributes:
        source: the URL or endpoint as it was given, without any password.
        rank: the data-parallel rank.
        topic: the ZMQ topic of its messages.
    """

    source: str
    rank: int = 0
    topic: str = ""

    def __str__(self) -> str:
        return f"{self.source} rank {self.rank}" + (f" topic {self.topic}" if self.topic else "")


class Batch(msgspec.Struct, frozen=True):
    """The next batch of a stream. Batches come in order and once. Heartbeats are left out.

    Attributes:
        stream: the engine that sent it.
        seq: its sequence number.
        batch: its events.
        key_id: it comes from a recording that stores its hashes under the key with this name.
    """

    stream: StreamId
    seq: int
    batch: KVEventBatch
    key_id: str = ""


class Snapshot(msgspec.Struct, frozen=True):
    """The whole cache, in place of missed batches. It replaces all that was known of the stream.

    Attributes:
        stream: the engine whose cache it is.
        seq: the last batch that it covers, or -1 if the engine had sent none.
        batches: events that lead from an empty cache to this one. They are not new work.
        carried: it starts a file of a longer recording. It has every hash, but no tokens, and
            does not say which block follows which.
        joined: the engine was running before it was followed, so nothing was lost.
        key_id: as in `Batch`.
    """

    stream: StreamId
    seq: int
    batches: list[KVEventBatch]
    carried: bool = False
    joined: bool = False
    key_id: str = ""


class Gap(msgspec.Struct, frozen=True):
    """Batches are lost for good, so any block that was known may be gone.

    Attributes:
        stream: the engine that sent them.
        missed: how many, or None if that is unknown.
        reason: why they cannot be had.
        left: the stream has left the fleet, so forget it. `missed` is then 0 if it was in step
            to the end. If it ever comes back, it starts over as a new stream.
        joined: nothing was lost. The engine had sent those batches before it was followed.
    """

    stream: StreamId
    missed: int | None
    reason: str
    left: bool = False
    joined: bool = False


class Restarted(msgspec.Struct, frozen=True):
    """A new engine process took over `stream`, with an empty cache."""

    stream: StreamId


class Stale(msgspec.Struct, frozen=True):
    """`stream` is behind, or may be, until its next `Synced`. `reason` says why."""

    stream: StreamId
    reason: str


class Synced(msgspec.Struct, frozen=True):
    """A stream has caught up with its engine. A new stream is stale until its first one.

    Attributes:
        stream: the stream.
        cache_unknown: its engine is idle and has no replay, so what it holds is not known. If its
            next batch is number 0, it held nothing.
    """

    stream: StreamId
    cache_unknown: bool = False


class Trouble(msgspec.Struct, frozen=True):
    """A source gives nothing, or gives what cannot be used.

    Attributes:
        source: the source's address, as in `StreamId`.
        reason: the likely cause.
        settled: the source needs no attention, whatever was said of it before. It has left the
            fleet, repeats another source, or can be reached again.
    """

    source: str
    reason: str
    settled: bool = False


Notice = Gap | Restarted | Stale | Synced | Trouble
Update = Batch | Snapshot | Notice
