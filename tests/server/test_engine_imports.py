"""What the plugin imports into the engine's process of a real `vllm serve`."""

from pathlib import Path

from tests.server.helpers import complete, flags, serve

ANALYSIS = {"analysis", "_analysis", "_recording", "_report", "_requests", "_subscribe"}
ITS_DEPENDENCIES = {"cryptography", "pyarrow", "rich"}  # vLLM imports the others itself


def test_the_engine_imports_no_analysis(tmp_path):
    listing = tmp_path / "modules"
    words = flags(settings={"report_reuse": "all", "snapshot_endpoint": f"ipc://{tmp_path}/snap"})
    words += ["--scheduler-cls", "tests.server.listing_scheduler.ListingScheduler"]
    words += ["--no-async-scheduling"]
    variables = {"MODULE_LIST": str(listing), "PYTHONPATH": str(Path(__file__).parents[2])}
    with serve(words, env=variables) as server:
        for _ in range(2):  # by the second request, every kind of record has been made
            complete(server, range(40))
        assert "kvevents is active" in server.log()
    modules = [name.split(".") for name in listing.read_text().split()]
    ours = {parts[1] for parts in modules if parts[0] == "vllm_kvevents" and len(parts) > 1}
    assert {"block_pool_ext", "_publish"} <= ours
    assert not ours & ANALYSIS
    assert not {parts[0] for parts in modules} & ITS_DEPENDENCIES
