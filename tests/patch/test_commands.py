"""apply, revert, status and diff, on the source of the installed vLLM."""

import os
import py_compile
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import vllm_kvevents
from tests.patch.trees import CONFIG, EVENTS, POOL_COPY, SCHEDULER, git, picture, replace


@pytest.fixture
def plugin_source(tmp_path):
    """A copy of this package, for a test to make another version of."""
    source = Path(vllm_kvevents.__file__).parent
    return shutil.copytree(source, tmp_path / "other_version" / source.name)


def apply_from(plugin_source, root):
    """Run the copy's own `patch apply`. Python looks in the working directory first."""
    command = [sys.executable, "-m", "vllm_kvevents", "patch", "apply", "--vllm-root", root]
    subprocess.run(command, cwd=plugin_source.parent, check=True)


def test_applying_twice_changes_nothing_and_revert_restores_every_byte(root, patch):
    (root / EVENTS).chmod(0o440)
    stock = picture(root)
    assert patch("status").out.startswith("not applied: ")
    assert patch("apply") == (0, f"Patched {root / 'vllm'}.\n", "")
    patched, inode = picture(root), (root / SCHEDULER).stat().st_ino
    assert {path for path in stock if patched[path] != stock[path]} == {CONFIG, EVENTS, SCHEDULER}
    assert patch("status").out.startswith("applied: ")
    assert patch("status").code == 0

    assert "already patched" in patch("apply").out
    assert (picture(root), (root / SCHEDULER).stat().st_ino) == (patched, inode)

    py_compile.compile(root / POOL_COPY, doraise=True)  # as running vLLM would
    assert patch("revert").code == 0
    assert picture(root) == stock
    assert patch("revert") == (0, f"{root / 'vllm'} is not patched.\n", "")


def test_git_applies_the_diff_to_the_same_effect_and_revert_undoes_that(root, patch):
    git(root, "init")
    stock, diff = picture(root), patch("diff").out
    assert picture(root) == stock
    git(root, "apply", "--whitespace=error", stdin=diff)
    by_git = picture(root)
    assert patch("status").out.startswith("applied: ")
    assert patch("diff").out == diff
    patch("revert")
    assert picture(root) == stock
    patch("apply")
    assert picture(root) == by_git


def test_vllms_own_files_only_gain_marked_lines(root, patch):
    stock = {path: (root / path).read_text() for path in (CONFIG, EVENTS, SCHEDULER)}
    patch("apply")
    marked = re.compile(r"^ *# kvevents: begin .*?# kvevents: end\n", re.MULTILINE | re.DOTALL)
    for path, text in stock.items():
        unmarked, blocks = marked.subn("", (root / path).read_text())
        assert blocks > 0
        assert unmarked == text


def test_windows_line_ends_are_kept(root, patch):
    (root / EVENTS).write_bytes((root / EVENTS).read_bytes().replace(b"\n", b"\r\n"))
    stock = picture(root)
    patch("apply")
    assert b"    origin: str | None = None\r\n" in (root / EVENTS).read_bytes()
    (root / POOL_COPY).write_bytes((root / POOL_COPY).read_bytes().replace(b"\n", b"\r\n"))
    assert patch("status").out.startswith("applied: ")
    patch("revert")
    assert picture(root) == stock


def test_the_default_is_the_installed_vllm_which_is_not_imported(root):
    script = (
        "import sys; from vllm_kvevents._cli.main import main; main(['patch', 'apply']);"
        "print({'vllm', 'torch', 'numpy'} & set(sys.modules))"
    )
    env = {**os.environ, "PYTHONPATH": str(root)}
    output = subprocess.check_output([sys.executable, "-c", script], env=env, text=True)
    assert output == f"Patched {root / 'vllm'}.\nset()\n"


def test_the_root_may_be_the_package_itself_but_nothing_else(root, patch):
    assert patch("apply", root / "vllm").code == 0
    assert (root / POOL_COPY).exists()
    for wrong in (root / "vllm/v1", root / "absent", root / EVENTS):
        code, _, err = patch("apply", wrong)
        assert code == 1
        assert f"{wrong} is neither a vLLM checkout nor a vllm package" in err


