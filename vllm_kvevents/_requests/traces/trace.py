"""The requests of one or more trace files, each with its whole prompt."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from msgspec.structs import replace

from ..._errors import UserError
from ...schema import BlockHash
from ..blocks import Chain
from ..request import Request
from .forms import LEAST_FIT, MAX_SESSIONS, Form, TraceOptions, find_form, fits, states_its_size
from .replies import reply_blocks
from .rows import Row, WekaRow, read_rows
from .unreadable import LeftOut, Unreadable

MAX_REQUESTS = 2_000_000  # the most that are held in memory at once
MAX_SESSION_BLOCKS = 1 << 20
_FIRST_MADE_UP_ID = 1 << 63
_MAX_DESCRIPTIONS = 8


@dataclass(slots=True)
class _Session:
    first_ids: list[int]  # the ids of the first prompt's full blocks
    made_up_base: int  # any later block n has the id `made_up_base + n`
    tokens: int = 0  # every prompt and reply so far

    def ids(self, start: int, end: int) -> list[int]:
        first_made_up = max(start, len(self.first_ids))
        made_up = range(self.made_up_base + first_made_up, self.made_up_base + end)
        return [*self.first_ids[start:end], *made_up]


class _GrowingSessions:
    """Builds whole prompts for a trace whose later turns list only their new tokens.

    A turn's prompt is every earlier prompt and reply of its session, and then the new tokens.
    A reply shifts all later tokens, so the ids of later turns no longer mark whole blocks.
    The blocks of later turns therefore get ids that no other session has.
    """

    def __init__(self) -> None:
        self._sessions: dict[tuple[int, int | str | None], _Session] = {}

    def expand(self, row: Row, scope: int, block_size: int) -> tuple[Row, list[int]]:
        """The row with its whole prompt, and the ids of the blocks that its reply fills."""
        new_tokens = row.input_length or 0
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
            row = replace(row, hash_ids=session.ids(0, prompt_blocks), input_length=length)
        # The last token of a reply is not computed until the next turn.
        return row, session.ids(prompt_blocks, (session.tokens - 1) // block_size)

    def _open(self, row: Row, scope: int, full_blocks: int) -> _Session:
        if len(self._sessions) >= MAX_SESSIONS:
            raise UserError(f"the trace has over {MAX_SESSIONS:,} sessions")
        base = _FIRST_MADE_UP_ID + len(self._sessions) * MAX_SESSION_BLOCKS
        session = _Session(row.hash_ids[:full_blocks], base)
        self._sessions[scope, row.session_id] = session
        return session


class Trace:
    """The requests in trace files. Each iteration reads the files again, one by one.

    Args:
        paths: The files, which may be gzipped.
        options: What the files do not say themselves.
        progress: Called now and then with the fraction that has been read.

    Attributes:
        rows_with_usage: As for a log. Always 0, since a trace is not rendered.
        rows_of_other_length: As for a log. Always 0.
    """

    has_tokens = False
    rows_with_usage = 0
    rows_of_other_length = 0

    def __init__(
        self,
        paths: Sequence[Path],
        options: TraceOptions,
        progress: Callable[[float], None] = lambda done: None,
    ) -> None:
        self.name = ", ".join(map(str, paths))
        self._paths = paths
        self._options = options
        self._progress = progress
        self._forms = [find_form(path, options) for path in paths]
        self._reading = _Reading(options)
        self._replies: dict[int, list[BlockHash]] = {}
        if any(form.names_turns and not form.only_new_tokens for form in self._forms):
            self._replies = reply_blocks(self._read)

    @property
    def rows(self) -> int:
        """All rows that the last iteration met, the unreadable included."""
        return self._reading.position

    @property
    def unread_rows(self) -> int:
        """The rows that the last iteration left out."""
        return self._reading.left_out.rows

    @property
    def flaws(self) -> list[str]:
        """What the last iteration left out, in words."""
        return self._reading.left_out.flaws(self.rows)

    def __iter__(self) -> Iterator[Request]:
        for request in self._read():
            request.chain.own += self._replies.get(request.number, ())
            yield request

    def in_order(self) -> list[Request]:
        """All requests, in the order of their arrival."""
        requests = list(islice(self, MAX_REQUESTS + 1))
        if not requests:
            raise UserError(f"{self.name} holds no requests")
        if len(requests) > MAX_REQUESTS:
            raise UserError(f"{self.name} has over {MAX_REQUESTS:,} requests. Give a part of it")
        return sorted(requests, key=lambda request: request.arrived_at or 0.0)

    def _read(self) -> Iterator[Request]:
        self._reading = _Reading(self._options)
        for number, (path, form) in enumerate(zip(self._paths, self._forms, strict=True)):

            def progress(done: float, files_done: int = number) -> None:
                self._progress((files_done + done) / len(self._paths))

            progress(0.0)
            yield from self._reading.file(number, path, form, progress)
        if self.flaws and self.unread_rows == self.rows:
            raise UserError(f"{self.name} holds no request that can be read. {self.flaws[0]}")

    def describe(self) -> list[str]:
        """How the last whole iteration understood the files, in words."""
        lines = list(self._reading.descriptions)[:_MAX_DESCRIPTIONS]
        if self.unread_rows:
            lines.append(f"{self.unread_rows:,} of {self.rows:,} rows cannot be read")
        if self._reading.misfits:
            lines.append(
                f"{self._reading.misfits:,} rows have too many or too few ids for that size"
            )
        if self._replies:
            lines.append(f"replies that are taken to come back unchanged: {len(self._replies):,}")
        if self._reading.files_that_share_ids > 1:
            lines.append("an id means the same in every file (--separate-ids says otherwise)")
        return lines


class _Reading:
    """The state of one pass over the files."""

    def __init__(self, options: TraceOptions) -> None:
        self.descriptions: dict[str, None] = {}
        self.left_out = LeftOut()
        self.position = 0  # the next row's position. A row that is left out has a position too
        self.misfits = 0
        self.files_that_share_ids = 0
        self._options = options
        self._seconds = 0.0
        self._scopes: dict[tuple[int | None, str | None, str | None], int] = {}
        self._sessions = _GrowingSessions()
        self._last_turn_at: dict[int | str, float] = {}

    def file(
        self, number: int, path: Path, form: Form, progress: Callable[[float], None]
    ) -> Iterator[Request]:
        """Yield the requests of the `number`th file."""
        kinds: Counter[tuple[int, bool]] = Counter()  # by block size, and if it is stated
        misfits = 0
        shares_ids = False
        if form.first_row_with_time is not None:
            self._seconds = form.seconds_of(form.first_row_with_time)
        for row in read_rows(path, progress):
            if isinstance(row, Unreadable):
                self.left_out.add(path, row)
                self.position += row.place is not None
                continue
            block_size = _block_size(row, form, path)
            if row.block_token_counts is None:
                kinds[block_size, states_its_size(row)] += 1
                misfits += not fits(row.input_length or 0, len(row.hash_ids), block_size)
            else:
                kinds[0, True] += 1
            local_to = row.local_to if isinstance(row, WekaRow) else None
            is_separate = local_to is not None or self._options.separate_ids
            shares_ids |= not is_separate
            scope_key = (number if is_separate else None, local_to, row.model)
            scope = self._scopes.setdefault(scope_key, len(self._scopes))
            yield self._request(row, form, block_size, scope)
            self.position += 1
        was_inferred = form.block_size is not None and self._options.block_size is None
        if was_inferred and misfits > (1 - LEAST_FIT) * kinds.total() + 1:
            raise UserError(
                f"{path} names no block size. Its first rows fit {form.block_size} tokens, but "
                f"{misfits:,} rows do not. Give --block-size"
            )
        self.misfits += misfits
        self.files_that_share_ids += shares_ids
        for block_size, is_stated in kinds:
            self.descriptions[self._describe(form, block_size, is_stated)] = None

    def _request(self, row: Row, form: Form, block_size: int, scope: int) -> Request:
        arrived_at = self._arrival(row, form)
        in_blocks = row if row.block_token_counts is None else _cut_into_blocks(row, block_size)
        reply_ids: list[int] = []
        if form.only_new_tokens and row.session_id is not None:
            in_blocks, reply_ids = self._sessions.expand(in_blocks, scope, block_size)
            row = in_blocks
        tokens = in_blocks.input_length or 0
        full_blocks = in_blocks.hash_ids[: tokens // block_size]  # vLLM caches no others
        request_id = str(self.position if row.request_id is None else row.request_id)
        request = Request(
            request_id=request_id,
            number=self.position,
            call=request_id,
            prompt_tokens=tokens,
            output_tokens=row.output_length,
            order=self.position,
            row=row,
            measured_prompt_tokens=tokens,
            block_size=block_size,
            chain=Chain([*full_blocks, *reply_ids]),
            prompt_blocks=len(full_blocks),
            scope=scope,
        )
        row.describe(request, arrived_at)
        return request

    def _arrival(self, row: Row, form: Form) -> float:
        session = row.session_id
        if row.timestamp is not None:
            self._seconds = form.seconds_of(row)
        elif session is not None:
            # The delay counts from the end of the last reply, which the trace does not time.
            self._seconds = self._last_turn_at.get(session, self._seconds) + (row.delay or 0) / 1000
        if session is not None and len(self._last_turn_at) < MAX_SESSIONS:
            self._last_turn_at[session] = self._seconds
        return self._seconds

    def _describe(self, form: Form, block_size: int, is_stated: bool) -> str:
        if not block_size:
            sizes = f"with a token count for each piece, cut into blocks of {form.cut_size} tokens"
        elif is_stated:
            sizes = f"in blocks of {block_size} tokens, as the file says"
        elif self._options.block_size:
            sizes = f"in blocks of {block_size} tokens, as --block-size says"
        else:
            sizes = f"in blocks of {block_size} tokens, which fits the rows' lengths"
        turns = ", with later turns that list only their new tokens" if form.only_new_tokens else ""
        return f"{form.name}'s form {sizes}{turns}"


def _block_size(row: Row, form: Form, path: Path) -> int:
    if row.block_size is not None:
        return row.block_size
    if row.block_token_counts is not None:
        return form.cut_size
    if form.block_size is None:
        raise UserError(f"only some rows of {path} name their block size. Give --block-size")
    return form.block_size


def _cut_into_blocks(row: Row, block_size: int) -> Row:
    """The row with an id for each full block, which stands for all pieces up to the block's end."""
    counts = row.block_token_counts or []
    if sum(counts) > MAX_SESSION_BLOCKS * block_size:
        raise UserError(f"a request of the trace has over {MAX_SESSION_BLOCKS:,} blocks")
    ids: list[int] = []
    end = 0
    so_far = 0  # stands for the pieces up to `end`
    for piece, count in zip(row.hash_ids, counts, strict=True):
        so_far = hash((so_far, piece, count))
        end += count
        if count == block_size and not end % block_size:
            ids.append(piece)  # as in a row that has no counts
        else:
            ids += (abs(hash((so_far, depth))) for depth in range(len(ids), end // block_size))
    length = end if row.input_length is None else row.input_length
    return replace(row, hash_ids=ids, input_length=length, block_token_counts=None)
