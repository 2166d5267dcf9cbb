"""A `--scheduler-cls` may wrap any hooked method in any way, and the stream stays the same."""

import functools

import pytest
from msgspec import structs
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import RequestStatus

from tests.harness.connectors import Load, scripted
from tests.harness.engine import Engine
from tests.harness.groups import full
from vllm_kvevents.schema import decode

HOOKED = (
    "_free_request",
    "_handle_invalid_blocks",
    "_update_from_kv_xfer_finished",
    "_update_request_as_session",
    "_update_waiting_for_remote_kv",
    "reset_connector_cache",
    "reset_prefix_cache",
)


def hide_signature(method):
    return lambda self, *args, **kwargs: method(self, *args, **kwargs)


def keep_signature(method):
    return functools.wraps(method)(hide_signature(method))


def rename_first(method):
    def wrapper(self, first, *args, **kwargs):
        return method(self, first, *args, **kwargs)

    return method if method.__name__.startswith("reset") else wrapper


def subclass(base, wrap):
    return type("Wrapped", (base,), {name: wrap(getattr(base, name)) for name in HOOKED})


def with_a_lock(method):
    """Its result claims to take a `lock`, which no caller passes."""

    @functools.wraps(method)
    def wrapper(self, *args, **kwargs):
        return method(self, "lock", *args, **kwargs)

    return wrapper


class PassesOn(Scheduler):
    def _free_request(self, request, *args, **kwargs):
        return super()._free_request(request, *args, **kwargs)


class KeywordOnly(Scheduler):
    def _free_request(self, req, *, reason=None, **kwargs):
        return super()._free_request(req, **kwargs)


class Decorated(Scheduler):
    @with_a_lock
    def _free_request(self, lock, request, delay_free_blocks=False):
        return super()._free_request(request, delay_free_blocks)


CLASSES = {
    "passes on": PassesOn,
    "keyword-only": KeywordOnly,
    "decorator with an argument of its own": Decorated,
    "hidden signatures": subclass(Scheduler, hide_signature),
    "kept signatures": subclass(Scheduler, keep_signature),
    "renamed": subclass(Scheduler, rename_first),
    "three levels": subclass(subclass(KeywordOnly, rename_first), hide_signature),
}


def story(engine):
    """Reach every hook, and return what the stream then says, less its times."""
    engine.run(range(25), loads=[Load(16, 1)])
    engine.run(range(100, 125), loads=[Load(16, 1, 8)])
    aborted = engine.add(range(200, 225), loads=[Load(16, steps=3)])
    engine.step()
    engine.scheduler.finish_requests(aborted.request_id, RequestStatus.FINISHED_ABORTED)
    engine.drain()
    for tokens in (range(300, 310), range(6)):
        engine.add(tokens, name="session", outputs=3, resumable=True)
        for _ in range(4):
            engine.step()
    engine.run([1], name="session")
    engine.scheduler.reset_prefix_cache(reset_connector=True)
    engine.published()

    told = []
    for event in (event for payload in engine.payloads for event in decode(payload).events):
        fields = structs.asdict(event)
        if ending := fields.get("ending"):
            told.append(("ending", ending.prompt_tokens, ending.loaded_tokens, ending.reason))
        elif not fields.get("cached"):
            names = ("block_hashes", "origin", "promotion", "more_input")
            told.append((*map(fields.get, names), fields.get("load_seconds") is None))
    return told


@pytest.fixture(scope="module")
def expected():
    with Engine([full(4)], connector=scripted()) as engine:
        told = story(engine)
    assert [each[2] for each in told if each[0] == "ending"] == [16, 8, 0, 0]
    return told


@pytest.mark.parametrize("name", CLASSES)
def test_a_subclass_changes_nothing(start, log, expected, name):
    log.clear()
    flags = {"scheduler_cls": CLASSES[name]}
    assert story(start([full(4)], connector=scripted(), scheduler_flags=flags)) == expected
    assert [line.partition(":")[0] for line in log] == ["INFO kvevents is active"]


@pytest.mark.parametrize("wrap", [hide_signature, keep_signature, rename_first])
def test_nor_does_a_plugin_that_wraps_vllms_own_methods(start, monkeypatch, expected, wrap):
    for name in HOOKED:
        monkeypatch.setattr(Scheduler, name, wrap(getattr(Scheduler, name)))
    assert story(start([full(4)], connector=scripted())) == expected


def test_a_subclass_may_call_a_method_by_its_own_parameter_names(start):
    engine = start([full(4)], scheduler_flags={"scheduler_cls": KeywordOnly})
    request = engine.add(range(9), outputs=5)
    engine.step()
    engine.scheduler.running.remove(request)
    request.status = RequestStatus.FINISHED_ABORTED
    engine.scheduler._free_request(req=request, reason="too slow")
    engine.drain()
    events = (event for payload in engine.payloads for event in decode(payload).events)
    assert [event.ending.reason for event in events if getattr(event, "ending", None)] == ["abort"]
