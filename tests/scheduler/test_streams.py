"""Small inputs with their exact event streams."""

import pytest

from tests.harness.connectors import Load, scripted
from tests.harness.groups import full, mamba, sliding
from tests.harness.producer import vllm_is_before
from tests.harness.spans import show

ALL = {"report_reuse": "all"}


def stream(engine, tokens, *, after=None, group=0, **options):
    if after is not None:
        engine.run(after)
    request = engine.add(tokens, **options)
    return show(engine, request, engine.drain(), group)


def test_prefill_then_decode(start):
    assert stream(start([full(4)]), range(9), outputs=4) == "NEW(0:8) NEW(8:12)"


@pytest.mark.parametrize(
    ("settings", "asked", "expected"),
    [
        (None, False, "NEW(8:12)"),
        (None, True, "REUSED(0:8) NEW(8:12)"),
        (ALL, False, "REUSED(0:8) NEW(8:12)"),
        (ALL, True, "REUSED(0:8) NEW(8:12)"),
    ],
)
def test_a_hit_is_reported_if_the_request_or_the_server_asks(start, settings, asked, expected):
    engine = start([full(4)], settings=settings)
    assert stream(engine, range(13), after=range(9), full_report=asked) == expected


def test_a_recomputed_last_block_is_a_second_copy(start):
    engine = start([full(4)], settings=ALL)
    assert stream(engine, range(8), after=range(8)) == "REUSED(0:4) NEW(4:8)"


def test_a_waiting_request_reports_its_hit_once(start):
    engine = start([full(4)], blocks=11)
    engine.add(range(9), outputs=15)
    for _ in range(10):
        engine.step()
    tokens = [*range(8), *range(100, 121)]
    assert stream(engine, tokens, full_report=True) == "REUSED(0:8) NEW(8:28)"


def test_skipped_window_blocks_leave_no_stray_tokens(start):
    assert stream(start([full(4), sliding(4, 4)]), range(17), group=1) == "NEW(12:16)"


def test_no_store_is_empty(start):
    assert stream(start([full(4), sliding(4, 4)]), range(5), group=1, outputs=9) == "NEW(0:4)"


def test_a_window_hit_names_only_resident_blocks(start):
    engine = start([full(4), sliding(4, 4)])
    assert stream(engine, range(17), after=range(17), group=1, full_report=True) == "REUSED(12:16)"


def test_a_hit_that_a_load_pushes_out_of_the_window_is_not_reported(start):
    engine = start([full(4), sliding(4, 4)], connector=scripted(), settings=ALL)
    engine.run(range(9))
    request = engine.add(range(21), loads=[Load(20)])
    events = engine.drain()
    assert show(engine, request, events, group=0) == "REUSED(0:8) PROMOTED/LOADED(8:20)"
    assert show(engine, request, events, group=1) == "PROMOTED/LOADED(16:20)"


def test_a_hit_found_for_a_connector_is_reported(start):
    engine = start([full(4), mamba(4)], connector=scripted(divergent=True))
    assert stream(engine, range(17), after=range(17), full_report=True) == "REUSED(0:16)"


def test_a_partial_entry_starts_at_its_block(start):
    assert stream(start([full(8), mamba(8)], hash_size=2), range(15)) == "NEW(0:8) NEW(8:14)"


def test_a_partial_hit_is_reported(start):
    engine = start([full(4), mamba(4)], hash_size=2)
    events = stream(engine, range(7), after=range(7), full_report=True)
    assert events.startswith("REUSED(0:4) REUSED(4:6)")


def test_the_tail_of_a_hit_is_not_reported_for_a_group_with_no_entry_there(start):
    """The documented limit. Full attention holds 8 tokens and Mamba 6, so the hit is 6."""
    engine = start([full(8), mamba(8)], hash_size=2, blocks=9, settings=ALL)
    for tokens in (range(7), range(19), [100]):  # the last evicts full attention's entry at 6
        engine.run(tokens)
    request = engine.add(range(9))
    events = engine.step()
    assert engine.scheduled.scheduled_new_reqs[0].num_computed_tokens == 6
    assert show(engine, request, events, group=0) == "NEW(0:8)"
    assert show(engine, request, events, group=1) == "REUSED(0:6) NEW(0:8)"


def test_a_partial_block_fills_up(start):
    # vLLM does put the 6-token key back on the full block.
    assert stream(start([full(4), mamba(4)], hash_size=2), range(7), outputs=2) == (
        "NEW(0:4) NEW(4:6) REMOVED(6) PROMOTED/IN_PLACE(4:8) PROMOTED/IN_PLACE(4:6)"
    )


@pytest.mark.parametrize("load", [Load(8), Load(8, steps=0), Load(11)], ids=str)
def test_only_blocks_that_are_loaded_whole_are_promoted(start, load):
    engine = start([full(4)], connector=scripted())
    assert stream(engine, range(13), loads=[load]) == "PROMOTED/LOADED(0:8) NEW(8:12)"


def test_all_three_origins_in_one_request(start):
    engine = start([full(4)], connector=scripted(), settings=ALL)
    events = stream(engine, range(17), after=range(5), loads=[Load(12)])
    assert events == "REUSED(0:4) PROMOTED/LOADED(4:12) NEW(12:16)"


@pytest.mark.parametrize(
    ("fails_at", "expected"), [(8, "PROMOTED/LOADED(0:8) NEW(8:24)"), (0, "NEW(0:24)")]
)
def test_what_an_asynchronous_load_fails_to_bring_is_new(start, fails_at, expected):
    engine = start([full(4)], connector=scripted())
    assert stream(engine, range(25), loads=[Load(16, steps=0, fails_at=fails_at)]) == expected


def test_a_failed_synchronous_load_keeps_its_label(start):
    """It is announced when it is scheduled. Since 0.36, what failed is evicted and stored anew."""
    engine = start([full(4)], connector=scripted())
    events = stream(engine, range(13), loads=[Load(8, fails_at=4)])
    retry = "" if vllm_is_before("0.36") else " REMOVED(8) REMOVED(12) NEW(4:12)"
    assert events == "PROMOTED/LOADED(0:8) NEW(8:12)" + retry
