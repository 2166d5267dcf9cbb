"""The requests of one or more trace files, each with its whole prompt."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from ..._errors import UserError
from ..request import Chain, Request
from .forms import LEAST_FIT, MAX_SESSIONS, Form, TraceOptions, find_form, fits, states_its_size
from .rows import Row, WekaRow, read_rows
from .sessions import Sessions

_MAX_DESCRIPTIONS = 8


class Trace:
    """The requests in trace files. Each iteration reads them from the start, file by file.

    Args:
        paths: The files, which may be gzipped.
        options: What the files do not say themselves.
        progress: Called now and then with the fraction that has been read.
    """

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
        self._forms: dict[Path, Form] = {}
        self._reading = _Reading(options)

    def __iter__(self) -> Iterator[Request]:
        self._reading = _Reading(self._options)
        for number, path in enumerate(self._paths):
            if path not in self._forms:
                self._forms[path] = find_form(path, self._options)

            def progress(done: float, files_done: int = number) -> None:
                self._progress((files_done + done) / len(self._paths))

            progress(0.0)
            yield from self._reading.file(number, path, self._forms[path], progress)

    def describe(self) -> list[str]:
        """How the last whole iteration understood the files, in words."""
        lines = list(self._reading.descriptions)[:_MAX_DESCRIPTIONS]
        if self._reading.misfits:
            lines.append(
                f"{self._reading.misfits:,} rows have too many or too few ids for that size"
            )
        if self._reading.files_that_share_ids > 1:
            lines.append("an id means the same in every file (--separate-ids says otherwise)")
        return lines


class _Reading:
    """The state of one pass over the files."""

    def __init__(self, options: TraceOptions) -> None:
        self.descriptions: dict[str, None] = {}
        self.misfits = 0
        self.files_that_share_ids = 0
        self._options = options
        self._position = 0
        self._seconds = 0.0
        self._scopes: dict[tuple[int | None, str | None], int] = {}
        self._sessions = Sessions()
        self._last_turn_at: dict[int | str, float] = {}

    def file(
        self, number: int, path: Path, form: Form, progress: Callable[[float], None]
    ) -> Iterator[Request]:
        """Yield the requests of the `number`th file."""
        kinds: Counter[tuple[int, bool]] = Counter()  # rows by size, and whether they state it
        misfits = 0
        shares_ids = False
        for row in read_rows(path, progress):
            block_size = _block_size(row, form, path)
            if row.block_token_counts is None:
                kinds[block_size, states_its_size(row)] += 1
                misfits += not fits(row.input_length or 0, len(row.hash_ids), block_size)
            else:
                kinds[0, True] += 1
            local_to = row.local_to if isinstance(row, WekaRow) else None
            is_separate = local_to is not None or self._options.separate_ids
            shares_ids |= not is_separate
            scope_key = (number if is_separate else None, local_to)
            scope = self._scopes.setdefault(scope_key, len(self._scopes))
            yield self._request(row, form, block_size, scope)
            self._position += 1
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
        reply_ids: list[int] = []
        if form.only_new_tokens and row.session_id is not None:
            row, reply_ids = self._sessions.expand(row, scope, block_size)
        tokens = sum(row.block_token_counts or ()) if row.input_length is None else row.input_length
        full_blocks = row.hash_ids[: tokens // block_size]  # vLLM caches no others
        request_id = str(self._position if row.request_id is None else row.request_id)
        return Request(
            request_id=request_id,
            number=self._position,
            call=request_id,
            session=None if row.session_id is None else str(row.session_id),
            prompt_tokens=tokens,
            output_tokens=row.output_length,
            arrived_at=arrived_at,
            row=row,
            block_size=block_size,
            chain=Chain([*full_blocks, *reply_ids]),
            prompt_blocks=len(full_blocks),
            scope=scope,
        )

    def _arrival(self, row: Row, form: Form) -> float:
        session = row.session_id
        if row.timestamp is not None:
            self._seconds = row.timestamp * form.seconds_per_tick
        elif session is not None:
            # The delay counts from the end of the last reply, which the trace does not time.
            self._seconds = self._last_turn_at.get(session, self._seconds) + (row.delay or 0) / 1000
        if session is not None and len(self._last_turn_at) < MAX_SESSIONS:
            self._last_turn_at[session] = self._seconds
        return self._seconds

    def _describe(self, form: Form, block_size: int, is_stated: bool) -> str:
        if not block_size:
            sizes = "with a token count for each block"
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
        return max(row.block_token_counts, default=1)
    if form.block_size is None:
        raise UserError(f"only some rows of {path} name their block size. Give --block-size")
    return form.block_size
