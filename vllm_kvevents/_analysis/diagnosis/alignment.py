"""What two prompts still have in common after their first difference."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from ..._requests.token_text import common_run, common_run_back

_SEED_TOKENS = 8  # a run starts from this many equal tokens
_MAX_SEARCHES = 128  # each is linear, so no input makes the whole worse than that


class Run(NamedTuple):
    """Tokens that are the same in a prompt and in an earlier one."""

    start: int
    earlier_start: int
    length: int

    @property
    def end(self) -> int:
        """Where it ends in the later prompt."""
        return self.start + self.length

    @property
    def earlier_end(self) -> int:
        """Where it ends in the earlier prompt."""
        return self.earlier_start + self.length


def runs_after(text: str, earlier: str, divergence: int) -> list[Run]:
    """The common runs after `divergence`, in the order of `text`.

    While nothing matches, the search takes longer and longer strides. A run that it lands in is
    then followed back to its start.
    """
    runs: list[Run] = []
    covered = divergence  # in `text`
    expected = divergence  # in `earlier`, if nothing has moved
    position = divergence
    stride = _SEED_TOKENS
    last_position = len(text) - _SEED_TOKENS
    for _ in range(_MAX_SEARCHES):
        if position > last_position:
            break
        seed = text[position : position + _SEED_TOKENS]
        found = _find(seed, earlier, expected + position - covered, expected, divergence)
        if found < 0:
            if position == last_position:
                break
            position = min(position + stride, last_position)
            stride *= 2
            continue
        room = min(position - covered, found - divergence)
        before = common_run_back(text, position, earlier, found, room)
        length = before + common_run(text, position, earlier, found)
        run = Run(position - before, found - before, length)
        runs.append(run)
        covered = run.end
        expected = run.earlier_end
        position = covered
        stride = _SEED_TOKENS
    return runs


def _find(seed: str, earlier: str, likeliest: int, expected: int, divergence: int) -> int:
    """Look first where a replacement would leave it. Prefer a place ahead to a move back."""
    if earlier.startswith(seed, likeliest):
        return likeliest
    first = earlier.find(seed, divergence)
    return max(first, earlier.find(seed, expected)) if 0 <= first < expected else first


def is_reordering(text: str, earlier: str, runs: Sequence[Run], unseen_tail: int) -> bool:
    """Whether some runs have changed places, and nothing else has changed among them.

    Args:
        text: the later prompt.
        earlier: the earlier one.
        runs: their common runs after the first difference.
        unseen_tail: how many tokens at the end of either may be missing from the recording.
    """
    furthest = 0
    moved: Sequence[Run] = ()
    for count, run in enumerate(runs, 1):
        if run.earlier_start + run.length // 2 < furthest:
            moved = runs[:count]
        furthest = max(furthest, run.earlier_end)
    if not moved:
        return False
    start = min(moved[0].start, *(run.earlier_start for run in moved))
    end = moved[-1].end
    earlier_end = max(run.earlier_end for run in moved)
    ours = Counter(text[start:end])
    theirs = Counter(earlier[start:earlier_end])
    changed = (ours - theirs).total() + (theirs - ours).total()
    if end == len(text) or earlier_end == len(earlier):
        changed -= 2 * unseen_tail
    lengths = [run.length for run in moved]
    repeated = sum(lengths) - _covered_in_earlier(moved)  # a copy is an insertion, not a move
    displaced = sum(lengths) - max(lengths)
    return 4 * changed <= displaced and 2 * repeated <= displaced


def _covered_in_earlier(runs: Sequence[Run]) -> int:
    covered = 0
    reached = 0
    for run in sorted(runs, key=lambda run: run.earlier_start):
        covered += max(0, run.earlier_end - max(reached, run.earlier_start))
        reached = max(reached, run.earlier_end)
    return covered
