"""Finds the blocks of a trace's replies, which it lists only in the prompts of later turns."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate
from typing import NamedTuple

from ...schema import BlockHash
from ..request import Request

_MAX_ALIKE = 64  # of the turns of one conversation that have the same full blocks


class _Turn(NamedTuple):
    prompt_tokens: int
    arrived_at: float
    number: int
    output_tokens: int


_Conversation = tuple[int, str, str]
_Turns = dict[tuple[_Conversation, int], list[_Turn]]  # by the digest of their full blocks


def reply_blocks(read: Callable[[], Iterable[Request]]) -> dict[int, list[BlockHash]]:
    """By a request's number, the ids that its next turn has for the blocks that its reply filled.

    A next turn is of the same conversation, starts with all of its full blocks, and has room for
    the whole reply. `read` is called twice, since the turns may be in any order.
    """
    turns: _Turns = defaultdict(list)
    for request in read():
        turn = _Turn(
            request.prompt_tokens,
            request.arrived_at or 0.0,
            request.number,
            request.output_tokens or 0,
        )
        for conversation in _conversations(request, with_parent=False):
            alike = turns[conversation, _digests(request)[-1]]
            alike += [turn] * (len(alike) < _MAX_ALIKE)
    replies: dict[int, list[BlockHash]] = {}
    for request in read():
        last = _last_turn(request, turns)
        if last is None or last.prompt_tokens + last.output_tokens > request.prompt_tokens:
            continue
        # The last token of a reply is not computed until the next turn.
        end = (last.prompt_tokens + last.output_tokens - 1) // request.block_size
        if blocks := request.chain.own[last.prompt_tokens // request.block_size : max(0, end)]:
            replies.setdefault(last.number, blocks)
    return replies


def _last_turn(request: Request, turns: _Turns) -> _Turn | None:
    """The longest earlier prompt of its conversation that it goes on from."""
    conversations = list(_conversations(request, with_parent=True))
    for digest in reversed(_digests(request)):
        earlier = [
            turn
            for conversation in conversations
            for turn in turns.get((conversation, digest), ())
            if turn.prompt_tokens < request.prompt_tokens
            and turn.arrived_at <= (request.arrived_at or 0.0)
        ]
        if earlier:
            return max(earlier)
    return None


def _conversations(request: Request, *, with_parent: bool) -> Iterator[_Conversation]:
    row = request.row
    if row is None or request.prompt_blocks < request.prompt_tokens // request.block_size:
        return  # it has too few ids to tell where its reply starts
    if request.session is not None:
        yield request.scope, "session", request.session
    for chat in (row.chat_id, row.parent_chat_id if with_parent else None):
        if chat is not None:
            yield request.scope, "chat", str(chat)


def _digests(request: Request) -> list[int]:
    """One for each start of its prompt, since a trace's id need not stand for what comes before."""
    ids = request.chain.own[: request.prompt_blocks]
    return list(accumulate(ids, lambda digest, each: hash((digest, each)), initial=0))
