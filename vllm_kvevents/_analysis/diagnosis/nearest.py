"""Finds the earlier request that a prompt follows, or is most like."""

from heapq import nlargest
from operator import attrgetter

from ..._requests.request import Request
from .comparison import FIELD, Comparison, compare
from .history import LONG, History, Repeat, Sightings
from .passages import LEAST_RUN

_EDIT_PENALTY = 8  # of two requests that match as much, the one with fewer edits is nearer
_SESSION_BONUS = 64
_MAX_CANDIDATES = 16
_LONGEST_RUNS = 2

_order = attrgetter("order")


def nearest(
    prompt: Request,
    text: str,
    holder: Request | None,
    history: History,
    sightings: Sightings,
    repeats: list[Repeat],
) -> Comparison | None:
    """The last turn of the prompt's conversation, or else the request that has most of its text.

    `holder` is a recent request that had the prompt's known tokens.
    """
    search = _Search(prompt, text, history)
    holder = holder if holder and holder.could_share_with(prompt) else None
    for likely in (history.last_of_session(prompt), holder and history.last_turn(holder)):
        found = likely and search.compare(likely)
        if found and found.is_sure and not found.edits:
            return found
    for likely in filter(None, (holder, history.last_with_keys(prompt))):
        search.compare(likely)

    without_long_passages = []
    for end in _probes(prompt.known_tokens, len(text)) if sightings else ():
        if search.lacks(end - LONG, end):
            if owners := sightings.long_owners_near(end):
                search.compare_owners(owners, end)
            else:
                without_long_passages.append(end)
    best = search.best
    if not (best and best.is_sure and best.added <= FIELD):
        for end in without_long_passages:
            if search.lacks(end - LEAST_RUN, end):
                search.compare_owners(sightings.short_owners_near(end), end)
        best = search.best
    # A short last turn may lie between two probes. With several edits, `best` may be a look-alike.
    is_next_turn = best is not None and best.continues
    if not (best and is_next_turn and len(best.edits) <= 1):
        for run in nlargest(_LONGEST_RUNS, repeats, key=lambda run: run.end - run.start):
            if run.end - run.start >= LONG and (is_next_turn or search.lacks(run.start, run.end)):
                search.compare(history.last_turn(run.owner))
        best = search.best if search.best and search.best.continues else best
    if best and best.has_long_edit and not (best.continues or best.is_copy):
        # Among many requests, one has the same documents by chance. The latest shows what is fixed.
        latest = search.compare(history.last_first_turn(best.earlier))
        if latest and latest.has_long_edit and not latest.continues:
            return latest
    return best


def _probes(start: int, end: int) -> list[int]:
    """Where to look for earlier requests: more densely near both ends of the unknown text.

    The end comes first, since the end of a prompt tells best which request the prompt follows.
    """
    probes = [end]
    while (probe := probes[-1] - max(LONG, (end - probes[-1]) // 2)) > start + LONG:
        probes.append(probe)
    offset = 2 * LEAST_RUN - 1
    reached = probes[-1]
    while start + offset < reached - LEAST_RUN:
        probes.append(start + offset)
        offset *= 3
    return probes


class _Search:
    """The comparisons of one prompt, and the best of them."""

    def __init__(self, prompt: Request, text: str, history: History) -> None:
        self.best: Comparison | None = None
        self._prompt = prompt
        self._text = text
        self._history = history
        self._compared: dict[Request, Comparison | None] = {prompt: None}

    def compare(self, earlier: Request) -> Comparison | None:
        if earlier not in self._compared:
            lineage = self._history.lineage_of(earlier)
            self._compared[earlier] = compare(self._prompt, self._text, earlier, lineage)
            self.best = _best(self._prompt, list(filter(None, self._compared.values())))
        return self._compared[earlier]

    def lacks(self, start: int, end: int) -> bool:
        """Whether it is worth looking for another request that has this range of the prompt."""
        best = self.best
        is_covered = best and best.covers(start, end) and not _has_other_keys(self._prompt, best)
        return not is_covered and len(self._compared) <= _MAX_CANDIDATES

    def compare_owners(self, owners: list[Request], end: int) -> None:
        """Compare the latest of the requests that have a passage at `end`, or its last turn."""
        if not owners:
            return
        # A short question at the end may be all that tells one request from the others.
        last = owners[-1:] if end == len(self._text) else []
        # So may a field near the start, if the other keys differ.
        if self.best and _has_other_keys(self._prompt, self.best):
            last.append(owners[0])
        for owner in (max(owners, key=_order), *last):
            found = self.compare(self._history.last_turn(owner))
            if not (found and found.continues):
                self.compare(owner)


def _best(prompt: Request, comparisons: list[Comparison]) -> Comparison | None:
    if len(comparisons) < 2:
        return comparisons[0] if comparisons else None

    def nearness(found: Comparison) -> tuple[int, ...]:
        earlier = found.earlier
        score = found.matched - _EDIT_PENALTY * (
            len(found.edits) + 4 * _has_other_keys(prompt, found)
        )
        end, earlier_end = found.ends
        if earlier_end == len(earlier.text):  # its last tokens filled no block, but may match
            score += min(earlier.prompt_tokens - earlier_end, len(prompt.text) - end)
        if prompt.session is not None and prompt.session == earlier.session:
            score += _SESSION_BONUS
        length_gap = 0 if found.continues else abs(earlier.prompt_tokens - prompt.prompt_tokens)
        return score, -length_gap, found.shared, earlier.order

    turns = [found for found in comparisons if found.continues]
    if turns:
        turn = max(turns, key=lambda found: (-len(found.edits), nearness(found)))
        comparisons = [found for found in comparisons if not _is_elsewhere(found, turn)]
    return max(comparisons, key=nearness)


def _has_other_keys(prompt: Request, found: Comparison) -> bool:
    return found.earlier.salt != prompt.salt or found.earlier.adapter != prompt.adapter


def _is_elsewhere(other: Comparison, turn: Comparison) -> bool:
    """Another conversation may have had the same tool result. But it differs before that result."""
    if other.lineage.conversation == turn.lineage.conversation:
        return False
    edits = [edit for edit in other.edits if edit.start < turn.ends[0]]
    more = sum(edit.added for edit in edits) - turn.added
    return more > FIELD or (not other.continues and len(edits) > len(turn.edits))
