"""`vllm_kvevents.recording`, as a program uses it."""

import pytest

from tests.plain.made_up import A, batch, new, record
from tests.plain.recordings import EVERY_TYPE, FORMAT_1
from vllm_kvevents.recording import Recording, RecordingError
from vllm_kvevents.updates import Snapshot


def test_a_released_file_reads_as_updates_as_often_as_asked():
    recording = Recording(str(FORMAT_1))
    assert list(recording) == list(recording) == EVERY_TYPE
    assert (recording.flaws, recording.has_tokens) == ([], False)


def test_recorded_tokens_come_back_in_batches_and_snapshots(tmp_path):
    update = batch(new(1, tokens=range(4), extra_keys=[("salt",)]))
    updates = [update, Snapshot(A, 0, [update.batch])]
    recording = Recording(record(tmp_path / "r", updates, tokens=True))
    assert recording.has_tokens
    assert list(recording) == updates


def test_a_file_that_is_cut_short_gives_what_it_has_and_says_so(tmp_path):
    (tmp_path / "r").write_bytes(FORMAT_1.read_bytes()[:300])
    recording = Recording(tmp_path / "r")
    updates = list(recording)
    assert updates == EVERY_TYPE[: len(updates)] != []
    assert "no end mark" in recording.flaws[0]


@pytest.mark.parametrize(("name", "cause"), [("absent", "cannot read"), ("text", "not a record")])
def test_any_other_file_is_refused_with_the_cause(tmp_path, name, cause):
    (tmp_path / "text").write_text("some text")
    with pytest.raises(RecordingError, match=cause):
        Recording(tmp_path / name)
