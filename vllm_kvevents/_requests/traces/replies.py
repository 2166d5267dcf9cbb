"""Finds the blocks of replies, which a trace lists only in the prompts of later turns."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate
from typing import NamedTuple

from ...schema import BlockHash
from ..request import Request

_MAX_ALIKE = 64  # the most turns kept of one conversation that have the same full blocks


class _TracedTurn(NamedTuple):
    prompt_tokens: int
    arrived_at: float
    number: int
    output_tokens: int


_Conversation = tuple[int, str, str]
_Turns = dict[tuple[_Conversation, int], list[_TracedTurn]]  # by the digest of their full blocks


def reply_blocks(read: Callable[[], Iterable[Request]]) -> dict[int, list[BlockHash]]:
    """The ids of the blocks that each reply filled, by request number, as the next turn lists them.

    A request's next turn is in the same conversation, starts with all of the request's full blocks,
    and has room for the whole reply. `read` is called twice, since turns may be in any order.
    """
    turns: _Turns = defaultdict(list)
    for request in read():
        turn = _TracedTurn(
            request.prompt_tokens,
            request.arrived_at or 0.0,
            request.number,
            request.output_tokens or 0,
        )
        for conversation in _conversations(request, with_parent=False):
            alike = turns[conversation, _digests(request)[-1]]
            if len(alike) < _MAX_ALIKE:
                alike.append(turn)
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


def _last_turn(request: Request, turns: _Turns) -> _TracedTurn | None:
    """The longest earlier turn of the request's conversation that the request starts with."""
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
        return  # the row has too few ids to tell where the reply starts
    if request.session is not None:
        yield request.scope, "session", request.session
    for chat in (row.chat_id, row.parent_chat_id if with_parent else None):
        if chat is not None:
            yield request.scope, "chat", str(chat)


def _digests(request: Request) -> list[int]:
    """A digest of each prefix of the prompt. A trace's id need not depend on the blocks before."""
    ids = request.chain.own[: request.prompt_blocks]
    return list(accumulate(ids, lambda digest, block: hash((digest, block)), initial=0))
