"""How the gain of the later requests is carried over to those before the caches had filled."""

import numpy as np

from vllm_kvevents._analysis.replay.settling import Columns, Replayed, estimate_gain
from vllm_kvevents._requests.request import Request
from vllm_kvevents._requests.workload import Workload


def test_an_apps_first_request_is_not_taken_to_gain_its_whole_miss():
    hits = np.array([0, *[368, 384] * 20])
    fixed_hits = np.array([0, *[400] * 40])
    requests = [
        Request(number=number, request_id="r", call="r", prompt_tokens=450, hit_tokens=int(hit))
        for number, hit in enumerate(hits)
    ]
    columns = Columns(Workload(requests=requests))
    fills = np.array([0, *[1] * 40])
    gain = estimate_gain(Replayed(columns, fixed_hits, fills), Replayed(columns, hits, fills), 2)
    assert 960 <= gain.saved_tokens <= 960 + 32
