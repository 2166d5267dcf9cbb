"""Token ids held as text, so that prompts are compared at the speed of strings."""

import random

from vllm_kvevents._requests.token_text import as_text, as_token_ids, common_run, common_run_back


def test_common_run_agrees_with_a_plain_count():
    pick = random.Random(0)
    for length in [*range(70), 1000, 5000]:
        same = pick.choices(range(0xD700, 0xE100), k=length)  # surrogates among them
        assert as_token_ids(as_text(same)) == same
        assert common_run(as_text([9, *same, 1, 5]), 1, as_text([*same, 2, 5]), 0) == length
        assert common_run(as_text(same), 0, as_text([*same, -1, 2**70]), 0) == length


def test_common_run_back_agrees_with_a_plain_count():
    for length in [*range(70), 1000, 5000]:
        same = "x" * length
        for most in (0, length // 2, length, length + 1):
            found = common_run_back(f"ab{same}a", length + 2, f"c{same}b", length + 1, most)
            assert found == min(length, most)
