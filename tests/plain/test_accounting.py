import math

import pytest

from tests import internals
from tests.plain.made_up import (
    A,
    B,
    admission_of,
    batch,
    ended,
    every_cause,
    new,
    nonzero,
    offloaded,
    removed,
    report_with_rows,
    served,
    summary_of,
)
from vllm_kvevents.schema import AllBlocksCleared
from vllm_kvevents.updates import Gap, Restarted, Snapshot, Stale, StreamId, Synced, Trouble


def causes(*updates):
    return nonzero(summary_of(*updates).causes)


def test_each_block_gets_the_first_cause_that_applies():
    summary, rows = report_with_rows(*every_cause("last"))
    last = [row for row in rows if row.request_id == "last"]
    assert [(row.cause, row.blocks, row.held_by, row.evicted_seconds) for row in last] == [
        ("duplicate", 1, None, None),
        ("other_tier", 2, "CPU", None),
        ("other_server", 3, "b rank 0", None),
        ("evicted", 4, None, 30),
        ("cold", 5, None, None),
    ]
    assert summary.eviction_ages.blocks == [0, 0, 4, 0, 0, 0, 0, 0]
    assert summary.incomplete == []


def test_another_rank_counts_as_another_server_until_it_goes_stale():
    other = StreamId("a", 1)
    start = (Synced(other), served(1, on=other))
    assert causes(*start, served(1)) == {"cold": 1, "other_server": 1}
    spans = internals.spans_of([*start, Stale(other, "silent"), served(1)])
    assert [span.cause for span in spans] == ["cold", "cold"]


def test_a_block_with_a_copy_left_is_not_evicted():
    updates = served(1), served(1), batch(removed(1)), served(1)
    assert causes(*updates) == {"cold": 1, "duplicate": 2}


def test_a_hit_adds_no_copy():
    updates = served(1), served(hit=[1], tail=1), batch(removed(1)), served(1)
    assert causes(*updates) == {"cold": 1, "evicted": 1}


def test_a_clear_spares_the_offload_tier_and_a_restart_does_not():
    start = served(1, 2), batch(offloaded(1))
    cleared = causes(*start, batch(AllBlocksCleared()), served(1, 2))
    assert cleared == {"cold": 2, "other_tier": 1, "evicted": 1}
    assert causes(*start, Restarted(A), served(1, 2)) == {"cold": 2, "evicted": 2}


@pytest.mark.parametrize(("group", "cause"), [(1, "other_tier"), (None, "other_tier"), (0, "cold")])
def test_another_tier_must_hold_the_same_group_or_name_none(group, cause):
    assert causes(batch(offloaded(1, group_idx=group)), served(1, group_idx=1)) == {cause: 1}


def test_a_snapshot_is_state_and_not_work():
    snapshot = Snapshot(A, 7, [batch(new(1, 2, 3), removed(1)).batch])
    summary = summary_of(served(9), snapshot, Synced(A), served(1, 2), served(9))
    assert nonzero(summary.causes) == {"cold": 2, "duplicate": 1, "evicted": 1}
    assert summary.streams[0].health == "exact"
    assert "snapshot stands in for missed batches" in summary.incomplete[0]
    assert summary_of(Snapshot(A, -1, []), Synced(A)).incomplete == []


@pytest.mark.parametrize(
    ("update", "health", "words"),
    [
        (Gap(A, 3, "no replay"), "partial", "lost (no replay)"),
        (Stale(A, "silent"), "stale", "stale (silent)"),
        (batch(removed(5)), "partial", "stores were not seen"),
        (Trouble("b", "nothing listens"), "exact", "b: nothing listens"),
    ],
)
def test_the_summary_says_what_is_missing(update, health, words):
    summary = summary_of(Synced(A), update)
    assert summary.streams[0].health == health
    assert [words in reason for reason in summary.incomplete] == [True]


def test_a_source_that_came_up_late_and_lost_nothing_is_complete():
    summary = summary_of(Trouble("a", "nothing listens"), Synced(A))
    assert (summary.incomplete, summary.notes) == ([], ["Earlier, a: nothing listens"])


def test_history_is_bounded_and_says_so():
    churn = [each for number in range(100) for each in (served(number), batch(removed(number)))]
    again = served(0), served(95)
    summary = summary_of(Synced(A), *churn, *again, history=10)
    assert nonzero(summary.causes) == {"cold": 101, "evicted": 1}
    assert summary.incomplete[0].startswith("90 evictions fell out of the history")
    assert summary_of(Synced(A), *churn, *again, history=100).incomplete == []


def test_streams_tiers_texts_and_copies_are_bounded():
    updates = [
        served(1),
        batch(*(new(1, medium=f"{'m' * 999}{number}") for number in range(100))),
        served(*range(600), on=B),
        *(Synced(StreamId("c", rank)) for rank in range(2000)),
    ]
    summary = internals.summary_with_limits(updates, resident_blocks=500)
    assert len(summary.streams) == 1024
    assert [len(tier.medium) for tier in summary.streams[0].tiers] == [len("GPU"), *[256] * 63]
    assert summary.streams[1].tiers[0].resident_blocks == 0
    for words in ("media and groups", "were forgotten", "streams after"):
        assert any(words in reason for reason in summary.incomplete)


def test_a_prefix_is_one_run_over_causes_and_chunks():
    again = [
        update
        for name in "xy"
        for update in (
            batch(removed(2, 3, 4), new(1, 2, request=name, admission=admission_of([1, 2, 3, 4]))),
            batch(new(3, 4, parent=2, request=name), ended(name, 16)),
        )
    ]
    top = summary_of(served(1, 2, 3, 4), served(9), served(9), *again).prefixes
    assert [(p.first_block, p.times, p.tokens, p.main_cause, p.last_request_id) for p in top] == [
        ("1", 2, 32, "evicted", "y"),
        ("9", 1, 4, "duplicate", "r"),
    ]


def test_the_costliest_prefix_outlives_a_flood_of_others():
    flood = [served(number) for number in range(10, 99) for _ in range(2)]
    summary = internals.summary_with_limits([served(1, 2), served(1, 2), *flood], kept_prefixes=5)
    assert summary.prefixes[0].first_block == "1"
    assert "costliest prefixes" in summary.notes[-1]


def test_the_timeline_stays_short_and_loses_nothing():
    times = [*range(1000), math.nan, math.inf, -5, 2e9]
    bars = internals.chart_bars(served(number, at=time) for number, time in enumerate(times))
    assert 60 <= len(bars) <= 120
    assert sum(bar["cold"] for bar in bars) == 4 * len(times)


def test_cold_tokens_that_are_named_at_admission_are_drawn_when_they_were_computed():
    updates = [served(time, at=time) for time in range(3)]
    chart = internals.chart_bars(updates, edited_at_start=6)
    bars = [(bar["edited"], bar["new_content"]) for bar in chart]
    assert [bar for bar in bars if any(bar)] == [(4, 0), (2, 2), (0, 4)]
