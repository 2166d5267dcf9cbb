"""A tree that version 0.1.0 patched, whose copies lie at paths that later versions do not use."""

import compileall

import pytest

from tests.patch.released import apply_released_patch
from tests.patch.trees import copy_sources, picture, replace


@pytest.fixture
def old_root(tmp_path):
    root = copy_sources(tmp_path / "old")
    apply_released_patch(root)
    return root


def run_once(root):
    """Leave bytecode in the patch's folders, as running vLLM does."""
    assert compileall.compile_dir(root / "vllm/_kvevents", quiet=1)


def test_status_names_another_version(old_root, patch):
    before = picture(old_root)
    code, out, _ = patch("status", old_root)
    assert (code, out.split(":")[0]) == (1, "applied by another version of vllm-kvevents")
    assert picture(old_root) == before


def test_apply_gives_the_same_tree_as_on_stock_vllm(root, old_root, patch):
    run_once(old_root)
    assert patch("apply", old_root).code == 0
    assert patch("status", old_root).out.startswith("applied: ")
    assert not (old_root / "vllm/_kvevents/_stream").exists()
    patch("apply", root)
    # Python itself replaces the bytecode in the folders that are still in use.
    updated = {path: item for path, item in picture(old_root).items() if "__pycache__" not in path}
    assert updated == picture(root)


def test_revert_restores_every_byte_and_leaves_no_folder(root, old_root, patch):
    run_once(old_root)
    assert patch("revert", old_root).code == 0
    assert picture(old_root) == picture(root)


@pytest.mark.parametrize("action", ["apply", "revert"])
def test_an_edited_copy_at_an_old_path_is_not_deleted(old_root, patch, action):
    replace(old_root / "vllm/_kvevents/_stream/ledger.py", "True", "False")
    before = picture(old_root)
    code, _, err = patch(action, old_root)
    assert code == 1
    assert "would be lost: vllm/_kvevents/_stream/ledger.py" in err
    assert picture(old_root) == before
