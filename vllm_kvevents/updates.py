"""What a subscriber yields: each stream's batches, and notices of all else that happens."""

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
        topic: the ZMQ topic of the stream's messages.
    """

    source: str
    rank: int = 0
    topic: str = ""

    def __str__(self) -> str:
        name = f"{self.source} rank {self.rank}"
        return f"{name} topic {self.topic}" if self.topic else name


class Batch(msgspec.Struct, frozen=True):
    """The next batch of a stream. Batches come in order and once. Heartbeats are left out.

    Attributes:
        stream: the engine that sent the batch.
        seq: the batch's sequence number.
        batch: the events.
        key_id: empty, unless the batch comes from a recording that hides its hashes under a key.
            Then this is the key's name.
    """

    stream: StreamId
    seq: int
    batch: KVEventBatch
    key_id: str = ""


class Snapshot(msgspec.Struct, frozen=True):
    """The whole cache, in place of missed batches. It replaces all that was known of the stream.

    Attributes:
        stream: the engine that holds the cache.
        seq: the last batch that the snapshot covers, or -1 if the engine had sent none.
        batches: events that build this cache from an empty one. They are not new work.
        carried: the snapshot starts a file of a longer recording. Such a snapshot has every hash,
            but no tokens, and does not say which block follows which.
        joined: the engine was running before the subscriber followed it, so nothing was lost.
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
        stream: the engine that sent the batches.
        missed: the number of lost batches, or None if the number is unknown.
        reason: why the batches cannot be recovered.
        left: the stream has left the fleet, so forget it. `missed` is then 0 if the stream was in
            step to the end. A stream that comes back starts over as a new stream.
        joined: nothing was lost. The engine sent the batches before the subscriber followed it.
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
    """A stream has caught up with its engine. A new stream is stale until its first `Synced`.

    Attributes:
        stream: the stream.
        cache_unknown: the engine is idle and has no replay, so the contents of its cache are not
            known. If the next batch is number 0, the cache was empty.
    """

    stream: StreamId
    cache_unknown: bool = False


class Trouble(msgspec.Struct, frozen=True):
    """A source sends nothing, or sends messages that cannot be used.

    Attributes:
        source: the source's address, as in `StreamId`.
        reason: the likely cause.
        settled: any earlier trouble is over, and the source needs no attention. The source has
            left the fleet, repeats another source, or can be reached again.
    """

    source: str
    reason: str
    settled: bool = False


Notice = Gap | Restarted | Stale | Synced | Trouble
Update = Batch | Snapshot | Notice
