"""Numbers and times in the few characters that a reader needs."""

from datetime import UTC, datetime
from typing import TypeGuard

from .._requests.bounded import LAST_TIME

UNKNOWN = "unknown"
_FIRST_DATE = 1e9


def share(part: float, whole: float) -> str:
    """`part` as a percentage of `whole`, or "-" if the whole is zero."""
    return f"{part / whole:.1%}" if whole else "-"


def short(number: int) -> str:
    """A count in a few characters, such as "1.2M"."""
    for suffix, size in (("T", 10**12), ("G", 10**9), ("M", 10**6), ("k", 10**3)):
        if number >= size:
            return f"{round(number / size, 1):g}{suffix}"
    return str(number)


def duration(seconds: float) -> str:
    """A time span in the largest unit that it fills, such as "1.5 min"."""
    for unit, size in (("h", 3600), ("min", 60), ("s", 1)):
        if seconds >= size:
            return f"{seconds / size:,.1f}".removesuffix(".0") + f" {unit}"
    return f"{seconds * 1000:.1f}".removesuffix(".0") + " ms"


def moment(time: float) -> datetime:
    """A Unix time in UTC. A time too late for `datetime` becomes the latest that it can hold."""
    return datetime.fromtimestamp(min(time, LAST_TIME), UTC)


def is_a_date(time: float | None) -> TypeGuard[float]:
    """Whether a time is Unix time. A trace or a log may count from its own start."""
    return time is not None and time >= _FIRST_DATE


def count_of(number: int, noun: str) -> str:
    """Such as "1 request" or "1,200 requests"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
