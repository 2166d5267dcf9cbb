"""The relay's real feed, with a router and a mirror in the place of its sockets."""

import threading

from msgspec import msgpack

from tests.plain.simulation import STREAM, copies_in
from vllm_kvevents import CacheMirror, Health
from vllm_kvevents._publish.feed import Feed, Outputs
from vllm_kvevents._publish.routers import ANY_ROUTER, ROUTERS
from vllm_kvevents._publish.served_stream import ReplayBuffer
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
    """It is its own publisher, and other subscribers keep joining it."""

    def __init__(self, router=None):
        self.lock = threading.RLock()
        self.buffer = ReplayBuffer(0)
        self.log = []
        self.router = Router()
        self.mirror = CacheMirror()
        self.mirror.apply(Synced(STREAM))
        self._direct = CacheMirror()
        self._updates = 0
        needs = ROUTERS.get(router, ANY_ROUTER)
        outputs = Outputs("inproc://out", replay="inproc://replay", needs=needs)
        super().__init__(STREAM, outputs, self.log.append)

    def _open_publisher(self):
        return self

    def start(self):
        assert self.mirror.health(STREAM) is Health.STALE

    def send(self, ts, events):
        """After any batch, an exact mirror has what the relay knows. Empty is no exception."""
        batch = decode(msgpack.encode([ts, events]))
        self.mirror.apply(Batch(STREAM, 0, batch))
        for event in batch.events:
            self.router.take(event)
        if self.mirror.health(STREAM) is Health.EXACT:
            assert self._direct.health(STREAM) is Health.EXACT
            assert copies_in(self.mirror).keys() == copies_in(self._direct).keys()

    def take(self, update, direct):
        """Relay an update that the mirror `direct` has applied, and compare the two sides."""
        self._direct = direct
        if isinstance(update, Batch):
            self.forward([update])
        else:
            self.notify(update)
        self._updates += 1
        if self._updates % 25 == 0:
            self._announce()
        health = self.mirror.health(STREAM)
        assert health is direct.health(STREAM)
        if health is not Health.STALE:
            assert self.router.blocks == copies_in(direct).keys()
            assert copies_in(self.mirror) == dict.fromkeys(self.router.blocks, 1)
