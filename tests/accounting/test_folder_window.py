"""A window of a folder against the same window of one file, on vLLM's real scheduler."""

import os
import time

import pytest

from tests.accounting import fleet
from vllm_kvevents._recording import series
from vllm_kvevents._recording.folder import FolderLimits, FolderWriter
from vllm_kvevents._recording.records import Capacity
from vllm_kvevents._recording.writer import RecordingWriter
from vllm_kvevents.updates import Synced

BLOCKS = 300
BATCHES_IN_A_FILE = 20


@pytest.fixture(scope="module")
def batches():
    calls = [
        call._replace(step=10 * number, outputs=1)  # none has to wait
        for number, call in enumerate(fleet.questions(1, 240))
    ]
    return fleet.serve(calls, fleet.Settings(servers=1, blocks=BLOCKS)).batches


@pytest.fixture(params=[False, True], ids=["no tokens", "tokens"])
def recordings(request, batches, tmp_path, monkeypatch):
    """A folder and one file of the same batches, and the start of their last quarter."""
    stream = batches[0].stream
    with monkeypatch.context() as patched:
        patched.setattr(os, "fsync", lambda descriptor: None)
        patched.setattr(time, "time", lambda: batches[0].batch.ts - 1)
        with (
            FolderWriter(tmp_path / "folder", FolderLimits(), tokens=request.param) as folder,
            RecordingWriter(tmp_path / "file", tokens=request.param) as file,
        ):
            for writer in (folder, file):
                writer.write(Synced(stream))
                writer.write_capacity(stream.source, 0, Capacity(BLOCKS, fleet.BLOCK))
            for number, batch in enumerate(batches, 1):
                file.write(batch)
                folder.write(batch)
                if number % BATCHES_IN_A_FILE == 0:
                    folder.rotate()
    return tmp_path / "folder", tmp_path / "file", batches[len(batches) * 3 // 4].batch.ts


@pytest.mark.parametrize(
    "words", [["report", "--history=100"], ["check", "--history=100"], ["plan"]]
)
def test_a_folder_gives_the_answer_of_one_file(cli, recordings, words):
    folder, file, since = recordings
    assert cli.json(*words, folder, "--since", since) == cli.json(*words, file, "--since", since)


def test_the_look_back_fills_larger_caches_without_reading_every_file(cli, recordings, monkeypatch):
    monkeypatch.setattr(series, "_LEAST_EARLIER_BLOCKS", 0)
    folder, file, since = recordings
    options = ("--since", since, "--history", 100)

    def gains(path):
        actions = cli.json("check", path, *options)["actions"]
        return [each["hit_tokens"] for each in actions if "twice" in each["what"].lower()]

    assert "Earlier files" in " ".join(cli.json("report", folder, *options)["notes"])
    assert gains(folder) == gains(file) != []
