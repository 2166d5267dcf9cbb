"""Replayed batches, `--since`, `--until`, `--baseline`, and what `record` keeps of /metrics."""

import http.server
import threading

import pytest
from msgspec import msgpack

from tests.plain.format_1 import HEADER, record_frame
from tests.plain.made_up import (
    A,
    B,
    batch,
    new,
    record,
    removed,
    served,
)
from vllm_kvevents import Source
from vllm_kvevents._recording import ordering
from vllm_kvevents._recording.capacities import CapacityWatch, parse_capacities
from vllm_kvevents._recording.moments import parse_moment
from vllm_kvevents._recording.reader import RecordingFile
from vllm_kvevents._recording.records import Capacity
from vllm_kvevents._subscribe.discovery import fetch_metrics
from vllm_kvevents.updates import Gap, Snapshot, StreamId, Synced

START = 1_800_000_000.0  # 2027-01-15 08:00:00 UTC


def at(seconds, *events, on=A):
    return batch(*events, on=on, at=START + seconds)


@pytest.fixture
def save(tmp_path, monkeypatch):
    """Records updates as a recorder would that started at START."""

    def write(updates, name="r"):
        clock = [START]

        def ticking():
            for update in updates:
                clock[0] = max(clock[0], update.batch.ts if hasattr(update, "batch") else 0)
                yield update

        with monkeypatch.context() as patch:
            patch.setattr("time.time", lambda: clock[0])
            return record(tmp_path / name, ticking())

    return write


def blocks(report):
    counts = report["origins"] | report["causes"]
    return {name: count["blocks"] for name, count in counts.items() if count["blocks"]}


# Server b had block 1 when a computed it, and evicted it later. Its replay arrives second.
REPLAYS = [
    served(1, request="second", at=START - 20),
    Synced(A),
    served(2, hit=[1], request="live", at=START + 1),
    Gap(B, 3, "joined late"),
    served(1, request="first", on=B, at=START - 30),
    at(-10, removed(1), on=B),
    Synced(B),
    served(3, request="last", at=START + 600),
]


def test_replays_are_merged_by_time_and_each_stream_keeps_its_order(cli, save):
    path = save(REPLAYS)
    assert list(RecordingFile(path)) == [REPLAYS[index] for index in (3, 4, 0, 5, 1, 2, 6, 7)]
    assert [each.replayed for each in RecordingFile(path).read()].count(True) == 3
    assert blocks(cli.json("report", path)) == dict(new=2, reused=1, cold=2)
    report = cli.json("report", path, "--since", "all")
    assert blocks(report) == dict(new=4, reused=1, other_server=1, cold=3)
    assert report["streams"][0]["causes"]["other_server"]["blocks"] == 1
    assert report["before_start"] == dict(batches=3, tokens=8, counted_tokens=8)
    assert "8 of these 20 tokens (40.0%) predate" in cli.text("report", path, "--since", "all")


def test_the_writer_marks_replays_and_the_reader_finds_those_of_older_files(cli, save, tmp_path):
    written = [placed.record for placed in RecordingFile(save(REPLAYS))._whole_records()]
    marks = [each.replayed for each in written if each.type == "batch"]
    assert marks == [True, False, True, True, False]
    frames = [
        record_frame("start", time=START),
        record_frame("batch", time=START, source="a", payload=msgpack.encode(REPLAYS[0].batch)),
    ]
    (tmp_path / "old").write_bytes(HEADER + b"".join(frames))
    assert cli.json("report", tmp_path / "old")["before_start"]["tokens"] == 4


def test_a_replay_never_parts_a_snapshot(save):
    snapshots = [Snapshot(each, 0, [at(-1, new(n)).batch]) for n, each in enumerate((A, B))]
    updates = [*snapshots, at(-5, new(7), on=B), at(-9, new(8))]
    assert list(RecordingFile(save(updates))) == updates


def test_replays_too_large_to_merge_are_read_whole_and_flagged(save, monkeypatch):
    monkeypatch.setattr(ordering, "MAX_REPLAY_BYTES", 1000)
    recording = RecordingFile(save(REPLAYS))
    assert len(list(recording)) == len(REPLAYS)
    assert "could not all be merged" in recording.flaws[0]


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["--since", "start"], dict(new=2, reused=1, cold=2)),
        (["--until", "start"], dict(new=2, other_server=1, cold=1)),
        (["--since", START - 25, "--until", "+5m"], dict(new=2, reused=1, other_server=1, cold=1)),
        *(
            (["--since", when], dict(new=1, cold=1))
            for when in ("5m", "1min 30s", "+2s", "8:05", "2027-01-15T09:05+01:00")
        ),
        (["--since", "2027-01-15 08:05:00 UTC", "--until", "0s"], dict(new=1, cold=1)),
    ],
)
def test_a_window_counts_its_part_and_knows_what_came_before(cli, save, words, expected):
    assert blocks(cli.json("report", save(REPLAYS), *words)) == expected


