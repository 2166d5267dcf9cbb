"""Small traces of hash ids, and ways to read the results of a trace."""

import json
import random

from vllm_kvevents import analysis


def _rewriting_session(turns, first=0):
    """Each turn replaces the last blocks of the one before. The same ids recur at other depths."""
    return [[first, *range(2 * turn), -1 - turn % 5, 7] for turn in range(turns)]


def rewriting_sessions(seed):
    """The hash ids of two such sessions and of forks from them. An odd seed shuffles the order."""
    pick = random.Random(seed)
    prompts = [*_rewriting_session(70), *_rewriting_session(50, first=1)]
    prompts += [
        each[: pick.randint(1, len(each))] + [3] * seed for each in pick.sample(prompts, 60)
    ]
    if seed % 2:
        pick.shuffle(prompts)
    return prompts


MOONCAKE = [
    dict(timestamp=0, input_length=1100, output_length=5, hash_ids=[0, 1, 2]),
    dict(timestamp=1, input_length=1500, output_length=5, hash_ids=[0, 1, 3]),
    dict(timestamp=2, input_length=600, output_length=5, hash_ids=[0, 4]),
    dict(timestamp=3, input_length=10, output_length=5, hash_ids=[5]),
    dict(timestamp=4, input_length=2000, output_length=5, hash_ids=[0, 1, 6, 7]),
    dict(timestamp=5, input_length=2000, output_length=5, hash_ids=[0, 1, 6, 7]),
]


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def sizes(others):
    return [(other["request_id"], other["blocks"], other["tokens"]) for other in others]


def hits(path, **options):
    """Each request's hit in an unlimited cache, on which `report` and `plan` must agree."""
    found = [request.hit_tokens for request in analysis.requests(path, **options)]
    assert analysis.report(path, **options).prompts.hit_tokens == sum(found)
    plan = analysis.plan(path, **options)
    assert sum(each.ceiling_hit_tokens for each in (plan, *plan.other_models)) == sum(found)
    return found
