"""Small traces of hash ids."""

import random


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
