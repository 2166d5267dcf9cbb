"""The tree in which `plan` keeps the prompts' blocks."""

import pytest

from tests.plain.traces import rewriting_sessions
from vllm_kvevents._requests.blocks import Chain, PrefixTree


@pytest.mark.parametrize("seed", range(4))
def test_paths_stay_short_when_turns_rewrite_their_last_blocks(seed):
    prompts = rewriting_sessions(seed)
    tree = PrefixTree()
    ends = [tree.add(prompt) for prompt in prompts]
    prefixes = {tuple(each[:end]) for each in prompts for end in range(1, len(each) + 1)}
    assert len(tree) == len(prefixes)
    straight, moved = tree.straightened()
    assert max(len(straight.path(moved(end))) for end in ends) <= 6
    assert seed % 2 or (tree.is_crooked and len(tree.path(ends[69])) == 70)
    assert [straight.add(prompt) for prompt in prompts] == list(map(moved, ends))


def test_a_chain_gives_its_hashes_from_any_depth_on():
    chain = Chain([1, 2, 3, 90]).continued(3, [4, 5, 91]).continued(5, []).continued(5, [6, 7])
    for skipped in range(9):
        assert chain.hashes(skipped) == [1, 2, 3, 4, 5, 6, 7][skipped:]
