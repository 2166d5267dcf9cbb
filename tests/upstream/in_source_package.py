"""The series on vLLM's source package, under vLLM's own tests and ruff configuration.

This downloads the package and takes minutes, so only `make test-upstream` collects it.
"""

import runpy
import shutil
import subprocess
import sys
from collections import Counter
from xml.etree import ElementTree

import msgspec
import pytest

from tests.harness.series import PROJECT, environment
from upstream.series import STOCK_TAG, apply, check_out, export, fixes, git, patches
from vllm_kvevents._sandbox import launch

# vLLM's tests of events, and of the code that the series edits. Those that start an engine or
# bind a port on every interface, as most of tests/distributed/test_events.py does, are left out.
VLLM_TESTS = [
    "tests/distributed/test_events.py::test_default_endpoints_do_not_collide_across_dp_ranks",
    "tests/distributed/test_events.py::test_null_publisher",
    "tests/distributed/test_kv_cache_events.py",
    "tests/v1/core/prefix_cache/test_mamba_shared_prefix_checkpoint.py",
    "tests/v1/core/prefix_cache/test_partial_prefix_cache_hits.py",
    "tests/v1/core/prefix_cache/test_partial_prefix_cache_primitives.py",
    "tests/v1/core/test_async_scheduler.py",
    "tests/v1/core/test_contiguous_kv_packing.py",
    "tests/v1/core/test_deferred_block_free.py",
    "tests/v1/core/test_kv_cache_utils.py",
    "tests/v1/core/test_mamba_align_chunk_split.py",
    "tests/v1/core/test_prefix_caching.py",
    "tests/v1/core/test_prefix_replay.py",
    "tests/v1/core/test_scheduler.py",
    "tests/v1/core/test_single_type_kv_cache_manager.py",
    "tests/v1/core/test_swa_inflight_window_free.py",
    "tests/v1/kv_connector/unit/offloading_connector/test_boundary.py",
    "tests/v1/kv_connector/unit/offloading_connector/test_config.py",
    "tests/v1/kv_connector/unit/offloading_connector/test_events.py",
    "tests/v1/kv_connector/unit/offloading_connector/test_scheduler.py",
    "tests/v1/kv_connector/unit/test_hisparse_connector.py",
    "tests/v1/kv_connector/unit/test_kv_load_failure_recovery.py",
    "tests/v1/kv_connector/unit/test_lmcache_connector.py",
    "tests/v1/kv_connector/unit/test_mooncake_store_connector.py",
    "tests/v1/kv_connector/unit/test_mooncake_store_scheduler.py",
    "tests/v1/kv_connector/unit/test_nixl_connector_hma.py::"
    "test_failed_load_rezeroes_unwritten_skipped_blocks",
    "tests/v1/kv_connector/unit/test_output_aggregator.py",
    "tests/v1/kv_connector/unit/test_remote_prefill_lifecycle.py",
    "tests/v1/kv_connector/unit/test_umbp_core.py",
    "tests/v1/kv_connector/unit/test_umbp_events.py",
    "tests/v1/kv_connector/unit/test_umbp_lazy.py",
    "tests/v1/kv_offload/test_file_mapper.py",
    "tests/v1/kv_offload/tiering/test_fs_tier.py",
    "tests/v1/simple_kv_offload/test_kv_events.py",
    "tests/v1/simple_kv_offload/test_scheduler.py",
]

pytestmark = pytest.mark.timeout(1800)


@pytest.fixture(scope="module")
def tree(tmp_path_factory):
    tree = tmp_path_factory.mktemp("source") / "vllm"
    check_out(tree)
    # vLLM's scheduler tests read this model's configuration, and a folder of its name comes first.
    shutil.copytree(launch.MODEL_DIR, tree / "facebook/opt-125m")
    with (tree / ".git/info/exclude").open("a") as excluded:
        excluded.write("/facebook/\n/results.xml\n")
    return tree


def switch(tree, revision):
    git(tree, "checkout", "--force", revision)


def commit_of(patch):
    """The patch's commit in the whole series."""
    return f"series~{patches()[::-1].index(patch)}"


def number(patch):
    return patch.name[:4]


@pytest.fixture(scope="module")
def outcomes_at(tree):
    """Gives the outcomes of vLLM's tests at a revision. Equal contents are tested once."""
    known = {}

    def outcomes_at(revision):
        contents = git(tree, "rev-parse", f"{revision}^{{tree}}")
        if contents not in known:
            switch(tree, revision)
            known[contents] = run_vllm_tests(tree, VLLM_TESTS)
        return known[contents]

    return outcomes_at


