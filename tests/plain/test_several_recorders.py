"""One engine in the files of several recorders, or of one that restarted."""

from unittest import mock

import pytest

from tests.plain.made_up import A, B, batch, new, record, served
from vllm_kvevents._cache.position import Position
from vllm_kvevents._recording.renaming import EarlierNames
from vllm_kvevents.updates import Batch, Gap, Snapshot, Synced


def batches(numbers, on=A, since=0):
    return [served(since + n + 1, on=on, seq=n, at=since + n) for n in numbers]


def report_of(cli, tmp_path, first, second):
    """The first recorder gets each batch as it is sent, and the second starts long after."""

    def as_they_happen():
        for update in first:
            clock.return_value = update.batch.ts if isinstance(update, Batch) else -1.0
            yield update

    with mock.patch("time.time", return_value=-1.0) as clock:
        record(tmp_path / "first", as_they_happen())
        clock.return_value = 1000.0
        record(tmp_path / "second", second)
    report = cli.json("report", tmp_path / "first", tmp_path / "second")
    return report["origins"]["new"]["blocks"], report["streams"], report["incomplete"]


@pytest.mark.parametrize("name", [A, B], ids=["one name", "two names"])
@pytest.mark.parametrize("first", [0, 2, 3])
def test_an_engine_is_one_stream_and_each_batch_counts_once(cli, tmp_path, name, first):
    joined = [Gap(name, first, "it joined", joined=True)] if first else []
    later = [*joined, *batches(range(first, 6), on=name), Synced(name)]
    blocks, (stream,), incomplete = report_of(cli, tmp_path, [Synced(A), *batches(range(4))], later)
    assert (blocks, stream["health"], incomplete) == (6, "exact", [])
    assert stream["tiers"][0]["resident_blocks"] == 6


def test_work_between_two_recordings_is_said_to_be_missing(cli, tmp_path):
    later = [Gap(A, 7, "it joined", joined=True), *batches([7]), Synced(A)]
    blocks, (stream,), (flaw,) = report_of(cli, tmp_path, [Synced(A), *batches(range(4))], later)
    assert (blocks, stream["health"], "no recording has them" in flaw) == (5, "partial", True)


def test_a_restart_between_two_recordings_is_noticed(cli, tmp_path):
    later = [*batches(range(6), since=100), Synced(A)]
    blocks, (stream,), (flaw,) = report_of(cli, tmp_path, [Synced(A), *batches(range(4))], later)
    assert (blocks, stream["restarts"], stream["tiers"][0]["resident_blocks"]) == (10, 1, 6)
    assert "restarted between" in flaw


def taken(names, updates):
    return [each for update in updates for each in names.take(update)]


def test_a_restarted_recorder_knows_an_engine_by_a_batch_that_it_replays():
    names = EarlierNames({A: Position(3, 3.0, None)})
    updates = [Gap(B, 2, "", joined=True), *batches(range(2, 6), on=B), Synced(B)]
    assert taken(names, [*updates, Gap(A, None, "", left=True)]) == [*batches([4, 5]), Synced(A)]
    assert names.source_for(B.source, 0) == A.source


def test_or_by_its_publisher_id_and_then_a_snapshot_stands_for_a_loss():
    state = batch(new(1)).batch
    state.publisher_id = b"i" * 16
    names = EarlierNames({A: Position(3, 3.0, state.publisher_id)})
    assert taken(names, [Snapshot(B, 9, [state], joined=True)]) == [Snapshot(A, 9, [state])]


def test_another_engine_keeps_its_own_name():
    updates = [*batches(range(6), on=B, since=100), Synced(B), Gap(A, None, "", left=True)]
    assert taken(EarlierNames({A: Position(3, 3.0, None)}), updates) == updates
