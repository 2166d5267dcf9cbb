"""Works out a trace's form: its origin, its block size, and whether turns list whole prompts."""

from collections import Counter
from pathlib import Path
from typing import NamedTuple

from ..._errors import UserError
from .rows import Row, read_rows

_BLOCK_SIZE_OF_PIECES = 16
_USUAL_BLOCK_SIZES = {
    "Mooncake": 512,
    "AIPerf": 512,
    "Bailian": 16,
    "Dynamo": 16,
    "Tair": 256,
    "Weka": 64,
}
_BLOCK_SIZES = tuple(1 << power for power in range(15))
_SAMPLE_ROWS = 1000
MAX_SESSIONS = 1_000_000
# A size is taken if this share of the rows fit it. Logs have a few rows that fit nothing.
LEAST_FIT = 0.9


class TraceOptions(NamedTuple):
    """The user's options, for what a trace or a log leaves unsaid.

    Attributes:
        block_size: the tokens that a hash id stands for, in rows that name no size. Tokens and
            pieces of any length are cut into blocks of this size.
        turns: "new" if a session's later turns list only their new tokens, or else "whole".
        separate_ids: the same hash id means different blocks in different files.
    """

    block_size: int | None = None
    turns: str | None = None
    separate_ids: bool = False


class Form(NamedTuple):
    """How to read one file.

    Attributes:
        name: the project that the form comes from, such as Mooncake.
        block_size: the size for rows that name no size. None if the first rows all name a size.
        cut_size: the block size into which pieces with token counts are cut.
        names_turns: the rows say which session or chat they belong to.
        first_row_with_time: earlier rows, which have no time, get this row's time.
        only_new_tokens: a session's later turns leave out the turns before them.
    """

    name: str
    block_size: int | None
    cut_size: int
    names_turns: bool
    first_row_with_time: Row | None
    only_new_tokens: bool

    def seconds_of(self, row: Row) -> float:
        """The row's timestamp in seconds."""
        usual = 1.0 if self.name in ("Bailian", "Weka") else 0.001
        return (row.timestamp or 0) * (row.seconds_per_tick or usual)


def fits(length: int, num_ids: int, block_size: int) -> bool:
    """Whether a prompt has this many ids. A last, partial block need not have an id."""
    return abs(num_ids * block_size - length) < block_size


def states_its_size(row: Row) -> bool:
    """Whether the row itself says how many tokens its ids stand for."""
    return row.block_size is not None or row.block_token_counts is not None


def find_form(path: Path, options: TraceOptions) -> Form:
    """Read as much of the file as is needed to tell the file's form.

    Raises:
        UserError: the file could be read in several ways. The message names the flag to give.
    """
    name = "Mooncake"
    shapes: list[tuple[int, int]] = []  # the length and the number of ids of rows with no size
    pieces: list[list[int]] = []  # the token counts of rows that have them
    names_turns = False
    timed = None
    turns = _LaterTurns()
    readable_rows = (row for row in read_rows(path) if isinstance(row, Row))
    for number, row in enumerate(readable_rows, 1):
        name = row.form or ("Bailian" if row.chat_id is not None else name)
        names_turns |= row.chat_id is not None or row.session_id is not None
        if timed is None and row.timestamp is not None:
            timed = row
        if name == "Mooncake" and row.session_id is not None:
            turns.add(row)
        if row.block_token_counts and len(pieces) < _SAMPLE_ROWS:
            pieces.append(row.block_token_counts)
        if not states_its_size(row) and len(shapes) < _SAMPLE_ROWS:
            shapes.append((row.input_length or 0, len(row.hash_ids)))
        if number >= _SAMPLE_ROWS and (name != "Mooncake" or turns.has_seen_enough):
            break
    only_new_tokens = turns.list_only_new_tokens(path, options.turns)
    if only_new_tokens:
        name = "AIPerf"
    block_size = options.block_size
    if block_size is None and shapes:
        block_size = _fitting_block_size(path, shapes, _USUAL_BLOCK_SIZES[name])
    cut_size = block_size or _size_of_all(pieces) or _BLOCK_SIZE_OF_PIECES
    return Form(name, block_size, cut_size, names_turns, timed, only_new_tokens)


def _size_of_all(pieces: list[list[int]]) -> int | None:
    """The size that all pieces share, if any. A prompt's last piece may be shorter."""
    sizes = {count for counts in pieces for count in counts[:-1]}
    longest = max(map(max, pieces), default=None)
    return longest if sizes == {longest} else None


def _fitting_block_size(path: Path, shapes: list[tuple[int, int]], usual: int) -> int:
    if all(fits(length, num_ids, usual) for length, num_ids in shapes):
        return usual
    fitting = {
        size: sum(fits(length, num_ids, size) for length, num_ids in shapes)
        for size in _BLOCK_SIZES
    }
    most = max(fitting.values())
    best = [size for size, rows in fitting.items() if rows == most]
    if most < LEAST_FIT * len(shapes):
        problem = "no power of two fits its rows' lengths and numbers of hash ids"
    elif usual in best:
        return usual
    elif len(best) == 1:
        return best[0]
    else:
        problem = f"its rows fit blocks of {' or '.join(map(str, best[:3]))} tokens"
    raise UserError(f"{path} names no block size, and {problem}. Give --block-size")


class _LaterTurns:
    """Counts the later turns that start with the same id as their session's first turn."""

    def __init__(self) -> None:
        self._first_ids: dict[int | str | None, int] = {}
        self._starts: Counter[str] = Counter()
        self._has_delays = False

    @property
    def has_seen_enough(self) -> bool:
        if not self._first_ids:
            return True
        return self._starts.total() >= _SAMPLE_ROWS or len(self._first_ids) >= MAX_SESSIONS

    def add(self, row: Row) -> None:
        if not row.hash_ids:
            return
        if row.session_id not in self._first_ids:
            self._first_ids[row.session_id] = row.hash_ids[0]
            return
        is_alike = row.hash_ids[0] == self._first_ids[row.session_id]
        self._starts["alike" if is_alike else "anew"] += 1
        self._has_delays |= row.delay is not None or row.timestamp is None

    def list_only_new_tokens(self, path: Path, told: str | None) -> bool:
        if told is not None:
            return told == "new"
        alike = self._starts["alike"]
        anew = self._starts["anew"]
        if alike >= anew:
            return False
        if self._has_delays and anew >= LEAST_FIT * (alike + anew):
            return True
        raise UserError(
            f"{path} has sessions whose later turns do not start as their first did. Give "
            "`--turns new` if they list only their new tokens, or `--turns whole` if each lists "
            "its whole prompt"
        )
