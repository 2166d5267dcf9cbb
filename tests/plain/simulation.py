"""An engine and a faulty network in simulated time, around the real tracker and mirror."""

import heapq
import itertools
import random
from collections import Counter, deque

from vllm_kvevents import CacheMirror, Health
from vllm_kvevents._subscribe.tracker import Tracker
from vllm_kvevents._subscribe.tracker_state import Message
from vllm_kvevents.schema import AllBlocksCleared, BlockRemoved, BlockStored, KVEventBatch
from vllm_kvevents.updates import Batch, Restarted, StreamId

STREAM = StreamId("simulated")
HASHES = range(40)
TICK = 0.05


class Process:
    """One run of an engine."""

    def __init__(self, number, buffer_steps, with_id):
        self.id = number.to_bytes(16) if with_id else None
        self.copies = Counter()
        self.buffer = deque(maxlen=buffer_steps)
        self.next_seq = 0
        self.sent_at = 0.0

    def event(self, pick):
        """Change the cache at random. `copies` counts each (medium, hash)."""
        medium = pick.choice(("GPU", "GPU", "CPU"))
        held = sorted(block_hash for place, block_hash in self.copies.elements() if place == medium)
        if pick.random() < 0.03:  # a reset. That of an offload tier names its blocks
            self.copies -= Counter((medium, block_hash) for block_hash in held)
            return AllBlocksCleared() if medium == "GPU" else BlockRemoved(held, medium)
        if held and pick.random() < 0.5:
            hashes = pick.sample(held, min(len(held), 3))
            if medium == "GPU" and pick.random() < 0.3:
                return BlockStored(hashes, None, [], 0, medium=medium, origin="REUSED")
            self.copies -= Counter((medium, block_hash) for block_hash in hashes)
            return BlockRemoved(hashes, medium)
        hashes = pick.sample(HASHES, 3)
        self.copies.update((medium, block_hash) for block_hash in hashes)
        return BlockStored(hashes, None, [], 0, medium=medium, origin="NEW")

    def state(self):
        """Its cache as a snapshot's batch."""
        copies = self.copies.elements()
        return KVEventBatch(0, [BlockStored([each], None, [], 0, medium=at) for at, each in copies])


def copies_in(mirror):
    places = ((each, place) for each in HASHES for place in mirror.locate(each))
    return Counter({(place.medium, each): place.copies for each, place in places})


