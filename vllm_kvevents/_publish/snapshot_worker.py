"""The process that keeps an engine's snapshots. It imports neither vLLM nor torch.

The engine sends the worker each batch's payload, or an empty message to ask for a snapshot. The
worker answers with one message of encoded events for each batch of the snapshot, and then an empty
message.
"""

import contextlib
import gc
import os
import signal
import socket
import threading
import time

import msgspec
from msgspec import Raw, msgpack

from .._cache.copies import TierId
from .._cache.stream_cache import DEFAULT_MAX_UNREMOVED_TOKENS, CacheListener, StreamCache
from .._fast_decoders import decode_with_raw_tokens
from ..schema import BlockHash, BlockStored
from .events import encode, stock_store
from .snapshot_store import SnapshotStore

LENGTH_BYTES = 8  # each message starts with its length
_NICENESS = 10  # if cores are scarce, the engine has priority


class _EncodedBatch(msgspec.Struct, array_like=True):
    ts: float
    events: list[Raw]


_split_batch = msgpack.Decoder(_EncodedBatch).decode


class SnapshotKeeper(CacheListener):
    """Follows an engine's stream from the first batch, and keeps the stores as they were sent."""

    def __init__(self, max_unremoved_tokens: int = DEFAULT_MAX_UNREMOVED_TOKENS) -> None:
        self.cache = StreamCache(self, max_unremoved_tokens=max_unremoved_tokens)
        self.cache.synced = True
        self.store = SnapshotStore(self.cache)
        self._encoded: dict[int, Raw] = {}  # the current batch's events, by `id` of each

    def apply(self, payload: bytes) -> None:
        """Take the engine's next batch."""
        encoded = _split_batch(payload).events
        batch = decode_with_raw_tokens(payload)
        if batch.unknown_events and len(encoded) > 1:
            # The decoder left events out, so `batch.events` and `encoded` do not line up.
            for event in encoded:
                self.apply(msgpack.encode(_EncodedBatch(0, [event])))
            return
        self._encoded = dict(zip(map(id, batch.events), encoded, strict=False))
        self.cache.apply_batch(batch)
        self.store.clean_up_if_due()

    def stored(self, event: BlockStored, tier: TierId, gained: list[BlockHash]) -> None:
        if event.origin != "REUSED":
            # Without the copy, the store would keep its whole payload alive.
            self.store.retain_store(tier, event, self._encoded[id(event)].copy())
        elif gained:  # the cache is partial, and has learnt of these blocks from a hit
            store = stock_store(event)
            self.store.retain_store(tier, store, encode(store))


def framed(message: bytes | Raw) -> tuple[bytes, bytes | Raw]:
    """The two parts to send for a message: its length, and the message."""
    return len(message).to_bytes(LENGTH_BYTES), message


def main(descriptor: int, engine_pid: int) -> None:
    """Serve the engine at the other end of the socket, until the engine is gone."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the engine to act on
    os.nice(_NICENESS)
    # Each garbage collection would walk every hash, and the worker makes almost no cycles.
    gc.set_threshold(1_000_000)
    threading.Thread(target=_exit_with, args=(engine_pid,), daemon=True).start()
    with socket.socket(fileno=descriptor) as engine, contextlib.suppress(ConnectionError):
        _serve(engine)
    os._exit(0)  # freeing a large cache object by object takes seconds


def _serve(engine: socket.socket) -> None:
    keeper = SnapshotKeeper()
    incoming = engine.makefile("rb", buffering=1 << 20)
    while header := incoming.read(LENGTH_BYTES):
        length = int.from_bytes(header)
        if length == 0:
            for events in keeper.store.state().snapshot():
                engine.sendall(b"".join(framed(events)))
            engine.sendall(b"".join(framed(b"")))
            continue
        payload = incoming.read(length)
        if len(payload) < length:
            return
        keeper.apply(payload)


def _exit_with(engine_pid: int) -> None:
    """Exit when the engine does. A fork of the engine could keep the socket open."""
    while os.getppid() == engine_pid:
        time.sleep(1)
    os._exit(0)
