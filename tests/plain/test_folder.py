"""Recording into a folder, and reading one."""

import os
import random
import shutil
import subprocess
import time
from collections import Counter

import pytest

from tests.plain import format_1
from tests.plain.made_up import (
    COMMAND,
    A,
    B,
    batch,
    every_cause,
    new,
    offloaded,
    record,
    removed,
    served,
)
from tests.plain.recordings import flipped
from vllm_kvevents import CacheMirror
from vllm_kvevents._errors import UserError
from vllm_kvevents._recording import reader, series
from vllm_kvevents._recording.folder import FolderLimits, FolderWriter
from vllm_kvevents._recording.writer import RecordingWriter
from vllm_kvevents.recording import Recording
from vllm_kvevents.updates import Batch, Gap, Restarted, Snapshot, Stale, StreamId, Synced

START = 1_800_000_000
HOUR = 3600


@pytest.fixture(autouse=True)
def no_syncing(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


@pytest.fixture
def clock(monkeypatch):
    class Clock:
        now = float(START)

    for name in ("time", "monotonic"):
        monkeypatch.setattr(time, name, lambda: Clock.now)
    return Clock


def files(folder):
    return sorted(folder.glob("*.kvev"), key=lambda path: path.name[-11:])


def write_steadily(folder, clock, steps, step_seconds, limits):
    """One new block at each step, and one eviction."""
    with FolderWriter(folder, limits) as writer:
        writer.write(Synced(A))
        for step in range(steps):
            clock.now += step_seconds
            request = served(step, request=f"r{step}", at=clock.now)
            evictions = [removed(step - 5)] if step >= 5 else []
            writer.write(batch(*request.batch.events, *evictions, seq=step, at=clock.now))


def state(updates):
    mirror = CacheMirror()
    for update in updates:
        mirror.apply(update)
    places = Counter((each, place) for each in range(30) for place in mirror.locate(each))
    return {stream: mirror.health(stream) for stream in mirror.streams()}, places


def random_updates(pick):
    for seq in range(300):
        stream = StreamId(pick.choice("abc"), pick.randrange(2))
        hashes = pick.sample(range(30), 3)
        stores = (new(*hashes), new(*hashes, group_idx=1), offloaded(*hashes))
        yield pick.choice(
            [
                *(batch(store, on=stream, seq=seq, at=4e9) for store in stores * 3),
                batch(removed(*hashes, medium="CPU"), on=stream, seq=seq, at=4e9),
                *[Synced(stream)] * 3,
                Stale(stream, ""),
                Restarted(stream),
                Gap(stream, None, "", left=pick.random() < 0.5),
            ]
        )


def test_each_file_alone_leads_to_the_same_caches_as_all_up_to_it(tmp_path):
    updates = list(random_updates(random.Random(0)))
    with FolderWriter(tmp_path, FolderLimits()) as writer:
        for number, update in enumerate(updates):
            if number and number % 20 == 0:
                writer.rotate()
            writer.write(update)
    for number, path in enumerate(files(tmp_path), 1):
        alone = Recording(path)
        assert state(alone) == state(updates[: 20 * number])
        assert alone.flaws == []
        assert format_1.read(path.read_bytes())[-1]["type"] == "end"
    assert number == 15
    assert list(Recording(tmp_path)) == updates


def test_every_reader_takes_a_folder_or_its_files_in_any_order(cli, tmp_path, clock):
    clock.now = 50
    whole = record(tmp_path / "whole", every_cause())
    folder = tmp_path / "folder"
    with FolderWriter(folder, FolderLimits()) as writer:
        for update in every_cause():
            writer.write(update)
            writer.rotate()
    for inputs in ([folder], files(folder)[::-1], [folder, files(folder)[2]]):
        assert cli.json("report", *inputs) == cli.json("report", whole)
        assert cli.json("explain", *inputs, "x") == cli.json("explain", whole, "x")
        assert cli.json("plan", *inputs) == cli.json("plan", whole)
        for command in ("tail", "top"):
            assert cli.text(command, *inputs) == cli.text(command, whole)


def test_an_hour_out_of_a_week_reads_only_a_few_turnovers_more(cli, tmp_path, clock, monkeypatch):
    write_steadily(tmp_path, clock, 7 * 24 * 12, 300, FolderLimits())
    assert len(files(tmp_path)) > 600
    monkeypatch.setattr(series, "_LEAST_EARLIER_BLOCKS", 0)
    read = reader.RecordingFile.read
    were_read = []

    def noted(recording, *args, **options):
        were_read.append(recording.path)
        return read(recording, *args, **options)

    monkeypatch.setattr(reader.RecordingFile, "read", noted)
    since = START + 50 * HOUR + 1
    for window in (["--since", since, "--until", since + HOUR], ["--since", "59m"]):
        were_read.clear()
        report = cli.json("report", tmp_path, *window, "--history", 2)
        assert report["origins"]["new"]["blocks"] == 12
        assert report["streams"][0]["tiers"][0]["resident_blocks"] == 5
        assert "Earlier files" in " ".join(report["notes"])
        assert len(set(were_read)) <= 6 + 14  # 8 times the 5 resident blocks, at 3 in a file
    assert "needs its date" in cli.error("report", tmp_path, "--since", "14:30")


def test_retention_deletes_only_the_recorders_own_files(tmp_path, clock):
    other = tmp_path / "other"
    folder = tmp_path / "folder"
    write_steadily(other, clock, 1, 1, FolderLimits())
    write_steadily(folder, clock, 1, 1, FolderLimits())
    (first,) = files(folder)
    strangers = [
        shutil.copy(files(other)[0], folder),
        shutil.copy(first, folder / f"copy of {first.name}"),
        shutil.copy(first, folder / "notes.txt"),
    ]
    for path in (first, *strangers):
        os.utime(path, (START, START))
    write_steadily(folder, clock, 100, 60, FolderLimits(file_seconds=600, keep_seconds=1800))
    assert all(map(os.path.exists, strangers))
    assert not first.exists()
    assert len(files(folder)) == 2 + 5  # the current file, and those ended 0 to 30 minutes ago


def test_a_folder_keeps_to_its_size(tmp_path, clock):
    write_steadily(tmp_path, clock, 1000, 0, FolderLimits(keep_bytes=10_000))
    assert 8000 < sum(path.stat().st_size for path in files(tmp_path)) < 10_100
    assert state(Recording(tmp_path)) != state([])
    assert [each.seq for each in Recording(tmp_path) if isinstance(each, Batch)][-1] == 999


def test_two_recorders_cannot_share_a_folder(use, tmp_path):
    use(FolderWriter(tmp_path, FolderLimits()))
    with pytest.raises(UserError, match="another recorder"):
        FolderWriter(tmp_path, FolderLimits())


@pytest.mark.parametrize("fault", ["missing", "empty", "cut", "flipped"])
def test_a_bad_file_costs_only_itself(cli, tmp_path, clock, fault):
    write_steadily(tmp_path, clock, 39, 1, FolderLimits(file_seconds=10))
    path = files(tmp_path)[1]
    data = path.read_bytes()
    path.write_bytes(
        {"cut": data[:-200], "flipped": flipped(data, len(data) - 200)}.get(fault, b"")
    )
    if fault == "missing":
        path.unlink()
    report = cli.json("report", tmp_path)
    assert 29 <= report["origins"]["new"]["blocks"] < 39
    assert report["incomplete"]
    (stream,) = report["streams"]
    assert (stream["health"], stream["gaps"]) == ("exact", 1)
    assert stream["tiers"][0]["resident_blocks"] == 5


def test_a_recorder_goes_on_from_the_file_before_a_damaged_one(tmp_path):
    with FolderWriter(tmp_path, FolderLimits()) as writer:
        writer.write(served(1, seq=7))
        writer.write(served(2, on=B, seq=8))
        writer.rotate()
    path = files(tmp_path)[-1]
    path.write_bytes(flipped(path.read_bytes(), path.stat().st_size // 2))
    with FolderWriter(tmp_path, FolderLimits()) as writer:
        assert {stream: at.seq for stream, at in writer.positions.items()} == {A: 7, B: 8}


def test_a_carry_holds_no_prompt_and_names_no_request(tmp_path):
    with FolderWriter(tmp_path, FolderLimits(), tokens=True) as writer:
        writer.write(served(1, tokens=[4242], request="private", extra_keys=[("salt",)]))
        writer.rotate()
    (carried,) = Recording(files(tmp_path)[-1])
    assert isinstance(carried, Snapshot)
    assert not any(word in repr(carried.batches[1].events) for word in ("4242", "private", "salt"))
    assert {path.stat().st_mode & 0o077 for path in files(tmp_path)} == {0}


def test_bad_options_and_folders_are_refused(cli, tmp_path):
    (tmp_path / "file").touch()
    source = f"ipc://{tmp_path}/none"
    assert "needs a folder" in cli.error("record", source, "-o", tmp_path / "file", "--keep-for=1d")
    assert "holds no recording" in cli.error("report", tmp_path)
    for option in ("--keep-size=100", "--keep-for=7", "--rotate-every=0s"):
        with pytest.raises(SystemExit):
            cli.run("record", source, "-o", tmp_path, option)


@pytest.mark.parametrize("states_its_times", [True, False], ids=["new files", "files of 0.1"])
@pytest.mark.parametrize("lateness", ["an outage", "a slow clock", "a fast clock"])
def test_a_window_has_the_same_totals_as_in_one_file(
    cli, tmp_path, clock, monkeypatch, lateness, states_its_times
):
    """Server b's batches of the window reach the recorder five minutes early or late."""
    if not states_its_times and lateness != "a fast clock":
        monkeypatch.setattr(
            FolderWriter,
            "_previous_earliest",
            property(lambda _: None, lambda *_: None),
            raising=False,
        )
    skew = {"a slow clock": -300, "a fast clock": 300}.get(lateness, 0)
    with (
        FolderWriter(tmp_path / "folder", FolderLimits(file_seconds=60)) as folder,
        RecordingWriter(tmp_path / "file") as file,
    ):
        waiting = []
        for step in range(100):
            clock.now = START + 10 * step
            updates = [Synced(A), Synced(B)] * (step == 0)
            updates.append(served(step, seq=step, at=clock.now))
            waiting.append(served(1000 + step, on=B, seq=step, at=clock.now + skew))
            if lateness == "an outage" and step == 45:
                updates.append(Stale(B, "it does not answer"))
            if lateness != "an outage" or not 35 <= step < 70:
                updates += waiting
                waiting = []
            for update in updates:
                folder.write(update)
                file.write(update)
    for path in ("folder", "file"):
        report = cli.json("report", tmp_path / path, "--since", START + 305, "--until", START + 405)
        assert report["origins"]["new"]["blocks"] == 20, path


@pytest.mark.parametrize("command", ["report", "plan", "top", "tail"])
def test_a_path_that_cannot_be_read_is_named(cli, tmp_path, command):
    assert "xxx" in cli.error(command, tmp_path / ("x" * 5000))
    closed = tmp_path / "closed"
    closed.mkdir(mode=0)
    # Root may read anything, so it gives that right up.
    unprivileged = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] * (os.getuid() == 0)
    words = [*unprivileged, *COMMAND, command, closed]
    done = subprocess.run(words, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert "closed: Permission denied" in done.stderr
