"""With the series in vLLM, the plugin leaves the labels to it and still serves snapshots."""

from tests.harness.series import environment
from tests.server.helpers import complete, flags, serve
from tests.sockets.network import Follower
from vllm_kvevents import Subscriber
from vllm_kvevents.updates import Batch, Snapshot


def test_labels_are_vllms_and_a_late_subscriber_gets_a_snapshot(vllm_with_series):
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
    events = follower.of(Batch)[0].batch.events
    # The plugin's own labels would name the request.
    assert [(event.origin, event.request_id) for event in events] == [
        ("REUSED", None),
        ("NEW", None),
    ]
