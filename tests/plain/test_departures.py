"""What a mirror and the accounting do when a server leaves the fleet."""

import random

import pytest

from tests import internals
from tests.internals import MAX_STREAMS
from tests.plain.made_up import (
    A,
    B,
    batch,
    nonzero,
    record,
    removed,
    served,
    summary_of,
)
from vllm_kvevents import CacheMirror, Health
from vllm_kvevents.recording import Recording
from vllm_kvevents.updates import Gap, Stale, StreamId, Synced, Trouble


def left(stream, missed=0):
    return Gap(stream, missed, "it left the list", left=True)


@pytest.mark.parametrize("most_servers", [3, 12], ids=["no index", "index"])
def test_a_mirror_holds_only_the_servers_that_are_there(most_servers):
    pick = random.Random(0)
    mirror = CacheMirror()
    held = {}
    for _ in range(400):
        stream = StreamId(f"server {pick.randrange(most_servers)}")
        if pick.random() < 0.3:
            held.pop(stream, None)
            mirror.apply(left(stream))
        else:
            hashes = pick.sample(range(20), 3)
            held.setdefault(stream, set()).update(hashes)
            mirror.apply(served(*hashes, on=stream))
            mirror.apply(Synced(stream))
        assert mirror.streams() == list(held)
        assert all(mirror.health(each) is Health.EXACT for each in held)
        for block_hash in range(20):
            holders = {each for each in held if block_hash in held[each]}
            assert {place.stream for place in mirror.locate(block_hash)} == holders


def test_a_departure_is_no_loss_and_its_blocks_are_no_longer_a_cause():
    summary = summary_of(Synced(A), Synced(B), served(1, 2), Stale(A, ""), left(A), served(1, on=B))
    assert nonzero(summary.causes) == {"cold": 3}
    assert [(each.left, each.gaps) for each in summary.streams] == [(True, 0), (False, 0)]
    assert summary.incomplete == []
    down = [Trouble("a", "down"), left(A, missed=None), Trouble("a", "it left", settled=True)]
    (flaw,) = summary_of(served(1), *down).incomplete
    assert "1 of the streams that left were stale" in flaw


def test_the_troubles_of_departed_servers_leave_room_for_a_present_one():
    updates = []
    for number in range(MAX_STREAMS + 10):
        updates += [Trouble(str(number), "down"), Trouble(str(number), "it left", settled=True)]
    assert summary_of(*updates, Trouble("a", "refused")).incomplete == ["a: refused"]


def test_a_report_counts_more_servers_than_it_can_list():
    updates = []
    for number in range(MAX_STREAMS + 10):
        stream = StreamId(str(number))
        updates += [served(number, on=stream, at=number), Synced(stream), left(stream)]
    summary = internals.summary_with_limits(updates)
    assert (len(summary.streams), summary.incomplete) == (MAX_STREAMS, [])
    assert (summary.origins["new"].blocks, summary.start) == (MAX_STREAMS + 10, 0)
    assert summary.prompts.tokens == 4 * (MAX_STREAMS + 10)


def test_what_a_returning_server_replays_is_counted_once(cli, tmp_path):
    first = [served(1, seq=0, at=10), served(2, seq=1, at=11), Synced(A)]
    same_process = [*first, batch(removed(1), seq=2, at=12), served(3, seq=3, at=12)]
    new_process = [served(4, seq=0, at=20), Synced(A)]
    updates = [*first, left(A), *same_process, left(A), *new_process]
    report = cli.json("report", record(tmp_path / "r", updates), "--since", "all")
    assert (report["origins"]["new"]["blocks"], report["incomplete"]) == (4, [])
    assert [each for each in Recording(tmp_path / "r") if isinstance(each, Gap)] == [left(A)] * 2


def samples(exporter):
    return {
        (sample.name, *sample.labels.values()): sample.value
        for family in exporter.collect()
        for sample in family.samples
    }


def test_a_server_leaves_the_metrics_and_the_fleets_totals_stay():
    exporter = internals.exporter(["file:list"])
    for update in (Synced(B), served(9, on=B)):
        exporter.apply(update)
    without_a = samples(exporter)
    for update in (Trouble("a", "down"), Gap(A, 1, ""), served(1), batch(removed(1)), served(1)):
        exporter.apply(update)
    totals = ("kvevents_fleet_", "kvevents_app_")
    fleet = {key: value for key, value in samples(exporter).items() if key[0].startswith(totals)}
    assert fleet["kvevents_fleet_blocks_total", "new"] == 3
    assert fleet["kvevents_fleet_eviction_age_seconds_count",] == 1
    assert fleet["kvevents_fleet_gaps_total",] == 1
    for update in (left(A), Trouble("a", "it left", settled=True)):
        exporter.apply(update)
    assert samples(exporter) == without_a | fleet | {("kvevents_fleet_departures_total",): 1}


def test_a_list_is_up_while_it_can_be_read():
    exporter = internals.exporter(["file:list"])
    exporter.apply(Trouble("file:list", "half-written"))
    assert samples(exporter)["kvevents_source_up", "file:list"] == 0
    exporter.apply(Trouble("file:list", "it lists 2", settled=True))
    assert samples(exporter)["kvevents_source_up", "file:list"] == 1


def test_a_large_fleet_names_the_first_server_that_holds_each_block():
    pick = random.Random(0)
    held = {StreamId(f"{number:02}"): set() for number in range(12)}
    stale = pick.sample(list(held), 3)
    updates = [*map(Synced, held), *(Stale(stream, "") for stream in stale)]
    holders = []
    for _ in range(100):
        stream = pick.choice(list(held))
        hashes = pick.sample(sorted(set(range(200)) - held[stream]), 6)
        updates.append(served(*hashes, on=stream))
        holders += [
            next((str(peer) for peer in held if each in held[peer] and peer not in stale), None)
            for each in hashes
        ]
        held[stream].update(hashes)
    spans = internals.spans_of(updates)
    assert [span.held_by for span in spans for _ in range(span.blocks)] == holders
