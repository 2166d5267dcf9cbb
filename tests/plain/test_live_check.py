"""A live `check` of stand-in servers: their history, and how long the watch goes on."""

import contextlib
import threading
import time
from collections import defaultdict

import msgspec
import pytest
import zmq

from tests import internals
from tests.plain.lru_fleet import Fleet, Traffic, chats
from vllm_kvevents import Source, analysis
from vllm_kvevents.updates import Batch

FAST = Traffic(requests_per_second=100, median_pause=1, has_clock=lambda time: True)


def _move_times(event, seconds):
    replace = msgspec.structs.replace
    if event.admission:
        event.admission = replace(event.admission, arrived_at=event.admission.arrived_at + seconds)
    if ending := getattr(event, "ending", None):
        at = ending.ended_at + seconds
        event.ending = replace(ending, first_token_at=at, ended_at=at)


@contextlib.contextmanager
def serving(fleet, traffic, *, before, after=0, replays=None):
    """Yields the sources of a fleet that has served for `before` seconds, and goes on for `after`.

    `replays` says for each server for how many seconds back it replays. None is no replay endpoint.
    """
    context, stop = zmq.Context(), threading.Event()
    live = {server.stream: context.socket(zmq.PUB) for server in fleet.servers}
    routers = {stream: context.socket(zmq.ROUTER) for stream in live}
    for socket in (*live.values(), *routers.values()):
        socket.sndhwm = 0
        socket.bind("tcp://127.0.0.1:0")
    updates = fleet.updates(chats(traffic, before + after), since=0 if replays else before)
    batches = [update for update in updates if isinstance(update, Batch)]
    epoch = time.time() - before
    reach = dict(zip(live, replays or (), strict=False))
    sent = defaultdict(list)

    def answer_replays():
        for stream, router in routers.items():
            while router.poll(0):
                client, _, start = router.recv_multipart()
                for frames in sent[stream]:
                    if frames[1] >= start:
                        router.send_multipart([client, b"", *frames])
                router.send_multipart([client, b"", b"", b"\xff" * 8, b""])

    def send(update):
        at, update.batch.ts = update.batch.ts, epoch + update.batch.ts
        for event in update.batch.events:
            _move_times(event, epoch)
        frames = [b"", update.seq.to_bytes(8), msgspec.msgpack.encode(update.batch)]
        if at >= before - reach.get(update.stream, 0):
            sent[update.stream].append(frames)
        if at >= before:
            live[update.stream].send_multipart(frames)

    def publish(coming):
        while not stop.wait(0.005):
            answer_replays()
            while coming and epoch + coming[-1].batch.ts < time.time():
                send(coming.pop())

    coming = batches[::-1]
    while coming and coming[-1].batch.ts < before:
        send(coming.pop())
    thread = threading.Thread(target=publish, args=(coming,))
    thread.start()
    try:
        yield [
            Source(
                socket.last_endpoint.decode(),
                replay=routers[stream].last_endpoint.decode() if replays else None,
            )
            for stream, socket in live.items()
        ]
    finally:
        stop.set()
        thread.join()
        context.destroy(0)


def gain(check, word):
    (action,) = [action for action in check.actions if word in action.what]
    return 100 * action.saved_tokens / check.prompt_tokens


def test_the_histories_of_several_servers_are_judged_in_the_order_of_time():
    fleet = Fleet(3, 800)
    with serving(fleet, FAST, before=8, replays=[8, 8, 8]) as sources:
        check = analysis.check(sources, duration=3)
    assert (check.requests, check.settled, check.unseen) == (len(fleet.hits), True, [])
    assert [found.kind for action in check.actions for found in action.breaks] == ["changing_text"]
    twice = Fleet(3, 1600).hit_rate(calls=chats(FAST, 8))
    assert gain(check, "memory") == pytest.approx(twice - fleet.hit_rate(), abs=0.3)


def test_history_counts_only_from_when_every_server_has_it():
    fleet = Fleet(2, 800)
    with serving(fleet, FAST, before=8, replays=[8, 3]) as sources:
        check = analysis.check(sources, duration=3)
    assert check.requests == pytest.approx(sum(at >= 5 for at, *_ in fleet.hits), abs=2)
    assert check.unseen == []


def test_a_history_that_is_too_large_loses_its_oldest_part(monkeypatch):
    internals.set_limit(monkeypatch, "blocks of a held history", 10_000)
    fleet = Fleet(2, 800)
    with serving(fleet, FAST, before=8, replays=[8, 8]) as sources:
        check = analysis.check(sources, duration=3)
    assert 100 < check.requests < 0.7 * len(fleet.hits)
    latest = fleet.hits[-check.requests :]
    assert check.hit_tokens == pytest.approx(sum(hit for *_, hit in latest), rel=0.02)
    assert check.unseen == []


def test_a_watch_gives_a_first_answer_and_goes_on_until_the_gains_have_settled(monkeypatch):
    internals.set_limit(monkeypatch, "seconds of a first watch", 3)
    first_answers, shown = [], []
    with serving(Fleet(2, 400), FAST, before=5, after=60) as sources:
        check = analysis.check(sources, first_answer=first_answers.append, progress=shown.append)
    (first,) = first_answers
    assert (first.settled, check.settled) == (False, True)
    assert first.requests < check.requests
    assert shown == sorted(shown)


def test_a_watch_that_cannot_settle_ends_at_its_limit(monkeypatch):
    internals.set_limit(monkeypatch, "seconds of a first watch", 2)
    internals.set_limit(monkeypatch, "seconds of a watch", 4)
    with serving(Fleet(2, 10**5), FAST, before=3, after=20) as sources:
        check = analysis.check(sources)
    assert (check.settled, check.unseen) == (False, [])
    assert check.watch_seconds > 10


def test_a_fleet_that_is_too_fast_is_sampled(monkeypatch):
    internals.set_limit(monkeypatch, "units of a burst", 300)
    traffic = FAST._replace(requests_per_second=1500, median_pause=0.3)
    fleet = Fleet(4, 8000)
    with serving(fleet, traffic, before=3, replays=[3] * 4) as sources:
        check = analysis.check(sources, duration=6)
    assert check.sample > 1
    assert (check.requests, check.hit_tokens) == (
        len(fleet.hits),
        sum(hit[2] for hit in fleet.hits),
    )
