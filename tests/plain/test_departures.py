"""What a mirror and the accounting do when a server leaves the fleet."""

import random

import pytest

from tests.plain.made_up import batch, new
from vllm_kvevents import CacheMirror, Health
from vllm_kvevents.updates import Gap, StreamId, Synced


def left(stream, missed=0):
    return Gap(stream, missed, "it left the list", left=True)


@pytest.mark.parametrize("most_servers", [3, 12], ids=["no index", "index"])
def test_a_mirror_holds_only_the_servers_that_are_there(most_servers):
    pick = random.Random(0)
    mirror = CacheMirror()
    held = {}
    for _ in range(400):
        stream = StreamId(f"server {pick.randrange(most_servers)}")
        if pick.random() < 0.3:
            held.pop(stream, None)
            mirror.apply(left(stream))
        else:
            hashes = pick.sample(range(20), 3)
            held.setdefault(stream, set()).update(hashes)
            mirror.apply(batch(new(*hashes), on=stream))
            mirror.apply(Synced(stream))
        assert mirror.streams() == list(held)
        assert all(mirror.health(each) is Health.EXACT for each in held)
        for block_hash in range(20):
            holders = {each for each in held if block_hash in held[each]}
            assert {place.stream for place in mirror.locate(block_hash)} == holders