def run_vllm_tests(tree, tests):
    """The outcome of each test. The sandbox's platform stands in for a device."""
    results = tree / "results.xml"
    results.unlink(missing_ok=True)
    # This sets the top conftest.py aside, which needs all of vLLM's test dependencies.
    options = ["-q", "--tb", "line", "--confcutdir", "tests/v1", "--junitxml", results]
    variables = launch.environment("full", environment(tree, plugins=False))
    command = [sys.executable, "-m", "pytest", *options, *tests]
    run = subprocess.run(
        command, cwd=tree, env=variables, capture_output=True, text=True, check=False
    )
    assert run.returncode in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED), run.stdout[-4000:]
    outcomes = {}
    for case in ElementTree.parse(results).iter("testcase"):
        problems = [part.tag for part in case if part.tag in ("failure", "error", "skipped")]
        outcomes[case.get("classname"), case.get("name")] = problems[0] if problems else "passed"
    return outcomes


def check_against_stock(tree, outcomes_at, revision):
    """Some of vLLM's tests need a model, so the measure is what passes on stock vLLM here."""
    switch(tree, revision)
    changed = git(tree, "diff", "--name-only", STOCK_TAG, "--", "*.py").split()
    for words in (["check"], ["format", "--check"]):
        subprocess.run([sys.executable, "-m", "ruff", *words, *changed], cwd=tree, check=True)

    stock, patched = outcomes_at(STOCK_TAG), outcomes_at(revision)
    print("stock:", dict(Counter(stock.values())))
    print("patched:", dict(Counter(patched.values())))
    passed_before = {test for test, outcome in stock.items() if outcome == "passed"}
    added = patched.keys() - stock.keys()
    assert passed_before
    assert added
    assert {test for test in passed_before | added if patched.get(test) != "passed"} == set()


@pytest.mark.parametrize("patch", patches(), ids=number)
def test_each_patch_passes_vllms_tests_and_ruff(tree, outcomes_at, patch):
    check_against_stock(tree, outcomes_at, commit_of(patch))


@pytest.mark.parametrize("patch", fixes(), ids=number)
def test_each_fix_stands_alone_on_stock(tree, outcomes_at, patch):
    switch(tree, STOCK_TAG)
    apply(tree, patch)
    check_against_stock(tree, outcomes_at, git(tree, "rev-parse", "HEAD").strip())


@pytest.mark.parametrize("patch", patches(), ids=number)
def test_each_new_test_fails_without_its_change(tree, outcomes_at, patch):
    commit = commit_of(patch)
    added = outcomes_at(commit).keys() - outcomes_at(f"{commit}^").keys()
    switch(tree, commit)
    git(tree, "checkout", f"{commit}^", "--", "vllm")
    files = git(tree, "diff", "--name-only", f"{commit}^", commit, "--", "tests").split()
    outcomes = run_vllm_tests(tree, files)
    print("new tests:", len(added))
    assert added
    assert {test: outcomes[test] for test in added} == dict.fromkeys(added, "failure")


def test_the_plugin_labels_a_vllm_with_only_the_fixes(tree):
    switch(tree, commit_of(fixes()[-1]))
    variables = {"KVEVENTS_SEEDS": "2", **environment(tree, plugins=True)}
    files = ["tests/scheduler/test_laws.py", "tests/scheduler/test_streams.py"]
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *files]
    subprocess.run(command, cwd=PROJECT, env=variables, check=True)


def test_vllms_example_subscriber_reads_the_labels(tree):
    switch(tree, "series")
    example = runpy.run_path(str(tree / "examples/features/kv_events/kv_events_subscriber.py"))
    store = dict.fromkeys(["parent_block_hash", "lora_id", "medium", "lora_name"])
    store.update(type="BlockStored", block_hashes=[1], token_ids=[5], block_size=1)
    store.update(origin="PROMOTED", promotion="LOADED")
    payload = msgspec.msgpack.encode([0.0, [store], 0])
    (event,) = msgspec.msgpack.decode(payload, type=example["KVEventBatch"]).events
    assert (event.origin, event.promotion) == ("PROMOTED", "LOADED")


def test_regenerating_gives_the_same_bytes(tree, tmp_path):
    switch(tree, "series")
    export(tree, tmp_path)
    regenerated = {patch.name: patch.read_bytes() for patch in patches(tmp_path)}
    assert regenerated == {patch.name: patch.read_bytes() for patch in patches()}
