"""A recording without tokens gives no prompt away."""

import copy
import os
import stat

import pytest

from tests.plain.made_up import (
    A,
    B,
    batch,
    every_cause,
    new,
    record,
    removed,
    served,
)
from vllm_kvevents import CacheMirror, HashScheme, Health, block_hashes
from vllm_kvevents._cache.health import health_report_for_routers
from vllm_kvevents._errors import UserError
from vllm_kvevents._recording.folder import FolderLimits, FolderWriter
from vllm_kvevents._recording.keys import KEY_VARIABLE, HashKey, find_key
from vllm_kvevents.recording import Recording
from vllm_kvevents.schema import Admission, BlockRemoved
from vllm_kvevents.updates import Batch, Snapshot, Synced

KEY, OTHER_KEY = HashKey("a secret of some length"), HashKey("another one, as long")
PROMPT = list(range(13))


def hashes_in(path):
    found = set()
    for update in Recording(path):
        batches = getattr(update, "batches", [update.batch] if isinstance(update, Batch) else [])
        for event in (event for each in batches for event in each.events):
            found |= {*event.block_hashes, getattr(event, "parent_block_hash", None)}
    return found - {None, 0}


def mirror_of(path, **options):
    mirror = CacheMirror(**options)
    for update in Recording(path):
        mirror.apply(update)
    return mirror


def mode(path):
    return stat.S_IMODE(os.stat(path).st_mode)


@pytest.mark.parametrize("kind", ["unsigned", "signed", "bytes"])
def test_no_hash_confirms_a_guess_and_equal_blocks_stay_equal(tmp_path, kind):
    real = block_hashes(PROMPT, HashScheme(4, as_bytes=kind == "bytes"))
    real = [-(each >> 1) for each in real] if kind == "signed" else real
    updates = [
        Snapshot(A, 0, [batch(new(real[0])).batch]),
        Synced(A),
        batch(new(*real[1:], parent=real[0]), seq=1),
        batch(removed(real[2]), seq=2),
    ]
    path = record(tmp_path / "r", copy.deepcopy(updates), key=KEY)
    assert len(hashes_in(path) - set(real)) == len(hashes_in(path)) == 3
    assert mirror_of(path).blocks(A) == {("GPU", 0): 2}
    assert hashes_in(record(tmp_path / "same", copy.deepcopy(updates), key=KEY)) == hashes_in(path)
    assert not hashes_in(record(tmp_path / "other", updates, key=OTHER_KEY)) & hashes_in(path)


def test_the_hashes_in_a_record_are_hidden_alike(tmp_path):
    admission = Admission(
        9, 8, block_size=4, blocks=2, landmarks=(1, 2), hit_hash=2, unit_hashes=(2, 1)
    )
    events = new(1, 2, admission=admission), BlockRemoved([], "GPU", admission=admission)
    (update,) = Recording(record(tmp_path / "r", [batch(*events)], key=KEY))
    hidden = tuple(update.batch.events[0].block_hashes)
    assert not {1, 2} & set(hidden)
    for event in update.batch.events:
        assert (event.admission.landmarks, event.admission.hit_hash) == (hidden, hidden[1])
        assert event.admission.unit_hashes == hidden[::-1]


def test_a_hash_does_not_depend_on_the_others_in_its_batch(tmp_path):
    path = record(tmp_path / "r", [served(5), served(5, -1, b"x")], key=KEY)
    assert len(hashes_in(path)) == 3


def test_the_figures_are_the_same_and_the_files_are_the_owners_alone(cli, tmp_path):
    plain = cli.json("report", record(tmp_path / "plain", every_cause()))
    path = record(tmp_path / "keyed", every_cause(), key=KEY)
    keyed = cli.json("report", path, "--parquet", tmp_path / "table")
    for prefix in (*plain["prefixes"], *keyed["prefixes"]):
        del prefix["first_block"]
    assert keyed == plain
    with FolderWriter(tmp_path / "folder", FolderLimits(), key=KEY) as writer:
        writer.write(Synced(A))
    files = [path, tmp_path / "plain", tmp_path / "table", *(tmp_path / "folder").iterdir()]
    assert (set(map(mode, files)), mode(tmp_path / "folder")) == ({0o600}, 0o700)


