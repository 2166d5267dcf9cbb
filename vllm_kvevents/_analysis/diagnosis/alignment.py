"""The edits that turn one sequence of tokens into another, as a diff would list them."""

from bisect import bisect
from collections import Counter
from dataclasses import dataclass
from math import isqrt
from typing import NamedTuple

from ..._requests.token_text import common_run, common_run_back

SEED = 8  # a run starts from this many equal tokens
SOLID = 24  # a shorter run may be boilerplate, so it does not part two edits
_MAX_SCANS = 64  # the searches together read the earlier sequence at most this often
_SEARCH_COST = 256  # in tokens read
_NEAR = 512
_MAX_PADDED = 4  # one token repeated matches anywhere, so it starts only the first few runs
_MAX_FAILED_SEARCHES = 4  # for the end of a reordering
_SAMPLES = 8
_CHANCE_FACTOR = 4
_MIN_DISTINCT = 16  # two times or numbers may well have the same digits


class EqualRun(NamedTuple):
    """Tokens that are the same in both sequences."""

    start: int
    end: int
    earlier_start: int
    earlier_end: int


@dataclass(slots=True)
class Edit:
    """A stretch in which two sequences differ, and the equal run that follows the stretch.

    Attributes:
        start: where the stretch starts in the later sequence.
        end: where the run starts in the later sequence.
        earlier_start: as `start`, in the earlier sequence.
        earlier_end: as `end`, in the earlier sequence.
        matched: the length of the run.
        same: the stretch's tokens that both sequences have, as short runs or in another order.
        is_reordering: the stretch has the same pieces in another order.
    """

    start: int
    end: int
    earlier_start: int
    earlier_end: int
    matched: int
    same: int = 0
    is_reordering: bool = False

    @property
    def added(self) -> int:
        """How many of the stretch's tokens only the later sequence has."""
        return self.end - self.start - self.same

    @property
    def dropped(self) -> int:
        """How many of the stretch's tokens only the earlier sequence has."""
        return self.earlier_end - self.earlier_start - self.same

    @property
    def size(self) -> int:
        """The greater of `added` and `dropped`."""
        return max(self.end - self.start, self.earlier_end - self.earlier_start) - self.same


