"""Finds the earlier prompt whose tail each prompt has, for a replay with `--prefix-match-unit`.

Digests of the tails' tokens prove a shared tail, and so does a hit that ends inside a block.

The digests are missing if an older plugin ran on engines without the flag. The tails are then
unknown. They are also missing in a recording without tokens of engines that have the flag. A prompt
is then guessed to be the next turn of an earlier prompt that has the same full blocks and whose
length fits. The guesses are kept only if the hits and the other lengths bear them out.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from statistics import median_low
from typing import NamedTuple

from .blocks import TreePosition, common_length
from .request import Request
from .tail_digests import TailDigests, tail_end
from .workload import Tails, Workload

_UNSEEN = TailDigests()
_LEAST_SEEN_SHARE = 0.9
_MOST_OPEN_TAILS = 256  # after one block
_MOST_BACKWARD_SHARE = 0.5  # of the pairs whose lengths fit in the true order
_CACHED_QUANTILE = 0.9  # of the ages at which tails were hit
_MOST_TURNS_AT_A_FORK = 2  # a turn, and the next turn that rewrites its end


class _Prompt(NamedTuple):
    """A request's place in the tree.

    Attributes:
        number: the request's index in the workload.
        request: the request.
        fork: the end of the prompt's blocks that earlier requests had.
        tail_start: the end of the full blocks before the request's own tail.
        tail_end: the position in tokens at which the tail ends.
    """

    number: int
    request: Request
    fork: TreePosition
    tail_start: TreePosition
    tail_end: int


class _Link(NamedTuple):
    """A later prompt that has the whole tail of an earlier prompt."""

    earlier: _Prompt
    later: _Prompt

    @property
    def age(self) -> int:
        return self.later.number - self.earlier.number

    @property
    def message_tokens(self) -> int:
        """What the later prompt adds to the earlier prompt and its reply."""
        earlier = self.earlier.request
        added_tokens = self.later.request.prompt_tokens - earlier.prompt_tokens
        return added_tokens - (earlier.output_tokens or 0)

    @property
    def is_on_one_server(self) -> bool:
        return self.earlier.request.server_index == self.later.request.server_index


def find_shared_tails(workload: Workload, unit: int, digests: Mapping[int, TailDigests]) -> None:
    """Set `workload.tails`, and each request's `shared_tail` and `tail_of`.

    Args:
        workload: the requests of engines that cache tails, or that could.
        unit: tails end on multiples of this many tokens.
        digests: by the requests' numbers, where the input has them.
    """
    prompts = list(_prompts(workload, unit))
    _share_by_tokens(prompts, unit, digests)
    links = _links_by_hits(workload, prompts)
    # A request stores no tail if it has hit that very tail.
    have_hit = {link.later.number for link in links if link.later.tail_end == link.earlier.tail_end}
    are_seen = [
        prompt.number in have_hit or digests.get(prompt.request.number, _UNSEEN).tail is not None
        for prompt in prompts
        if prompt.tail_end % workload.block_size
    ]
    unknown_tokens = 0
    if sum(are_seen) < _LEAST_SEEN_SHARE * len(are_seen):
        if workload.hit_unit < workload.block_size:
            links += _Guesser(workload, prompts, links).guess()
        else:
            unknown_tokens = _most_tokens_in_shared_tails(prompts, workload.block_size)
    workload.tails = Tails(unit, unknown_tokens)
    for earlier, later in links:
        _share(earlier, later, earlier.tail_end)


def _share(earlier: _Prompt, later: _Prompt, tokens: int) -> None:
    if later.request.shared_tail < tokens <= later.tail_end:
        later.request.shared_tail, later.request.tail_of = tokens, earlier.number


def _most_tokens_in_shared_tails(prompts: Iterable[_Prompt], block_size: int) -> int:
    """The gain if each prompt had all of the longest tail that an earlier one left at its fork."""
    longest_at: dict[TreePosition, int] = {}
    tokens = 0
    for prompt in prompts:
        if prompt.request.counts and prompt.fork in longest_at:
            tokens += min(longest_at[prompt.fork], prompt.tail_end) % block_size
        longest_at[prompt.tail_start] = max(prompt.tail_end, longest_at.get(prompt.tail_start, 0))
    return tokens


def _prompts(workload: Workload, unit: int) -> Iterator[_Prompt]:
    tree = workload.tree
    known_depth: dict[int, int] = {}  # by branch
    made_up_first = sorted(enumerate(workload.requests), key=lambda pair: pair[1].is_routed)
    for number, request in made_up_first:
        known_blocks = sum(
            min(known_depth.get(branch, start), end) - start
            for branch, start, end in tree.path(request.prompt_end)
        )
        for branch, _, end in tree.path(request.end):
            known_depth[branch] = max(end, known_depth.get(branch, 0))
        if request.is_routed:
            end = tail_end(request, unit)
            start = tree.cut(request.prompt_end, end // workload.block_size)
            yield _Prompt(number, request, tree.cut(request.prompt_end, known_blocks), start, end)


def _links_by_hits(workload: Workload, prompts: Iterable[_Prompt]) -> list[_Link]:
    """Of several tails with one end, a hit takes the latest free tail whose reply would fit."""
    size = workload.block_size
    # By server, start and end of the tail.
    latest: dict[tuple[int, TreePosition, int], _Prompt] = {}
    untaken: defaultdict[tuple[int, TreePosition, int], list[_Prompt]] = defaultdict(list)
    links = []
    for prompt in prompts:
        request = prompt.request
        hit_tokens = request.hit_tokens or 0
        start = workload.tree.cut(request.prompt_end, hit_tokens // size)
        key = (request.server_index, start, hit_tokens)
        if key in latest:
            choices = [_Link(earlier, prompt) for earlier in reversed(untaken[key])]
            link = next((link for link in choices if link.message_tokens >= 0), None)
            link = link or (choices[0] if choices else _Link(latest[key], prompt))
            if choices:
                untaken[key].remove(link.earlier)
            latest[key] = link.earlier
            links.append(link)
        if prompt.tail_end % size:
            key = (request.server_index, prompt.tail_start, prompt.tail_end)
            latest[key] = prompt
            untaken[key].append(prompt)
            del untaken[key][:-_MOST_OPEN_TAILS]
    return links


def _share_by_tokens(
    prompts: Iterable[_Prompt], unit: int, digests: Mapping[int, TailDigests]
) -> None:
    """Compare the first new block of each prompt with the earlier prompts that could share most.

    These are the first prompt that had some tail's tokens, and the first and the latest prompt that
    started the block alike.
    """
    tails = {own.tail for own in digests.values()}
    first_with: dict[int, _Prompt] = {}
    # By the first digest of a block: a prompt, and its digests of the block.
    started_alike: dict[int, list[tuple[_Prompt, Sequence[int]]]] = {}
    for prompt in prompts:
        own = digests.get(prompt.request.number, _UNSEEN)
        in_a_block = prompt.request.block_size // unit
        for units, digest in enumerate(own.after_fork, 1):
            if digest in tails and first_with.setdefault(digest, prompt) is not prompt:
                _share(first_with[digest], prompt, own.fork_tokens + units * unit)
        for start in range(0, len(own.after_fork), in_a_block):
            block = own.after_fork[start : start + in_a_block]
            others = started_alike.setdefault(block[0], [])
            for other, their_block in others:
                units = start + common_length(block, their_block)
                _share(other, prompt, own.fork_tokens + units * unit)
            others[1:] = [(prompt, block)]
        if own.tail is not None:
            first_with.setdefault(own.tail, prompt)


class _Guesser:
    """Pairs prompts by their lengths.

    Most blocks belong to one conversation, whose turns follow each other. A crowded block, such as
    the last block of a system prompt, is followed by the tails of many conversations.
    """

    def __init__(self, workload: Workload, prompts: list[_Prompt], proven: list[_Link]) -> None:
        self._workload = workload
        self._prompts = prompts
        self._proven = proven
        self._crowded = _crowded_places(prompts)
        # Many prompts have a common tail, as after a call with the system prompt alone.
        takers = Counter(link.earlier.number for link in proven)
        self._common = {link.earlier.number for link in proven if takers[link.earlier.number] > 2}
        turns = [link for link in proven if link.earlier.number not in self._common]
        self._have_next_turn = {link.earlier.number for link in turns} | self._common
        self._have_last_turn = {link.later.number for link in turns}
        messages = [link.message_tokens for link in turns]
        self._usual_message = median_low(messages) if messages else 0
        self._least_message = min(messages, default=0)
        self._most_message = max(messages, default=math.inf)
        self._shortest: dict[TreePosition, int] = {}  # of the prompts that fork at a place
        for prompt in sorted(prompts, key=lambda prompt: prompt.request.prompt_tokens):
            self._shortest.setdefault(prompt.fork, prompt.request.prompt_tokens)
        ages = sorted(link.age for link in turns)
        self._cached_age = ages[int(_CACHED_QUANTILE * len(ages))] if ages else 0

    def guess(self) -> list[_Link]:
        """The guesses that the input bears out."""
        forward = list(self._pairs(self._prompts))
        backward = [link for link in self._pairs_backward() if link.message_tokens >= 0]
        is_refuted = self._is_refuted([link for link in forward if not self._is_crowded(link)])
        hit_places = {link.earlier.tail_start for link in self._proven}
        kept = list(self._links_to_common_tails())
        for is_crowded in (False, True):
            pairs = [link for link in forward if self._is_crowded(link) == is_crowded]
            by_chance = sum(self._is_crowded(link) == is_crowded for link in backward)
            grow_like_chats = by_chance <= _MOST_BACKWARD_SHARE * len(pairs)
            for link in pairs:
                was_hit_there = is_crowded and link.earlier.tail_start in hit_places
                if was_hit_there or (grow_like_chats and not is_refuted):
                    kept.append(link)
        return kept

    def _is_crowded(self, link: _Link) -> bool:
        return _place(link.earlier.tail_start, link.earlier) in self._crowded

    def _pairs(self, prompts: Sequence[_Prompt]) -> Iterator[_Link]:
        """Each prompt whose hit proves nothing takes an open tail that its length fits."""
        open_tails: defaultdict[_Place, list[_Prompt]] = defaultdict(list)
        for prompt in prompts:
            tails = open_tails.get(_place(prompt.fork, prompt), [])
            if tails and prompt.number not in self._have_last_turn:
                fitting = filter(self._fits, (_Link(earlier, prompt) for earlier in tails))
                if link := min(fitting, key=self._unlikelihood, default=None):
                    tails.remove(link.earlier)
                    yield link
            has_tail = prompt.tail_end % self._workload.block_size
            if has_tail and prompt.number not in self._have_next_turn:
                tails = open_tails[_place(prompt.tail_start, prompt)]
                tails.append(prompt)
                del tails[:-_MOST_OPEN_TAILS]

    def _pairs_backward(self) -> Iterator[_Link]:
        """The pairs that fit by chance: those that the same prompts give in the reverse order."""
        prompts = []
        for prompt in reversed(self._prompts):
            # Had it come last, a prompt would have found the blocks that later prompts share.
            fork = prompt.tail_start if prompt.tail_start in self._shortest else prompt.fork
            prompts.append(prompt._replace(number=-1 - prompt.number, fork=fork))
        return self._pairs(prompts)

    def _fits(self, link: _Link) -> bool:
        if not self._is_crowded(link):  # the next turn may leave out the reply's reasoning
            return link.earlier.request.prompt_tokens < link.later.request.prompt_tokens
        if not min(0, self._least_message) <= link.message_tokens <= self._most_message:
            return False
        # A conversation's first turn has only the shared prefix and one message.
        later = link.later
        first_message = later.request.prompt_tokens - self._shortest.get(later.fork, 0)
        first_message += max(0, self._least_message)
        return self._misfit(link) < abs(first_message - self._usual_message)

    def _unlikelihood(self, link: _Link) -> tuple[bool, int]:
        might_have_hit = link.is_on_one_server and link.age <= self._cached_age
        return might_have_hit, self._misfit(link)

    def _misfit(self, link: _Link) -> int:
        return abs(link.message_tokens - self._usual_message)

    def _is_refuted(self, private_links: list[_Link]) -> bool:
        """Whether next turns more often rewrite the end of the last prompt than keep all of it."""
        tree, size = self._workload.tree, self._workload.block_size
        kept = sum(not self._is_crowded(link) for link in self._proven)
        # The blocks before the tail were hit, so the tail was most likely cached too.
        rewritten = sum(
            link.is_on_one_server
            and (link.later.request.hit_tokens or 0) >= link.later.fork[1] * size
            for link in private_links
        )
        forks = Counter(prompt.fork for prompt in self._prompts)
        ends_of_replies, starts_of_last_blocks = set(), set()
        for _, request, fork, _, _ in self._prompts:
            if fork[1] and forks[fork] <= _MOST_TURNS_AT_A_FORK:
                kept += fork in ends_of_replies
                rewritten += fork in starts_of_last_blocks
            if request.end != request.prompt_end:
                ends_of_replies.add(request.end)
            if fork != request.prompt_end:
                starts_of_last_blocks.add(tree.cut(request.end, request.prompt_end[1] - 1))
        return rewritten > kept

    def _links_to_common_tails(self) -> Iterator[_Link]:
        common_at: dict[TreePosition, _Prompt] = {}
        for prompt in self._prompts:
            if prompt.fork in common_at:
                yield _Link(common_at[prompt.fork], prompt)
            if prompt.number in self._common:
                common_at.setdefault(prompt.tail_start, prompt)


_Place = tuple[TreePosition, str | None]


def _place(position: TreePosition, prompt: _Prompt) -> _Place:
    """A prompt continues only prompts of its own session, if the client names sessions."""
    return position, prompt.request.session


def _crowded_places(prompts: Iterable[_Prompt]) -> set[_Place]:
    """The places whose prompts cannot all be the turns of one conversation."""
    longest: dict[_Place, float] = {}  # infinite once a prompt has gone on to a new block
    crowded = set()
    for prompt in prompts:
        fork, tokens = _place(prompt.fork, prompt), prompt.request.prompt_tokens
        if tokens <= longest.get(fork, 0):
            crowded.add(fork)
        longest[fork] = math.inf
        longest[_place(prompt.tail_start, prompt)] = tokens
    return crowded