def test_match_says_why_it_cannot_tell_and_a_health_report_survives(tmp_path):
    scheme = HashScheme(4)
    updates = [Synced(A), served(*block_hashes(PROMPT, scheme))]
    match = mirror_of(record(tmp_path / "r", updates, key=KEY), scheme=scheme).match(PROMPT)[A]
    assert (match.tokens, "hides its hashes under a key" in match.reason) == (None, True)
    updates = [Synced(A), batch(health_report_for_routers(Health.STALE))]
    assert mirror_of(record(tmp_path / "stale", updates, key=KEY)).health(A) is Health.STALE


@pytest.mark.parametrize("second_key", [KEY, OTHER_KEY, None])
def test_files_with_different_keys_say_so(cli, tmp_path, second_key):
    first = record(tmp_path / "a", [Synced(A), served(1, at=1)], key=KEY)
    second = record(tmp_path / "b", [Synced(B), served(1, on=B, at=2)], key=second_key)
    report = cli.json("report", first, second)
    is_shared = second_key is KEY
    assert report["causes"]["other_server"]["blocks"] == is_shared
    assert any("different keys" in line for line in report["incomplete"]) != is_shared
    assert any("different keys" in line for line in cli.json("plan", first, second)["doubts"]) != (
        is_shared
    )


@pytest.mark.parametrize(("first_key", "health"), [(None, "exact"), (OTHER_KEY, "partial")])
def test_a_folder_goes_on_under_a_new_key(cli, tmp_path, first_key, health):
    with FolderWriter(tmp_path, FolderLimits(), key=first_key) as writer:
        writer.write(Synced(A))
        writer.write(served(1, 2))
    with FolderWriter(tmp_path, FolderLimits(), key=KEY) as writer:
        writer.write(Synced(A))
        writer.write(batch(removed(2), new(3), seq=1, at=1))
    assert not hashes_in(max(tmp_path.glob("*.kvev"))) & {1, 2, 3}
    report = cli.json("report", tmp_path)
    assert report["streams"][0]["health"] == health
    assert report["streams"][0]["tiers"][0]["resident_blocks"] == (2 if health == "exact" else 1)
    assert any("different keys" in line for line in report["incomplete"])


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.delenv(KEY_VARIABLE)
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    return tmp_path


def test_the_users_key_is_made_once_and_can_be_given_to_others(home, monkeypatch):
    made = find_key(None, None, pytest.fail)
    (path,) = (home / ".config/vllm-kvevents").iterdir()
    assert (find_key(None, None, pytest.fail).id, mode(path)) == (made.id, 0o600)
    (home / "copy").write_bytes(b"\xef\xbb\xbf" + path.read_bytes().strip() + b"\r\n")
    assert find_key(home / "copy", None, pytest.fail).id == made.id
    monkeypatch.setenv(KEY_VARIABLE, path.read_text())
    path.unlink()
    assert find_key(None, None, pytest.fail).id == made.id


def test_with_nowhere_to_keep_a_key_each_run_has_its_own(home):
    (home / ".config").touch()
    lines = []
    assert find_key(None, None, lines.append).id != find_key(None, None, lines.append).id
    assert KEY_VARIABLE in lines[0]


@pytest.mark.parametrize(
    ("content", "folder", "message"),
    [
        (b"hunter2\n", None, "must have 16 to"),
        (b"\xff" * 32, None, "not UTF-8"),
        (None, None, "No such file"),
        (b"x" * 32, ".", "must not be in the folder"),
    ],
)
def test_a_bad_key_is_refused(home, content, folder, message):
    if content is not None:
        (home / "key").write_bytes(content)
    with pytest.raises(UserError, match=message):
        find_key(home / "key", folder and home / folder, pytest.fail)
