"""The relay's real feed, with a router and a mirror in the place of its sockets."""

import threading

from msgspec import msgpack

from tests.plain.simulation import STREAM, copies_in
from vllm_kvevents import CacheMirror, Health
from vllm_kvevents._publish.feed import Feed, Outputs
from vllm_kvevents.schema import BlockRemoved, BlockStored, decode
from vllm_kvevents.updates import Batch, Synced


class Router:
    """Keeps a set, and takes a clear to mean every tier, as Dynamo does."""

    def __init__(self):
        self.blocks = set()

    def take(self, event):
        if isinstance(event, BlockStored):
            self.blocks.update((event.medium, each) for each in event.block_hashes)
        elif isinstance(event, BlockRemoved):
            self.blocks.difference_update((event.medium, each) for each in event.block_hashes)
        else:
            self.blocks.clear()


class SimulatedRelay(Feed):
    """It is its own publisher."""

    def __init__(self):
        self.lock = threading.RLock()
        self.log = []
        self.router = Router()
        self.mirror = CacheMirror()
        self.mirror.apply(Synced(STREAM))
        super().__init__(STREAM, Outputs("inproc://out", replay="inproc://replay"), self.log.append)

    def _open_publisher(self):
        return self

    def send(self, ts, events):
        batch = decode(msgpack.encode([ts, events]))
        self.mirror.apply(Batch(STREAM, 0, batch))
        for event in batch.events:
            self.router.take(event)

    def take(self, update, direct):
        """Relay an update that the mirror `direct` has applied, and compare the two sides."""
        if isinstance(update, Batch):
            self.forward([update])
        else:
            self.notify(update)
        health = self.mirror.health(STREAM)
        assert health is direct.health(STREAM)
        if health is not Health.STALE:
            assert self.router.blocks == copies_in(direct).keys()
            assert copies_in(self.mirror) == dict.fromkeys(self.router.blocks, 1)
