import random
import resource
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pytest
import zmq
from msgspec import msgpack

from tests.plain import format_1
from tests.plain.format_1 import FRAME_HEAD, HEADER, MAGIC, frame, record_frame
from tests.plain.made_up import COMMAND, A, batch, new, record
from tests.plain.recordings import EVERY_TYPE, FORMAT_1, C, read
from tests.server.helpers import Process
from vllm_kvevents._errors import UserError
from vllm_kvevents._recording import reader, writer
from vllm_kvevents._recording.writer import RecordingWriter
from vllm_kvevents.schema import decode
from vllm_kvevents.updates import Batch, Gap, Snapshot, Synced


def test_every_update_comes_back(tmp_path):
    assert read(record(tmp_path / "r", EVERY_TYPE)) == (EVERY_TYPE, "")


def test_a_file_of_format_1_still_reads():
    assert read(FORMAT_1) == (EVERY_TYPE, "")


def test_unknown_events_stay_known_as_unknown(tmp_path):
    update = Batch(A, 0, decode(msgpack.encode([0.0, [{"type": "BlockMoved"}]])))
    (found,), _ = read(record(tmp_path / "r", [update]))
    assert found.batch.unknown_events == ("BlockMoved",)


def test_unknown_records_and_fields_are_skipped(tmp_path):
    frames = [
        record_frame("later"),
        record_frame("synced", source="a", later=1),
        record_frame("end"),
    ]
    data = HEADER + b"".join(frames)
    assert read(tmp_path / "r", data) == ([Synced(A)], "")


def test_prompts_and_salts_are_kept_only_if_asked(tmp_path):
    private = batch(new(1, tokens=range(4), extra_keys=[("salt",)], lookahead_token_ids=[[4]]))
    assert read(record(tmp_path / "without", [private]))[0] == [batch(new(1))]
    assert read(record(tmp_path / "with", [private], tokens=True))[0] == [private]
    assert (tmp_path / "with").stat().st_mode & 0o077 == 0


def test_a_file_cut_at_any_byte_gives_every_whole_record(tmp_path):
    ends = []
    with RecordingWriter(tmp_path / "r") as output:
        for update in EVERY_TYPE:
            output.write(update)
            ends.append((tmp_path / "r").stat().st_size)
    data = (tmp_path / "r").read_bytes()
    for size in range(len(HEADER), len(data)):
        updates, flaws = read(tmp_path / "cut", data[:size])
        assert updates == EVERY_TYPE[: sum(end <= size for end in ends)]
        assert "no end mark" in flaws


def test_a_changed_byte_never_changes_an_update(tmp_path):
    data = FORMAT_1.read_bytes()
    for offset in range(len(HEADER), len(data)):
        changed = data[:offset] + bytes([data[offset] ^ 0x10]) + data[offset + 1 :]
        updates, flaws = read(tmp_path / "r", changed)
        assert flaws
        assert updates == EVERY_TYPE[: len(updates)]


def test_records_of_nonsense_are_named_as_damage(tmp_path):
    rng = random.Random(0)
    deep = b"\x83\xa4type\xa1x\xa4time\x00\xa1y" + b"\x91" * 100_000 + b"\x00"
    bad_batch = msgpack.encode({"type": "batch", "time": 0.0, "payload": b"\x01"})
    for plain in (deep, bad_batch, *(rng.randbytes(20) for _ in range(200))):
        assert "damaged at byte 8 " in read(tmp_path / "r", HEADER + frame(plain))[1]


def test_two_recordings_in_one_file_are_noticed(tmp_path):
    assert "data follows its end" in read(tmp_path / "r", FORMAT_1.read_bytes() * 2)[1]


def test_a_hostile_file_cannot_make_the_reader_allocate_much(tmp_path):
    too_long = HEADER + FRAME_HEAD.pack(format_1.MAX_BODY_BYTES + 1, 0)
    assert "claims" in read(tmp_path / "r", too_long)[1]
    bomb = HEADER + frame(bytes(8 * format_1.MAX_BODY_BYTES))
    tracemalloc.start()
    try:
        assert "unpacks to over" in read(tmp_path / "r", bomb)[1]
        assert tracemalloc.get_traced_memory()[1] < 3 * format_1.MAX_BODY_BYTES
    finally:
        tracemalloc.stop()


FEWER_PARTS = 1000  # reading up to the real limit takes a quarter of a minute