@pytest.mark.parametrize("version", [None, "0.1.dev1+gabc"])
def test_a_checkout_that_names_no_release_is_patched_with_a_note(root, patch, version):
    (root / "vllm/_version.py").unlink()
    if version:
        (root / "vllm/_version.py").write_text(f"__version__ = version = '{version}'\n")
    code, _, err = patch("apply")
    assert code == 0
    assert "does not say which release it is" in err


def test_a_name_that_only_the_engines_description_uses_is_not_required(root, patch):
    assert not (root / "vllm/v1/kv_offload").exists()
    assert patch("apply").code == 0
    internals = root / "vllm/_kvevents/_engine/vllm_internals.py"
    assert "from vllm.v1.kv_offload" in internals.read_text()


def test_the_patch_follows_the_plugins_imports_and_fields(root, plugin_source):
    (plugin_source / "_late").mkdir()
    (plugin_source / "_late/__init__.py").write_text("import heavy\n")
    (plugin_source / "_late/first.py").write_text("from . import second\n")
    (plugin_source / "_late/second.py").write_text("from .._errors import UserError\n")
    with (plugin_source / "_engine/attach.py").open("a") as file:
        file.write("def later():\n    from .._late.first import second\n")
    pool = plugin_source / "block_pool_ext.py"
    replace(pool, "    def __hash__", "    tier: int = 0\n\n    def __hash__")
    replace(pool, "self.promotion))", "self.promotion, self.tier))")
    apply_from(plugin_source, root)
    copied = root / "vllm/_kvevents"
    assert {path.name for path in (copied / "_late").iterdir()} >= {"first.py", "second.py"}
    assert (copied / "_errors.py").exists()
    assert {path.read_text() for path in copied.rglob("__init__.py")} == {""}
    assert "    tier: int = 0\n" in (root / EVENTS).read_text()
    assert "    self.tier,\n" in (root / EVENTS).read_text()


def test_another_versions_patch_is_updated(root, patch, plugin_source):
    patch("apply")
    current = picture(root)
    patch("revert")
    (plugin_source / "_engine/since_dropped.py").write_text("DROPPED = True\n")
    with (plugin_source / "_engine/attach.py").open("a") as file:
        file.write("from . import since_dropped\n")
    replace(plugin_source / "block_pool_ext.py", "    load_seconds: float", "    seconds: float")
    apply_from(plugin_source, root)
    code, out, _ = patch("status")
    assert (code, out.split(":")[0]) == (1, "applied by another version of vllm-kvevents")
    assert patch("apply").code == 0
    assert picture(root) == current


def test_after_vllm_is_reinstalled_apply_completes_the_patch(root, patch):
    stock = {path: (root / path).read_bytes() for path in (CONFIG, EVENTS, SCHEDULER)}
    patch("apply")
    patched = picture(root)
    for path, content in stock.items():  # an installer leaves the files that it does not know
        (root / path).write_bytes(content)
    code, out, _ = patch("status")
    assert (code, out.split(":")[0]) == (1, "partly applied")
    patch("apply")
    assert picture(root) == patched


def test_bytecode_that_ignores_its_source_does_not_hide_the_patch(root, patch):
    mode = py_compile.PycInvalidationMode.UNCHECKED_HASH
    bytecode = Path(py_compile.compile(root / EVENTS, invalidation_mode=mode))
    patch("apply")
    assert not bytecode.exists()


def test_new_files_are_as_readable_as_vllms_whatever_the_umask(root, patch):
    umask = os.umask(0o077)
    try:
        patch("apply")
    finally:
        os.umask(umask)
    assert (root / POOL_COPY).stat().st_mode == (root / "vllm/__init__.py").stat().st_mode
    assert (root / "vllm/_kvevents").stat().st_mode == (root / "vllm").stat().st_mode
