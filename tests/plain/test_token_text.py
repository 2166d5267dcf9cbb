"""Token ids held as text, so that prompts are compared at the speed of strings."""

import random

from vllm_kvevents._requests.token_text import as_text, as_token_ids, common_run


def test_common_run_agrees_with_a_plain_count():
    pick = random.Random(0)
    for length in [*range(70), 1000, 5000]:
        same = pick.choices(range(0xD700, 0xE100), k=length)  # surrogates among them
        assert as_token_ids(as_text(same)) == same
        assert common_run(as_text([9, *same, 1, 5]), 1, as_text([*same, 2, 5]), 0) == length
        assert common_run(as_text(same), 0, as_text([*same, -1, 2**70]), 0) == length
