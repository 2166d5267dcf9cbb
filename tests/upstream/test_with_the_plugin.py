"""With the series in vLLM, the plugin leaves the labels to it, and adds records and snapshots."""

from tests.harness.series import environment
from tests.plain.made_up import record
from tests.server.helpers import complete, flags, serve
from tests.sockets.network import Follower
from vllm_kvevents import Subscriber, analysis
from vllm_kvevents.updates import Batch, Snapshot


def test_labels_are_vllms_and_a_late_subscriber_gets_a_snapshot(vllm_with_series, tmp_path):
    variables = environment(vllm_with_series, plugins=True)
    variables["KVEVENTS_SNAPSHOT_ENDPOINT"] = "tcp://*:0"
    words = flags(report_origin=True, report_reuse="hashes", buffer_steps=1)
    with serve(words, env=variables) as server:
        for first in range(3):
            complete(server, range(first, first + 33))
        with Subscriber(server.url) as subscriber:
            follower = Follower(subscriber)
            follower.until(lambda: follower.of(Snapshot))
            complete(server, range(49))
            follower.until(lambda: follower.of(Batch))
        assert "leaves the labels to this vLLM" in server.log()
    (stream,) = follower.mirror.streams()
    assert follower.mirror.blocks(stream) == {("GPU", 0): 7}
    reused, new = follower.of(Batch)[0].batch.events[:2]
    assert (reused.origin, new.origin, new.layout) == ("REUSED", "NEW", None)  # vLLM's own
    assert (reused.admission.hit_tokens, new.request_id) == (32, reused.request_id)
    plan = analysis.plan(record(tmp_path / "r", follower.updates), since="all")
    assert (plan.prompt_tokens, plan.observed_hit_tokens, plan.today.hit_tokens) == (49, 32, 32)
