"""The short cuts of `plan` and the diagnosis give what the rule in `_cache` gives."""

import json
import random
from collections import OrderedDict
from itertools import takewhile

import pytest

from tests.plain.made_up import A, batch, new, removed
from vllm_kvevents import CacheMirror, HashScheme, analysis, block_hashes
from vllm_kvevents._cache.hashing import HashChain
from vllm_kvevents._cache.hit_rules import Prediction, hit_on_prefix
from vllm_kvevents._cache.layout import CacheGroup, Layout
from vllm_kvevents.updates import Synced

SCHEME = HashScheme(4)


@pytest.mark.parametrize("lookahead", [0, 1])
@pytest.mark.parametrize("held_back", [0, 4])
@pytest.mark.parametrize("computed_tail", [1, 2])
def test_the_hit_on_a_shared_prefix(lookahead, held_back, computed_tail):
    scheme = HashScheme(4, lookahead=lookahead)
    groups = (CacheGroup(0, "full_attention", 4, held_back=held_back),)
    layout = Layout(groups, 4, 4, lookahead=lookahead, computed_tail=computed_tail)
    for length in range(1, 20):
        for shared in range(length + 1):
            held = dict.fromkeys(block_hashes(range(shared), scheme), 1)
            chain = HashChain(list(range(length)), scheme, None, None)
            ((hit, _),) = Prediction(chain, layout, (), lambda tiers, held=held: held.get).hits(1)
            assert hit_on_prefix(layout, length, shared) == dict(hit.local).get("GPU", 0)


@pytest.mark.parametrize("seed", range(3))
def test_the_quick_replay_hits_what_a_mirror_of_its_cache_would(tmp_path, seed):
    pick = random.Random(seed)
    prompts = [[1]]
    for _ in range(200):
        earlier = pick.choice(prompts[-20:])
        kept = pick.choice((earlier, earlier[: pick.randint(1, len(earlier))]))
        prompts.append((kept + pick.choices(range(3), k=pick.randint(0, 9)))[:60])
    mirror, lru, rows, hits = CacheMirror(scheme=SCHEME), OrderedDict(), [], 0
    mirror.apply(Synced(A))
    for prompt in prompts:
        hashes = block_hashes(prompt, SCHEME)
        rows.append(json.dumps(dict(block_size=4, input_length=len(prompt), hash_ids=hashes)))
        before_last_token = hashes[: (len(prompt) - 1) // 4]
        hit = 4 * len(list(takewhile(lru.__contains__, before_last_token)))
        assert mirror.match(prompt)[A].tokens == hit
        hits += hit
        gained = [each for each in hashes if each not in lru]
        for each in reversed(hashes):
            lru[each] = None
            lru.move_to_end(each)
        evicted = [lru.popitem(last=False)[0] for _ in range(len(lru) - 30)]
        mirror.apply(batch(new(*gained), removed(*evicted)))
    (tmp_path / "trace").write_text("\n".join(rows))
    plan = analysis.plan(tmp_path / "trace", blocks=30 + 2)  # a null block and a partial one
    assert 0 < plan.scenarios[0].hit_tokens == hits < plan.ceiling_hit_tokens
