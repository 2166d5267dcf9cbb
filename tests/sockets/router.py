"""A stand-in for a router that follows the relay."""

import zmq
from msgspec import msgpack
from vllm.distributed import kv_events


class Router:
    """Keeps a set, with vLLM's own decoder."""

    def __init__(self, endpoint, bind=False):
        self.blocks, self.messages = set(), []
        self._socket = zmq.Context.instance().socket(zmq.SUB)
        self._socket.rcvhwm = 10
        self._socket.subscribe(b"")
        (self._socket.bind if bind else self._socket.connect)(endpoint)

    def read(self):
        while self._socket.poll(20):
            topic, seq, payload = self._socket.recv_multipart()
            self.messages.append((topic, int.from_bytes(seq), payload[:1000]))
            for event in msgpack.decode(payload, type=kv_events.KVEventBatch).events:
                if isinstance(event, kv_events.BlockStored):
                    self.blocks.update(event.block_hashes)
                elif isinstance(event, kv_events.BlockRemoved):
                    self.blocks.difference_update(event.block_hashes)
                else:
                    self.blocks.clear()
        return self.blocks

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self._socket.close(0)
