"""How much of a prompt one earlier request had, in any order."""

from collections.abc import Iterator
from typing import NamedTuple

from ..._requests.blocks import common_length
from ..._requests.request import Request
from ..._requests.token_text import common_run, common_run_back
from .alignment import SEED
from .comparison import FIELD, TEMPLATE, Comparison, Lineage
from .history import Repeat
from .passages import LEAST_RUN

TokenRange = tuple[int, int]

_LONGEST_PHRASE = 3 * LEAST_RUN
_MOST_SHORT_RUNS = 12
_MOST_SEARCHES = 256  # for one overlap, since each search may read the whole earlier request
_SEPARATOR = "\U0010fffe"  # no vocabulary has this token


class TextOverlap(NamedTuple):
    """A prompt, held against one earlier request without regard to order.

    Attributes:
        found: the comparison in order.
        tokens: how many tokens the two would start with alike, if all that they share came first.
        moved: the prompt's runs that the earlier request has out of order.
        foreign_tokens: the prompt's repeated tokens that only other requests had, up to the end of
            the shared text.
        new_tokens: the tokens up to there that no request had.
        end: where the shared text ends in the prompt.
        is_next_turn: the prompt follows the earlier request, or has the whole of its reply.
    """

    found: Comparison
    tokens: int
    moved: list[TokenRange]
    foreign_tokens: int
    new_tokens: int
    end: int
    is_next_turn: bool

    @property
    def moved_tokens(self) -> int:
        """The length of the runs that are out of order."""
        return length_of(self.moved)

    @property
    def is_next_chunk(self) -> bool:
        """Whether the prompt starts with the earlier prompt's end, as overlapping chunks do.

        The shared text is first already. The earlier prompt has what it shares first, too.
        """
        edits = self.found.edits
        if len(edits) != 1 or not self.found.lineage.is_suspect:
            return False
        return edits[0].added <= TEMPLATE and edits[0].matched < edits[0].dropped

    @property
    def first_shared_token(self) -> int:
        """Where the first shared text after the common prefix starts in the prompt."""
        starts = [edit.end for edit in self.found.edits] + [start for start, _ in self.moved]
        return min(starts, default=self.found.shared)


def without_stock_phrases(repeats: list[Repeat]) -> list[Repeat]:
    """Leave out short runs if there are many. Nobody can put such phrases first in a prompt."""
    long_runs = [run for run in repeats if run.end - run.start >= _LONGEST_PHRASE]
    return long_runs if len(repeats) - len(long_runs) > _MOST_SHORT_RUNS else repeats


def overlap_of(prompt: Request, text: str, repeats: list[Repeat], found: Comparison) -> TextOverlap:
    """The overlap with the earlier request of `found`. `repeats` are the prompt's repeated runs."""
    unmatched = [(edit.start, edit.end) for edit in found.edits if not edit.is_reordering]
    unmatched.append((found.ends[0], len(text)))
    repeated = list(intersection([repeat[:2] for repeat in repeats], unmatched))
    is_next_turn = found.continues or _has_reply_of(found.earlier, text)
    dropped = _dropped_text(found, with_reply=is_next_turn)
    moved = list(_runs_in(dropped, text, repeated))
    fields = (edit for edit in found.edits if edit.size <= FIELD)
    # An edit's short runs may be among the moved runs too.
    counted_twice = sum(
        min(edit.same, length_of(list(intersection(moved, [(edit.start, edit.end)]))))
        for edit in found.edits
        if edit.same
    )
    tokens = (
        found.matched
        - counted_twice
        + length_of(moved)
        + sum(min(e.added, e.dropped) for e in fields)
    )
    if max([found.ends[0], *(end for _, end in moved)]) == len(text):
        # The last tokens fill no block, so no event has shown them.
        tokens += prompt.prompt_tokens - len(text)
    elif unshown_match := found.unshown_match(prompt):
        tokens += unshown_match
    elif found.ends[1] == len(found.earlier.all_text()):
        earlier_tokens = found.earlier.prompt_tokens + (found.earlier.output_tokens or 0)
        unshown_tokens = earlier_tokens - found.ends[1]
        if not found.continues and prompt.prompt_tokens - found.ends[0] > unshown_tokens + TEMPLATE:
            tokens += max(0, unshown_tokens)  # the prompt is long enough to be a next turn
    tokens += _change_of_todays_hits(
        prompt, found, has_moved=bool(moved), is_next_turn=is_next_turn
    )

    # What a next turn appends is history, even if it has been seen before.
    end = found.ends[0] if found.continues or not repeats else max(found.ends[0], repeats[-1].end)
    varying = list(intersection(unmatched, [(prompt.known_tokens, end)]))
    repeated_tokens = length_of(list(intersection(repeated, varying)))
    foreign_tokens = repeated_tokens - length_of(list(intersection(moved, varying)))
    # The earlier request's unknown text may have any of those tokens.
    foreign_tokens = max(0, foreign_tokens - max(0, found.earlier.hidden_tokens - found.shared))
    new_tokens = length_of(varying) - repeated_tokens
    return TextOverlap(found, tokens, moved, foreign_tokens, new_tokens, end, is_next_turn)


