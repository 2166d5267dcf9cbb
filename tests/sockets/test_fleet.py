"""Servers that come and go, with vLLM's own publisher behind each."""

import json
import socket
from urllib.parse import urlsplit

import pytest

from tests.plain.gateway import answering
from tests.sockets.network import Follower, Publisher
from vllm_kvevents import Health, Source, Subscriber
from vllm_kvevents.updates import Batch, Gap, StreamId, Trouble

TIMEOUT = 0.5


@pytest.fixture
def server(use, tmp_path):
    def start(block_hash):
        """A server that holds one block. Its `reply` to discovery can be changed."""
        engine = use(Publisher(f"ipc://{tmp_path}/{block_hash}"))
        engine.store([block_hash])
        engine.reply = {"0": {"endpoint": engine.live, "replay_endpoint": engine.replay}}
        engine.url = use(answering(lambda: engine.reply))
        return engine

    return start


def until_following(follower, *engines):
    mirror = follower.mirror

    def exact_ones():
        return {each for each in mirror.streams() if mirror.health(each) is Health.EXACT}

    wanted = {StreamId(engine.url) for engine in engines}
    follower.until(lambda: set(mirror.streams()) == exact_ones() == wanted)
    assert {each for each in range(10) if each in mirror} == set().union(*(e.held for e in engines))


def until_trouble(follower, words):
    follower.updates.clear()
    follower.until(lambda: any(words in trouble.reason for trouble in follower.of(Trouble)))
    return follower.of(Trouble)[-1]


def test_add_and_remove(use, server):
    first, second = server(1), server(2)
    subscriber = use(Subscriber(timeout=TIMEOUT))
    follower = Follower(subscriber)
    subscriber.add(f"{first.url},{second.url}")
    until_following(follower, first, second)
    subscriber.remove(first.url.upper() + "/")
    until_following(follower, second)
    assert follower.of(Gap) == [Gap(StreamId(first.url), 0, "it was removed", left=True)]
    with pytest.raises(ValueError, match="is not followed"):
        subscriber.remove([second.url, first.url])
    first.store([3])
    subscriber.add(first.url)
    until_following(follower, first, second)


def test_a_failed_add_adds_nothing(use, server, tmp_path):
    engine = server(1)
    subscriber = use(Subscriber())
    with pytest.raises(OSError, match="cannot bind"):
        subscriber.add([engine.url, Source(f"ipc://{tmp_path}/absent/live", bind=True)])
    with pytest.raises(ValueError, match="is not followed"):
        subscriber.remove(engine.url)


def test_a_file_is_followed_through_changes_and_bad_moments(use, server, tmp_path):
    first, second, third = server(1), server(2), server(3)
    path = tmp_path / "targets.json"

    def targets(*engines):
        return json.dumps([{"targets": [urlsplit(engine.url).netloc for engine in engines]}])

    follower = Follower(use(Subscriber([f"file:{path}", third.url], timeout=TIMEOUT)))
    until_trouble(follower, "No such file")
    path.write_text(targets(first, second, third))
    until_following(follower, first, second, third)
    with pytest.raises(ValueError, match="comes from file:"):
        follower.subscriber.remove(first.url)

    path.write_text(targets(second)[:-5])
    assert "Keeping the last list, of 3" in until_trouble(follower, "half-written").reason
    follower.settle(2 * TIMEOUT)
    until_following(follower, first, second, third)

    path.write_text(targets(second))
    assert until_trouble(follower, "it lists 1 source").settled
    until_following(follower, second, third)
    follower.subscriber.remove(f"file:{path}")
    until_following(follower, third)


def test_a_name_is_followed_through_failed_look_ups_and_down_to_no_server(use, server, monkeypatch):
    """The name's answers are scripted here. `make test-hosts` has a real DNS server."""
    engine = server(1)
    look_up = socket.getaddrinfo
    failure = None

    def scripted(host, *args, **options):
        if host == "fleet.test" and failure:
            raise socket.gaierror(failure, "scripted")
        return look_up("127.0.0.1" if host == "fleet.test" else host, *args, **options)

    monkeypatch.setattr(socket, "getaddrinfo", scripted)
    source = f"dns+http://fleet.test:{urlsplit(engine.url).port}"
    follower = Follower(use(Subscriber(source, timeout=TIMEOUT)))
    until_following(follower, engine)
    for failure in (socket.EAI_AGAIN, socket.EAI_NONAME):  # noqa: B007
        until_trouble(follower, "Keeping the last list, of 1")
        follower.settle(2 * TIMEOUT)
        until_following(follower, engine)
    engine.reply = 503
    engine.stop()
    until_following(follower)
    engine.start()


def test_one_server_is_followed_once_under_any_name(use, server):
    engine = server(1)
    alias = use(answering(lambda: engine.reply))
    spellings = [engine.url, engine.url + "/", engine.url.replace("http://127.0.0.1", "LOCALHOST")]
    follower = Follower(use(Subscriber(spellings, timeout=TIMEOUT)))
    until_following(follower, engine)
    follower.subscriber.add(alias)
    assert until_trouble(follower, "followed once").settled
    engine.store([2])
    follower.settle(TIMEOUT)
    assert [update.stream.source for update in follower.of(Batch)] == [engine.url]
    follower.subscriber.remove(engine.url)
    engine.url = alias
    until_following(follower, engine)


def test_an_endpoint_that_passes_to_another_server_is_not_kept_by_the_first(use, server):
    engine = server(1)
    follower = Follower(use(Subscriber(engine.url, timeout=TIMEOUT)))
    until_following(follower, engine)
    reply, engine.reply = engine.reply, 502
    engine.restart()
    engine.store([2])
    engine.url = use(answering(lambda: reply))
    follower.subscriber.add(engine.url)
    until_following(follower, engine)
