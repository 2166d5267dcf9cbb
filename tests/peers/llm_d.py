"""A consumer that follows the rules of llm-d's subscriber, which is written in Go.

The rules are those of `pkg/kvevents/zmq_subscriber.go` in llm-d-router, with `replaySocketPort`
set. Its index counts copies, and a clear empties every tier.
"""

import time
from collections import Counter

import zmq
from msgspec import msgpack

COOLDOWN_SECONDS = 30  # after a failed replay


class LlmD:
    def __init__(self, endpoint, replay):
        self.copies = Counter()
        self.failed_replays = 0
        self._replay_endpoint = replay
        self._applied = None  # the number of the last batch that was indexed
        self._heard = None  # and that of the last live message
        self._no_replay_until = 0
        self._socket = zmq.Context.instance().socket(zmq.SUB)
        self._socket.rcvtimeo = 20_000
        self._socket.subscribe(b"")
        self._socket.connect(endpoint)
        self._replay(0)

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self._socket.close(0)

    def read(self):
        """Take the live messages that have arrived. Returns the hashes in the index."""
        while self._socket.poll(20):
            self.take_one()
        return {block_hash for _, block_hash in self.copies}

    def take_one(self):
        """Wait for a live message, and act on it."""
        _, number, payload = self._socket.recv_multipart()
        seq = int.from_bytes(number)
        heard_before = self._heard
        self._heard = seq
        if seq == heard_before:
            return
        went_back = heard_before is not None and seq < heard_before
        if went_back:
            self._forget(cooldown=0)
            self._replay(0)
        may_replay = time.monotonic() >= self._no_replay_until
        has_just_tried = went_back and self._applied is None
        if seq > self._expected() and may_replay and not has_just_tried:
            self._replay(self._expected())
        if seq == self._expected():
            self._apply(seq, payload)

    def _expected(self):
        return 0 if self._applied is None else self._applied + 1

    def _replay(self, start):
        with zmq.Context.instance().socket(zmq.DEALER) as dealer:
            dealer.linger = 0
            dealer.connect(self._replay_endpoint)
            dealer.send_multipart([b"", start.to_bytes(8)])
            expected = start
            while dealer.poll(6000):
                _, _, seq, payload = dealer.recv_multipart()
                if not payload and (expected > start or start == 0):
                    return
                if int.from_bytes(seq) != expected:
                    break
                self._apply(expected, payload)
                expected += 1
        self.failed_replays += 1
        self._forget(COOLDOWN_SECONDS)

    def _forget(self, cooldown):
        self.copies.clear()
        self._applied = None
        self._no_replay_until = time.monotonic() + cooldown

    def _apply(self, seq, payload):
        self._applied = seq
        for event in msgpack.decode(payload)[1]:
            keys = [(event["medium"], each) for each in event.get("block_hashes", ())]
            if event["type"] == "BlockStored":
                self.copies.update(keys)
            elif event["type"] == "BlockRemoved":
                self.copies -= Counter(keys)
            else:
                self.copies.clear()
