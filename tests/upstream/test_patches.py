"""The form of the patch files, and the tool that writes them."""

import re
from email import message_from_bytes

import pytest

from upstream.series import STOCK_TAG, SeriesError, check_out, export, fixes, git, patches

RFC_THRESHOLD = 500  # vLLM asks for an RFC above this many lines


def test_the_series_is_small_enough_to_need_no_rfc(tmp_path):
    counts = git(tmp_path, "apply", "--numstat", "--include", "vllm/*", *patches())
    added = sum(int(line.split()[0]) for line in counts.splitlines())
    assert 0 < added < RFC_THRESHOLD


@pytest.mark.parametrize("patch", patches(), ids=lambda patch: patch.name[:4])
def test_each_patch_has_a_reason_and_tests_and_each_feature_has_docs(patch):
    reason, changes = message_from_bytes(patch.read_bytes()).get_payload().split("\n---\n", 1)
    assert reason.strip()
    assert "Signed-off-by" not in reason
    folders = set(re.findall(r"^\+\+\+ b/(\w+)/", changes, re.MULTILINE))
    assert folders >= {"vllm", "tests"}
    assert "docs" in folders or patch in fixes()


def test_the_fixes_come_first_and_have_no_setting():
    assert fixes() == patches()[:3]
    for patch in fixes():
        assert not re.search("report_origin|report_reuse|vllm/config/", patch.read_text())


def commit(tree, subject):
    (tree / "notes.txt").write_text(subject + "\n")
    git(tree, "add", "--all")
    git(tree, "commit", "--message", subject)


@pytest.fixture
def tree(tmp_path):
    """A checkout with no commit after the stock one."""
    tree = tmp_path / "tree"
    tree.mkdir()
    git(tree, "init")
    commit(tree, "Stock")
    git(tree, "tag", STOCK_TAG)
    return tree


@pytest.fixture
def folder(tmp_path):
    """A series of one patch."""
    folder = tmp_path / "series"
    folder.mkdir()
    (folder / "0001-Old.patch").touch()
    return folder


def test_an_export_replaces_the_old_patches(tree, folder):
    commit(tree, "First")
    commit(tree, "Second")
    export(tree, folder)
    assert [patch.name for patch in patches(folder)] == ["0001-First.patch", "0002-Second.patch"]


def test_the_users_git_settings_do_not_change_an_export(tree, folder, tmp_path, monkeypatch):
    commit(tree, "First")
    export(tree, folder)
    expected = [patch.read_bytes() for patch in patches(folder)]
    (tmp_path / ".gitconfig").write_text("[format]\nsignOff = true\n[diff]\nnoprefix = true\n")
    monkeypatch.setenv("HOME", str(tmp_path))
    export(tree, folder)
    assert [patch.read_bytes() for patch in patches(folder)] == expected


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda tree: (tree / "notes.txt").write_text("edited"), "not committed"),
        (lambda tree: git(tree, "checkout", "--detach"), "Finish the rebase"),
        (lambda tree: git(tree, "reset", "--hard", STOCK_TAG), "no commit after"),
        (lambda tree: (tree / ".git").rename(tree / "moved"), "make series-edit"),
    ],
)
def test_an_unfinished_checkout_leaves_the_patches_alone(tree, folder, spoil, message):
    commit(tree, "First")
    spoil(tree)
    with pytest.raises(SeriesError, match=message):
        export(tree, folder)
    assert [patch.name for patch in patches(folder)] == ["0001-Old.patch"]


def test_a_checkout_is_never_overwritten(tree):
    with pytest.raises(SeriesError, match="may hold your edits"):
        check_out(tree)