class Simulation:
    """With `relay`, that is given every update too, and is told when the engine is gone."""

    def __init__(self, seed, *, replay, snapshot, relay=None):
        self.relay = relay
        self.pick = pick = random.Random(seed)
        self.now = 0.0
        self.notices = Counter()
        self.mirror = CacheMirror()
        self.drops, self.duplicates, self.delays = (pick.choice((0, 0.05, 0.3)) for _ in range(3))
        self._buffer_steps = pick.choice((3, 20, 10_000))
        # Behind a proxy a restart breaks no connection. That can be told from the stream only
        # with a publisher id, or with a replay that reaches back.
        can_tell = snapshot or (replay and self._buffer_steps == 10_000)
        self._sees_disconnects = not can_tell or pick.random() < 0.5
        self._with_id = snapshot
        self._counter = itertools.count()
        self._timeline = []
        self._truth_after = {}
        self._last_seq = -1
        self._faulty = True
        self._blackout = 0
        self._request = self._tracker = self.process = None
        self._start_process()
        self._at(pick.choice((0, 0, 2)), self._subscribe, replay, snapshot)

    def run(self):
        """Eight seconds of traffic and faults, then quiet until every timeout has passed."""
        for _ in range(160):
            self._act()
            self._advance(TICK)
        self._faulty = False
        for _ in range(400 if self._with_id else 80):
            self._advance(0.25)
        return self.mirror.health(STREAM)

    def mirrored(self):
        return copies_in(self.mirror)

    def _at(self, delay, action, *args):
        heapq.heappush(self._timeline, (self.now + delay, next(self._counter), action, args))

    def _advance(self, seconds):
        end = self.now + seconds
        while self._timeline and self._timeline[0][0] <= end:
            due, _, action, args = heapq.heappop(self._timeline)
            self.now = max(due, self.now + 1e-9)
            action(*args)
            self._send_request()
        self.now = max(end, self.now + 1e-9)
        if self._with_id and self.process and self.now - self.process.sent_at >= 1:
            self._publish([])
        if self._tracker:
            is_due = self.now >= self._tracker.next_tick_at()
            before = self.notices.total(), self._tracker.request
            self._tracker.tick(self.now)
            assert is_due or before == (self.notices.total(), self._tracker.request)
            if self.relay and self._tracker.engine_is_gone(self.now):
                self.relay.withdraw()
            self._send_request()

    def _chance(self, probability):
        return self._faulty and self.pick.random() < probability

    # The engine

    def _act(self):
        if self.process is None:
            return
        if self._chance(0.012):
            old_length, self.process = self.process.next_seq, None
            if self._sees_disconnects and self._tracker:
                self._tracker.disconnected(self.now)
            # The new process may run unheard up to, or past, where the old one stopped.
            unheard = self.pick.choice((0, 0, old_length, old_length + 3))
            return self._at(self.pick.choice((0.2, 1, 7)), self._start_process, unheard)
        if self._chance(0.01):
            self._blackout = self.pick.choice((2, 10, 50))
        for _ in range(self.pick.choice((0, 0, 0, 1, 1, 4))):
            self._publish([self.process.event(self.pick)])

    def _start_process(self, unheard=0):
        self.process = Process(next(self._counter), self._buffer_steps, self._with_id)
        self._blackout = unheard
        for _ in range(unheard):
            self._publish([self.process.event(self.pick)])

    def _publish(self, events):
        process, checksum = self.process, next(self._counter)
        batch = KVEventBatch(self.now + checksum * 1e-9, events, 0, process.id)
        message = Message(process.next_seq, batch, checksum, 100)
        process.next_seq, process.sent_at = process.next_seq + 1, self.now
        process.buffer.append(message)
        self._truth_after[id(batch)] = batch, process.copies.copy()
        self._blackout -= 1
        if self._faulty and self._blackout >= 0:
            return
        for _ in range((not self._chance(self.drops)) + self._chance(self.duplicates)):
            self._at(self._latency(), self._arrive, message)

    # The network

    def _latency(self):
        return self.pick.uniform(0, 1.5) if self._chance(self.delays) else 0.001

    def _arrive(self, message):
        if self._tracker:
            self._tracker.live(message, self.now)

    def _send_request(self):
        if self._tracker and self._tracker.request is not self._request:
            self._request = self._tracker.request
            if self._request and not self._chance(self.drops / 3):
                self._at(self._latency(), self._answer, self._request)

    def _answer(self, request):
        process, tracker, delay = self.process, self._tracker, self._latency()
        if process is None:  # ZMQ holds the request until the next process is up
            return self._at(0.1, self._answer, request)
        if request.start is None and self._chance(0.2):
            replies = [(tracker.snapshot_refused,)]
        elif request.start is None:
            state = process.state()
            replies = [(tracker.snapshot, process.next_seq - 1, process.id, [state])]
        else:
            replies = [(tracker.replayed, m) for m in process.buffer if m.seq >= request.start]
            replies.append((tracker.replay_ended,))
            if self._chance(self.drops):  # a full queue drops a stretch, never the first
                first = self.pick.randint(1, len(replies))
                del replies[first : first + 5]
        for reply in replies:
            self._at(delay, self._reply, request, *reply)

    def _reply(self, request, handle, *args):
        if self._tracker.request is request:
            handle(*args, self.now)

    # The subscriber

    def _subscribe(self, replay, snapshot):
        self._tracker = Tracker(
            STREAM.source,
            self._on_update,
            self.now,
            timeout=5,
            has_replay=replay,
            has_snapshot=snapshot,
            stream=STREAM,
        )

    def _on_update(self, update):
        self.notices[type(update).__name__] += 1
        self.mirror.apply(update)
        if self.relay:
            self.relay.take(update, self.mirror)
        if isinstance(update, Restarted):
            self._last_seq = -1
        elif isinstance(update, Batch):
            assert update.seq > self._last_seq, "batches come in order, once"
            self._last_seq = update.seq
            # On one connection nothing overtakes, and then "exact" is true at every moment.
            in_order = not (self.delays or self.duplicates)
            if in_order and self._sees_disconnects and self.mirror.health(STREAM) is Health.EXACT:
                assert self.mirrored() == self._truth_after[id(update.batch)][1]
