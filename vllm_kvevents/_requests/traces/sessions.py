"""Whole prompts for sessions whose later turns list only their new tokens."""

from dataclasses import dataclass

import msgspec

from ..._errors import UserError
from .forms import MAX_SESSIONS
from .rows import Row

MAX_SESSION_BLOCKS = 1 << 20
_FIRST_MADE_UP_ID = 1 << 63


@dataclass(slots=True)
class _Session:
    first_ids: list[int]  # of the full blocks of its first prompt
    made_up_base: int  # block n, if it comes after those, has this id plus n
    tokens: int = 0  # every prompt and reply so far

    def ids(self, start: int, end: int) -> list[int]:
        first_made_up = max(start, len(self.first_ids))
        made_up = range(self.made_up_base + first_made_up, self.made_up_base + end)
        return [*self.first_ids[start:end], *made_up]


class Sessions:
    """Each turn's prompt is every earlier prompt and reply of its session, and its new tokens.

    A reply shifts all that follows it, so the ids of later turns no longer mark whole blocks.
    Those blocks get ids that no other session has.
    """

    def __init__(self) -> None:
        self._sessions: dict[tuple[int, int | str | None], _Session] = {}

    def expand(self, row: Row, scope: int, block_size: int) -> tuple[Row, list[int]]:
        """The row with its whole prompt, and the ids of the blocks that its reply fills."""
        new_tokens = row.input_length
        if new_tokens is None:
            new_tokens = sum(row.block_token_counts or ())
        session = self._sessions.get((scope, row.session_id))
        is_first_turn = session is None
        if session is None:
            session = self._open(row, scope, new_tokens // block_size)
        length = session.tokens + new_tokens
        session.tokens = length + (row.output_length or 0)
        if session.tokens > MAX_SESSION_BLOCKS * block_size:
            raise UserError(f"a session of the trace grows past {MAX_SESSION_BLOCKS:,} blocks")
        prompt_blocks = length // block_size
        if not is_first_turn or len(row.hash_ids) < prompt_blocks:
            row = msgspec.structs.replace(
                row,
                hash_ids=session.ids(0, prompt_blocks),
                input_length=length,
                block_token_counts=None,
            )
        # The last token of a reply is not computed until the next turn.
        return row, session.ids(prompt_blocks, (session.tokens - 1) // block_size)

    def _open(self, row: Row, scope: int, full_blocks: int) -> _Session:
        if len(self._sessions) >= MAX_SESSIONS:
            raise UserError(f"the trace has over {MAX_SESSIONS:,} sessions")
        base = _FIRST_MADE_UP_ID + len(self._sessions) * MAX_SESSION_BLOCKS
        session = _Session(row.hash_ids[:full_blocks], base)
        self._sessions[scope, row.session_id] = session
        return session