def missed_ending(prompt: Request, overlap: TextOverlap) -> int:
    """The tokens that two first turns end with alike, if the overlap lacks them.

    A prompt's last tokens fill no block, so they are shown only later, with the reply.
    """
    earlier = overlap.found.earlier
    ours, theirs = prompt.all_text(), earlier.all_text()
    ends = prompt.prompt_tokens, earlier.prompt_tokens
    if overlap.is_next_turn or len(ours) < ends[0] or len(theirs) < ends[1]:
        return 0
    most = min(*ends, LEAST_RUN + prompt.block_size)
    tokens = common_run_back(ours, ends[0], theirs, ends[1], most)
    last_match = max([overlap.found.ends[0], *(end for _, end in overlap.moved)])
    return tokens if tokens >= LEAST_RUN and last_match <= ends[0] - tokens else 0


def compare_by_hashes(prompt: Request, earlier: Request, lineage: Lineage) -> Comparison:
    """A comparison of only the common prefix, which needs none of that prefix's tokens."""
    blocks = common_length(prompt.chain.hashes(), earlier.chain.hashes())
    shared = blocks * prompt.block_size
    if shared >= max(prompt.hidden_tokens, earlier.hidden_tokens):
        shared += common_run(prompt.text, shared, earlier.text, shared)
    return Comparison(earlier, lineage, shared, differs=True, edits=[], matched=shared)


def intersection(ours: list[TokenRange], theirs: list[TokenRange]) -> Iterator[TokenRange]:
    """The positions that lie in both lists. Each list is in order."""
    index = 0
    for start, end in ours:
        while index < len(theirs) and theirs[index][1] <= start:
            index += 1
        for other in range(index, len(theirs)):
            other_start, other_end = theirs[other]
            if other_start >= end:
                break
            if max(start, other_start) < min(end, other_end):
                yield max(start, other_start), min(end, other_end)


def length_of(ranges: list[TokenRange]) -> int:
    """How many positions the ranges have."""
    return sum(end - start for start, end in ranges)


def _change_of_todays_hits(
    prompt: Request, found: Comparison, *, has_moved: bool, is_next_turn: bool
) -> int:
    """What the two requests' own hits add to an overlap, once the shared text comes first."""
    earlier, lineage = found.earlier, found.lineage
    # A first hit on unknown text may be a user's, whose request before the input had all the
    # shared text too. That hit would stay, wherever the unknown text stood.
    keeps_unknown_hits = not prompt.had_holder
    tokens = max(0, prompt.hidden_tokens - found.shared) if keeps_unknown_hits else 0

    # If the earlier request was the first with the shared text, its instruction would not hit.
    is_first_turn = lineage.conversation == earlier.order
    shows_only_new_text = earlier.known_tokens <= earlier.hidden_tokens
    shares_new_text = found.ends[1] > earlier.known_tokens or (has_moved and shows_only_new_text)
    if is_first_turn and shares_new_text and not (lineage.is_suspect or is_next_turn):
        kept_tokens = max(found.shared, earlier.hidden_tokens if keeps_unknown_hits else 0)
        tokens -= max(0, earlier.known_tokens - kept_tokens)
    return tokens


def _has_reply_of(earlier: Request, text: str) -> bool:
    """Another conversation may quote a part of a reply, as a subagent's task does."""
    reply = earlier.all_text()[earlier.prompt_tokens :]
    return len(reply) >= SEED and reply in text


def _dropped_text(found: Comparison, *, with_reply: bool) -> str:
    """The earlier request's text that the comparison did not match."""
    theirs = found.earlier.content()
    if not with_reply:
        theirs = theirs[: found.earlier.prompt_tokens]
    edits = (edit for edit in found.edits if not edit.is_reordering)
    parts = [theirs[edit.earlier_start : edit.earlier_end] for edit in edits]
    return _SEPARATOR.join([*parts, theirs[found.ends[1] :]])


def _runs_in(dropped: str, text: str, ranges: list[TokenRange]) -> Iterator[TokenRange]:
    """The runs within these ranges of `text` that `dropped` has, with ever longer strides."""
    searches_left = _MOST_SEARCHES
    for start, end in ranges:
        done = position = start
        while position + LEAST_RUN <= end and searches_left:
            searches_left -= 1
            found = dropped.find(text[position : position + LEAST_RUN])
            if found >= 0:
                room = min(position - done, found)
                behind = common_run_back(text, position, dropped, found, room)
                ahead = min(common_run(text, position, dropped, found), end - position)
                yield position - behind, position + ahead
                done = position = position + ahead
            elif position + LEAST_RUN == end:
                break
            else:
                position = min(position + max(LEAST_RUN, (position - done) // 2), end - LEAST_RUN)