def test_every_reader_takes_a_window(cli, save):
    path = save(REPLAYS)
    assert [
        name for name in ("live", "last") if name in cli.text("tail", path, "--since", "1m")
    ] == ["last"]
    assert "Of 4 computed" in cli.text("top", path, "--since", "1m")
    assert "names the request" in cli.error("explain", path, "live", "--since", "1m")
    (request,) = cli.json("explain", path, "live", "--since", "start")["requests"]
    assert request["overlaps"][0]["request_id"] == "second"
    assert "not of live sources" in cli.error("export", "ipc://none", "--since", "start")


def test_windows_that_hold_nothing_say_so(cli, save):
    path = save(REPLAYS)
    assert "outside the chosen time" in cli.text("report", path, "--since", "+1h")
    assert "later than --until" in cli.error("report", path, "--since", "1m", "--until", "5m")


@pytest.mark.parametrize("text", ["", "yesterday", "10x", "25:00", "nan", "1e999", "-"])
def test_other_moments_are_refused(text):
    with pytest.raises(ValueError, match="is not `start`"):
        parse_moment(text)


def test_a_baseline_is_compared_from_its_own_start(cli, save, tmp_path):
    before = save(REPLAYS, "before")
    after = save([*REPLAYS, served(hit=[1, 2, 3], tail=1, at=START + 700)], "after")
    text = cli.text("report", after, "--baseline", before, "--html", tmp_path / "page")
    assert text.startswith("Hit rate: 33.3% before, 64.0% after (+30.7 points).")
    assert "+33.3" in (tmp_path / "page").read_text()
    report = cli.json("report", after, "--baseline", before)
    assert (blocks(report["baseline"])["reused"], blocks(report)["reused"]) == (1, 4)


def test_a_batch_that_is_in_two_recordings_counts_once(cli, save):
    whole, part = save(REPLAYS, "whole"), save(REPLAYS[:3], "part")
    for key in ("requests", "warm_up_requests", "prompt_tokens", "observed_hit_tokens"):
        assert cli.json("plan", part, whole)[key] == cli.json("plan", whole)[key]


def cache_info(rank, override="None"):
    return (
        f'vllm:cache_config_info{{block_size="16",engine="{rank}",kv_cache_memory_bytes="4096",'
        f'layers="[\\"a\\"]",num_gpu_blocks="200",num_gpu_blocks_override="{override}"}} 1.0\n'
    )


def test_capacities_are_each_ranks_own():
    tier = 'vllm:kv_offload_config_info{cpu_blocks_per_chunk="4",cpu_num_chunks="9",engine="1"} 1'
    assert parse_capacities(cache_info(0) + cache_info(1) + tier) == {
        0: Capacity(100, 16, 4096),
        1: Capacity(100, 16, 4096, 36),
    }
    from_the_rust_frontend = cache_info(0) + cache_info(1) + "# EOF\n"
    assert set(parse_capacities(from_the_rust_frontend).values()) == {Capacity(200, 16, 4096)}
    assert parse_capacities(cache_info(0, override=200)) == {0: Capacity(200, 16)}
    assert parse_capacities('<html>\nvllm:cache_config_info{num_gpu_blocks="None"} 1') == {}


def test_capacities_are_fetched_beside_the_updates():
    class Metrics(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200 if self.path == "/metrics" else 404)
            self.end_headers()
            self.wfile.write(cache_info(0).encode())

    with http.server.HTTPServer(("127.0.0.1", 0), Metrics) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        watch = CapacityWatch(lambda source: fetch_metrics(Source(source), 5))
        for source in (f"{url}/v1/", f"{url}/elsewhere"):
            threading.Thread(target=server.handle_request, daemon=True).start()
            watch.note(Synced(StreamId(source)))
            watch.finish(30)
    assert list(watch.changes()) == [(f"{url}/v1/", 0, Capacity(200, 16, 4096))]
