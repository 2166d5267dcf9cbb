"""The values of `--since` and `--until`."""

import math
import re
from datetime import UTC, datetime, time
from typing import Literal, NamedTuple

_UNIT_SECONDS = {"ms": 0.001, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86_400}
_NUMBER = r"\d{1,12}(?:\.\d+)?"
_PART = re.compile(rf"({_NUMBER}) ?(ms|sec|min|s|m|h|d) ?")
_DURATION = re.compile(rf"(?P<after_start>(?:start ?)?\+ ?)?(?P<parts>(?:{_PART.pattern})+)")
_TIME_OF_DAY = re.compile(r"\d\d?:\d\d.*")
DAY_SECONDS = 86_400


class Moment(NamedTuple):
    """A point in time, which may depend on the recording.

    Attributes:
        anchor: what `seconds` count from: 1970, the recording's start, its last event, or the
            midnight (UTC) that puts the moment nearest to the recording.
        seconds: the time after the anchor.
    """

    anchor: Literal["epoch", "start", "end", "midnight"]
    seconds: float = 0.0

    def resolve(self, start: float, end: float) -> float:
        """The Unix time in a recording from `start` to `end`."""
        if self.anchor == "midnight":
            earliest = (start + end) / 2 - DAY_SECONDS / 2
            return earliest + (self.seconds - earliest) % DAY_SECONDS
        anchor_times = {"epoch": 0.0, "start": start, "end": end}
        return anchor_times[self.anchor] + self.seconds


START = Moment("start")
ALL = Moment("epoch", -math.inf)


def parse_moment(text: str) -> Moment:
    """Read `start`, `all`, a duration or a time. A time with no zone is in UTC.

    Raises:
        ValueError: the text is none of these.
    """
    words = text.strip().lower()
    if words == "start":
        return START
    if words == "all":
        return ALL
    if re.fullmatch(_NUMBER, words):
        return Moment("epoch", float(words))
    duration = _DURATION.fullmatch(words)
    if duration:
        seconds = _seconds(duration["parts"])
        return Moment("start", seconds) if duration["after_start"] else Moment("end", -seconds)
    try:
        return _parse_time(words.removesuffix("utc").strip().upper())
    except (ValueError, OverflowError):
        raise ValueError(
            f"{text!r} is not `start`, `all`, a duration before the end (10m), one after the "
            "start (+10m), or a time (14:30, 2026-01-31T14:30:00Z or Unix seconds)"
        ) from None


def parse_duration(text: str) -> float:
    """Read a duration such as 90s or 1h30m, in seconds.

    Raises:
        ValueError: the text is not a duration, or the duration is zero.
    """
    duration = _DURATION.fullmatch(text.strip().lower())
    if not duration or duration["after_start"] or not _seconds(duration["parts"]):
        raise ValueError(f"{text!r} is not a duration such as 90s, 15m, 1h30m or 7d")
    return _seconds(duration["parts"])


def _seconds(parts: str) -> float:
    return sum(float(number) * _UNIT_SECONDS[unit] for number, unit in _PART.findall(parts))


def _parse_time(text: str) -> Moment:
    if _TIME_OF_DAY.fullmatch(text):
        has_two_hour_digits = text[2] == ":"
        clock = time.fromisoformat(text if has_two_hour_digits else f"0{text}")
        on_first_day = datetime.combine(datetime(1970, 1, 1), clock, clock.tzinfo or UTC)
        return Moment("midnight", on_first_day.timestamp())
    when = datetime.fromisoformat(text)
    return Moment("epoch", when.replace(tzinfo=when.tzinfo or UTC).timestamp())