@pytest.mark.parametrize(
    ("events", "num_parts"),
    [
        pytest.param([new(bytes(1 << 20))], format_1.MAX_SNAPSHOT_BYTES >> 20, id="bytes"),
        pytest.param([new(*[1] * (1 << 16))], format_1.MAX_SNAPSHOT_ITEMS >> 16, id="items"),
        pytest.param([], FEWER_PARTS + 1, id="parts"),
    ],
)
def test_a_snapshot_is_bounded_as_a_whole(tmp_path, monkeypatch, events, num_parts):
    """Each part is well within the limits, and together they are just over one of them."""
    for module in (reader, writer):
        assert module.MAX_SNAPSHOT_BATCHES == format_1.MAX_SNAPSHOT_PARTS
        monkeypatch.setattr(module, "MAX_SNAPSHOT_BATCHES", FEWER_PARTS)
    part = batch(*events).batch
    written = record(tmp_path / "written", [Snapshot(C, 7, [part] * num_parts)])
    assert read(written) == ([Gap(C, None, "a snapshot was too large to record")], "")
    crafted = HEADER + record_frame("snapshot_part", payload=msgpack.encode(part)) * num_parts
    assert "snapshot is over the size limit" in read(tmp_path / "crafted", crafted)[1]


def test_what_is_too_large_to_read_back_is_recorded_as_a_gap(tmp_path):
    large = batch(new(bytes(format_1.MAX_EVENT_BYTES)))
    updates, _ = read(record(tmp_path / "r", [large, Snapshot(A, 0, [large.batch]), batch(new(1))]))
    assert [type(update) for update in updates] == [Gap, Gap, Batch]


def test_a_batch_over_the_size_of_a_record_is_split_and_loses_nothing(tmp_path):
    large = batch(*(new(number, tokens=[1 << 20] * 500_000) for number in range(5)), seq=3)
    updates, flaws = read(record(tmp_path / "r", [large], tokens=True))
    assert ([update.seq for update in updates], flaws) == ([3, 3], "")
    assert [event for update in updates for event in update.batch.events] == large.batch.events


def test_a_write_that_runs_out_of_space_says_how_much_is_safe(tmp_path):
    script = (
        "import sys; from tests.plain.made_up import *;"
        "record(sys.argv[1], (batch(new(n), seq=n) for n in range(9999)))"
    )
    result = subprocess.run(
        [sys.executable, "-B", "-c", script, tmp_path / "r"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096)),
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    updates, _ = read(tmp_path / "r")
    assert len(updates) > 50
    assert f"File too large. The {len(updates)} updates before this can" in result.stderr


@pytest.mark.parametrize(
    ("data", "words"),
    [(b"", "is empty"), (b"{}", "not a recording"), (MAGIC + b"\x02", "format 2, .* Upgrade")],
)
def test_other_files_are_refused(tmp_path, data, words):
    with pytest.raises(UserError, match=words):
        read(tmp_path / "r", data)


def test_record_never_overwrites(cli, tmp_path):
    (tmp_path / "r").write_text("mine")
    assert "exists" in cli.error("record", f"ipc://{tmp_path}/none", "-o", tmp_path / "r")
    assert (tmp_path / "r").read_text() == "mine"
    assert "needs a host" in cli.error("record", "tcp://x", "-o", tmp_path / "other")
    assert not (tmp_path / "other").exists()


def test_stopping_a_busy_recorder_leaves_a_whole_file(tmp_path):
    endpoint, path = f"ipc://{tmp_path}/events", tmp_path / "r"
    payload = msgpack.encode(batch(new(*range(1 << 40, (1 << 40) + 20_000))).batch)
    with zmq.Context() as context, context.socket(zmq.XPUB) as engine:
        engine.linger, engine.rcvtimeo = 0, 60_000
        engine.bind(endpoint)
        with Process([*COMMAND, "record", endpoint, "-o", path]) as recorder:
            engine.recv()  # its subscription
            recorder.expect("recording to")
            for seq in range(50):
                engine.send_multipart([b"", seq.to_bytes(8), payload])
            recorder.expect("in step")
            recorder.terminate()
            assert recorder.wait(60) == 0
    updates, flaws = read(path)
    assert flaws == ""
    assert any(isinstance(update, Batch) for update in updates)


@pytest.mark.parametrize("words", [["report"], ["plan"], ["top"], ["record", "ipc://x", "-o"]])
@pytest.mark.parametrize("ending", ["", "/"])
def test_an_overlong_path_gets_a_message(cli, tmp_path, words, ending):
    assert "vllm-kvevents" in cli.error(*words, f"{tmp_path}/{'x' * 300}{ending}")