def edits_after(text: str, earlier: str, shared: int, reply_start: int) -> list[Edit]:
    """The edits that follow a common prefix of `shared` tokens. What is appended is no edit.

    `earlier` has a reply from `reply_start` on. A match with the reply beats a longer match.
    """
    runs = _find_runs(text, earlier, shared)
    in_order = _longest_in_order(runs, reply_start, len(earlier)) if len(runs) > 1 else runs
    edits: list[Edit] = []
    start = earlier_start = shared
    for run in in_order:
        edit = Edit(start, run.start, earlier_start, run.earlier_start, run.end - run.start)
        if len(in_order) < len(runs):
            _narrow(edit, edits[-1] if edits else None, text, earlier)
        edits.append(edit)
        start, earlier_start = run.end, run.earlier_end
    if not runs or (len(runs) == 1 and min(edits[0].added, edits[0].dropped) < _MIN_DISTINCT):
        return edits
    # A piece may have moved to, or from, beyond the last run that is in order.
    solid = [run for run in runs if run.end - run.start >= SEED + SEED // 2]
    end = max([start, *(run.end for run in solid)])
    earlier_end = max([earlier_start, *(run.earlier_end for run in solid)])
    rest = Edit(start, end, earlier_start, earlier_end, 0)
    has_reply = earlier_start >= reply_start + SEED
    edits = _join_reorderings(edits if has_reply else [*edits, rest], text, earlier)
    return _join_near([edit for edit in edits if edit is not rest])


def _find_runs(text: str, earlier: str, shared: int) -> list[EqualRun]:
    """Common runs, in the order of `text`.

    While nothing matches, the search takes longer and longer strides. A run in which a stride
    lands is then followed back to its start.
    """
    runs: list[EqualRun] = []
    position = shared  # in `text`
    solid_end = expected = shared  # where the last solid run ends, in `text` and in `earlier`
    last_position = len(text) - SEED
    earlier_length = len(earlier)
    budget = _MAX_SCANS * (earlier_length + _SEARCH_COST)
    while position <= last_position and budget > 0:
        seed = text[position : position + SEED]
        gap = position - solid_end
        # Right after a run, a seed most likely holds changed tokens, which are nowhere.
        reach = _NEAR if gap < SOLID and position < last_position else earlier_length
        found = expected + gap  # where the seed would be after a replacement
        if len(runs) > _MAX_PADDED and seed.count(seed[0]) == SEED:
            found = -1
        elif not earlier.startswith(seed, found):
            found = _find(seed, earlier, max(shared, expected - reach), expected, expected + reach)
        budget -= _SEARCH_COST + (found - expected if found >= expected else reach)
        if found < 0:
            if position == last_position:
                break
            position += gap // 2 if gap > 2 * SEED else SEED
            if position > last_position:
                position = last_position
            continue
        # The run may reach back over runs that were found in the wrong copy of some boilerplate.
        room = min(gap, found - shared)
        before = common_run_back(text, position, earlier, found, room)
        while runs and runs[-1].start >= position - before:
            runs.pop()
        before = min(before, position - (runs[-1].end if runs else shared))
        after = common_run(text, position, earlier, found)
        runs.append(EqualRun(position - before, position + after, found - before, found + after))
        position += after
        if before + after >= SOLID:
            solid_end, expected = position, found + after
    return runs


def _find(seed: str, earlier: str, start: int, expected: int, end: int) -> int:
    """Look ahead up to `end`, then at the reply's end, and only then back to `start`."""
    found = earlier.find(seed, expected, end)
    if found < 0 and end < len(earlier):
        found = earlier.find(seed, max(end, len(earlier) - 2 * SOLID))
    return found if found >= 0 else earlier.find(seed, start, expected + SEED - 1)


def _longest_in_order(
    runs: list[EqualRun], reply_start: int, earlier_length: int
) -> list[EqualRun]:
    """Runs that both sequences have in one order. The longest are chosen first."""

    def rank(run: EqualRun) -> tuple[bool, int]:
        of_reply = run.earlier_end - max(run.earlier_start, reply_start)
        is_reply = run.earlier_end == earlier_length and of_reply >= 2 * SEED
        return is_reply, run.end - run.start

    chosen: list[EqualRun] = []
    for run in sorted(runs, key=rank, reverse=True):
        index = bisect(chosen, run)
        first = chosen[index - 1].earlier_end if index else 0
        last = chosen[index].earlier_start if index < len(chosen) else earlier_length
        first, last = max(first, run.earlier_start), min(last, run.earlier_end)
        if last - first >= SEED:
            shift = run.start - run.earlier_start
            chosen.insert(index, EqualRun(first + shift, last + shift, first, last))
    return chosen


def _narrow(edit: Edit, previous: Edit | None, text: str, earlier: str) -> None:
    """Give the runs beside an edit the tokens that a run out of order had taken from them."""
    room = min(edit.added, edit.dropped)
    behind = common_run_back(text, edit.end, earlier, edit.earlier_end, room)
    edit.end -= behind
    edit.earlier_end -= behind
    edit.matched += behind
    if previous is not None and room > behind:
        ahead = min(common_run(text, edit.start, earlier, edit.earlier_start), room - behind)
        edit.start += ahead
        edit.earlier_start += ahead
        previous.matched += ahead


def _join_reorderings(edits: list[Edit], text: str, earlier: str) -> list[Edit]:
    """Make one edit of several that together only move tokens."""
    added = [text[edit.start : edit.end] for edit in edits]
    dropped = [earlier[edit.earlier_start : edit.earlier_end] for edit in edits]
    all_added, all_dropped = "".join(added), "".join(dropped)
    joined = []
    first = failures = 0
    while first < len(edits):
        last = None
        is_addition = len(added[first]) > len(dropped[first])
        piece, others = (added[first], all_dropped) if is_addition else (dropped[first], all_added)
        if failures < _MAX_FAILED_SEARCHES and _is_within(piece, others):
            last = _end_of_reordering(added, dropped, first)
            if last is None:
                failures += 1
        if last is None:
            joined.append(edits[first])
            first += 1
            continue
        edit = _joined(edits[first], edits[last])
        edit.same = min(edit.end - edit.start, edit.earlier_end - edit.earlier_start)
        edit.is_reordering = True
        joined.append(edit)
        first = last + 1
    return joined


def _is_within(piece: str, others: str) -> bool:
    """Whether most of some samples of the piece are found among the others."""
    if len(piece) < SEED // 2:
        return False
    size = 2 if len(piece) < _SAMPLES * 16 else 4  # JSON keys move in short pieces
    starts = range(0, len(piece) - size + 1, max(1, len(piece) // _SAMPLES))
    return 2 * sum(piece[start : start + size] in others for start in starts) >= len(starts)


def _end_of_reordering(added: list[str], dropped: list[str], first: int) -> int | None:
    """The edit up to which the tokens that are added are most nearly those that are dropped."""
    ours: Counter[str] = Counter()
    theirs: Counter[str] = Counter()
    best = None
    total = surplus = 0
    for index in range(first, len(added)):
        ours.update(added[index])
        theirs.update(dropped[index])
        total += len(added[index]) + len(dropped[index])
        surplus += len(added[index]) - len(dropped[index])
        if index == first and len(ours) < _MIN_DISTINCT:
            continue
        if 4 * abs(surplus) <= total and (best is None or abs(surplus) <= best[0]):
            unmatched = total - 2 * count_common(ours, theirs)
            # Two long texts from few different tokens, such as digits, are this alike by chance.
            by_chance = isqrt(total * len(ours))
            most_unmatched = max(SOLID, min(total // 10, by_chance // _CHANCE_FACTOR))
            is_alike = unmatched <= min(total // 4, most_unmatched)
            if is_alike and (best is None or unmatched < best[0]):
                best = unmatched, index
            if best is not None and (not best[0] or index > best[1] + _SAMPLES):
                break
    return best and best[1]


def count_common(ours: Counter[str], theirs: Counter[str]) -> int:
    """As `(ours & theirs).total()`, with the loop in C."""
    tokens = ours.keys() & theirs.keys()
    return sum(map(min, map(ours.__getitem__, tokens), map(theirs.__getitem__, tokens)))


def _join_near(edits: list[Edit]) -> list[Edit]:
    """Join the edits that have only short runs between them. The last runs are left as they are."""
    joined: list[Edit] = []
    waiting: list[Edit] = []
    for edit in edits:
        waiting.append(edit)
        if edit.matched < SOLID and not edit.is_reordering:
            continue
        whole = _merged(waiting)
        waiting = []
        if joined and _is_chance(joined[-1], whole):
            whole = _merged([joined.pop(), whole])
        joined.append(whole)
    return joined + waiting


def _is_chance(before: Edit, after: Edit) -> bool:
    """Whether the run between two edits is only a sentence that two texts have in common."""
    replaced = min(before.added + after.added, before.dropped + after.dropped)
    return before.matched <= min(replaced, 2 * SOLID)


def _merged(edits: list[Edit]) -> Edit:
    if len(edits) == 1:
        return edits[0]
    whole = _joined(edits[0], edits[-1])
    whole.same = sum(edit.same + edit.matched for edit in edits) - whole.matched
    whole.is_reordering = any(edit.is_reordering for edit in edits) and whole.size <= SOLID
    return whole


def _joined(first: Edit, last: Edit) -> Edit:
    return Edit(first.start, last.end, first.earlier_start, last.earlier_end, last.matched)
