"""How much a scenario gains over today, if the replays began after the servers did.

A replay starts with empty caches, and the real ones were warm. But a finite cache has forgotten
how it started once it has filled. So a scenario, and today's setup beside it, are compared only on
the requests after their caches have filled. Until enough of those have come, all that can be said
is that the scenario gains at least what the replay shows.
"""

import math
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..._requests.workload import Workload

Column = NDArray[Any]  # one value for each real request of a workload, in order

_LEAST_REQUESTS = 20  # after the caches have filled
_LEAST_SHARE = 1 / 3  # of all requests that count
_START_SHARES = (1 / 4, 1 / 2)  # of the requests, which a bound may leave out
_MOST_SHARE_UNDIAGNOSED = 0.15
_MOST_UNFILLED_SHARE = 0.02  # a server with next to no traffic holds nothing up
_ERRORS_IN_TOLERANCE = 1.6  # a settled gain's tolerance is at least this many standard errors
_ERRORS_IN_MARGIN = 2  # for about 95% confidence
_SLACK = 1.1  # on a time that is extrapolated


class Columns:
    """A workload's requests as arrays."""

    def __init__(self, workload: Workload) -> None:
        self.workload = workload
        self._requests = [request for request in workload.requests if request.is_routed]
        self.counts = np.array([request.counts for request in self._requests], bool)
        lengths = [request.prompt_tokens * request.reads_cache for request in self._requests]
        for index, tokens in workload.call_tokens.items():
            lengths[index] += tokens
        self.prompt_tokens = np.array(lengths, np.int64) * self.counts

    def __len__(self) -> int:
        return len(self._requests)

    @cached_property
    def seconds(self) -> Column:
        """The time from the first request to each request."""
        times = np.maximum.accumulate([request.seen_at for request in self._requests])
        return np.asarray(times - times[0])

    @cached_property
    def predictors(self) -> Column:
        """A row for each request, of what is known of it without any replay.

        A row has a 1, the prompt's length and the request's real hit. It is all 0 for a request
        that does not count.
        """
        hit_tokens = [request.hit_tokens or 0 for request in self._requests]
        rows = np.column_stack([np.ones(len(self)), self.prompt_tokens, hit_tokens])
        return np.asarray(rows * (self.prompt_tokens > 0)[:, None])

    @cached_property
    def conversations(self) -> Column:
        """The conversations, numbered from 0."""
        numbers = [request.conversation or 0 for request in self._requests]
        return np.unique(numbers, return_inverse=True)[1]


class Replayed(NamedTuple):
    """One setup's replay, from either back end.

    Attributes:
        columns: the requests.
        hit_tokens: each request's hit. It is 0 for a request that does not count.
        fills: how full the emptiest cache of each request's server was, as a share. It is 1 or
            more once the server's caches are as they would be after a long time.
        imbalance: the busiest server's requests, over the mean.
        filled: whether each cache that has a limit came to evict on some server.
    """

    columns: Columns
    hit_tokens: Column
    fills: Column
    imbalance: float = 1.0
    filled: bool = True

    @property
    def total_hit_tokens(self) -> int:
        """The hits of all requests that count."""
        return int(self.hit_tokens.sum())

    @property
    def computed_tokens(self) -> Column:
        """Each request's prompt, less its hit."""
        return np.asarray(self.columns.prompt_tokens - self.hit_tokens)


class Estimate(NamedTuple):
    """A scenario's gain over today.

    Attributes:
        saved_tokens: how many fewer tokens are computed, scaled to all requests that count.
        at_least: the gain has not settled, so a longer input could raise it.
        watch_seconds: how long an input would settle the gain. None if that is unknown.
        error_tokens: how far the sampling may have put the gain off, with 95% confidence.
    """

    saved_tokens: int
    at_least: bool = False
    watch_seconds: float | None = None
    error_tokens: int = 0


def estimate_gain(
    scenario: Replayed, today: Replayed, tolerance_points: float, *, is_a_fix: bool = False
) -> Estimate:
    """Compare two replays of the same requests. A settled gain is right within the tolerance.

    `is_a_fix`: the scenario has other prompts, whose fault may have begun during the input.
    """
    columns = today.columns
    saved = today.computed_tokens - scenario.computed_tokens
    fills = np.minimum(scenario.fills, today.fills)
    first = _first_after_filling(fills)
    seen = Estimate(int(saved.sum()), error_tokens=_sampling_error(saved, columns, 0))
    tolerance = tolerance_points * int(columns.prompt_tokens.sum()) / 100
    if not columns.counts[:first].any() or scenario.computed_tokens.sum() <= tolerance:
        return seen
    seconds = float(columns.seconds[-1])
    onset = _onset_of_fault(saved) if is_a_fix else 0
    if later := _gain_from(first, saved, columns, onset):
        settled = Estimate(later.tokens, error_tokens=_sampling_error(saved, columns, first))
        if later.margin <= tolerance:
            return settled
        least = max(seen.saved_tokens, later.least_tokens(tolerance))
        watch_seconds = _SLACK * seconds * later.margin / tolerance
        return settled._replace(saved_tokens=least, at_least=True, watch_seconds=watch_seconds)

    # A replay hits least at its start, so the later requests give a closer bound.
    bound = seen._replace(at_least=True)
    for start in (int(share * len(columns)) for share in _START_SHARES):
        later = _gain_from(start, saved, columns, onset)
        if later and later.least_tokens(tolerance) > bound.saved_tokens:
            bound = bound._replace(saved_tokens=later.least_tokens(tolerance))
    seconds_to_fill = _seconds_to_fill(fills, first, columns.seconds)
    if seconds_to_fill is None:
        return bound
    seconds_to_count = max(seconds_to_fill / 2, _LEAST_REQUESTS * seconds / len(columns))
    return bound._replace(watch_seconds=_SLACK * max(seconds_to_fill + seconds_to_count, seconds))


class _LaterGain(NamedTuple):
    """The gain of the later requests, scaled to all requests.

    The earlier requests gain as the later ones do only on average. `margin` allows for that.
    """

    tokens: int
    margin: float

    def least_tokens(self, tolerance: float) -> int:
        """A gain that is above the truth by no more than the tolerance."""
        return round(self.tokens - max(0, self.margin - tolerance / 2))


def _gain_from(first: int, saved: Column, columns: Columns, onset: int) -> _LaterGain | None:
    """None if too few requests come from that index on. Requests before `onset` gain nothing."""
    earlier_requests = int(columns.counts[:first].sum())
    wanted_requests = max(_LEAST_REQUESTS, earlier_requests * _LEAST_SHARE / (1 - _LEAST_SHARE))
    later_tokens = columns.prompt_tokens[first:]
    if columns.counts[first:].sum() < wanted_requests or not later_tokens.any():
        return None
    # An earlier request is taken to gain as the later requests of its length and hit do.
    predictors = columns.predictors
    factors = np.linalg.lstsq(predictors[first:], saved[first:], rcond=None)[0]
    earlier_gains = predictors[onset:first] @ factors
    # The fit says nothing of a request that is unlike all later ones, such as an app's first.
    later_shares = saved[first:][later_tokens > 0] / later_tokens[later_tokens > 0]
    most_gains = later_shares.max() * columns.prompt_tokens[onset:first]
    earlier_gain = np.minimum(earlier_gains, most_gains).sum()
    spread = np.linalg.norm(saved[first:] - predictors[first:] @ factors)
    scale = columns.prompt_tokens.sum() / later_tokens.sum()
    error = float(scale * spread * math.sqrt(1 - 1 / scale))
    return _LaterGain(round(earlier_gain + saved[first:].sum()), _ERRORS_IN_TOLERANCE * error)


def _onset_of_fault(saved: Column) -> int:
    """The index of the first request that a fix helps, or 0 if that request comes early.

    After a late join, the first requests show no fault, because their last turns were not seen.
    """
    onset = int(np.argmax(saved > 0))
    return onset if onset > _MOST_SHARE_UNDIAGNOSED * len(saved) else 0


def _first_after_filling(fills: Column) -> int:
    """The index from which on nearly every request meets filled caches. It may be past the end."""
    is_unfilled = fills < 1
    unfilled_from_here = np.cumsum(is_unfilled[::-1])[::-1]
    requests_from_here = np.arange(len(fills), 0, -1)
    is_late_enough = unfilled_from_here <= _MOST_UNFILLED_SHARE * requests_from_here
    candidates = np.flatnonzero(is_late_enough & ~is_unfilled)
    return int(candidates[0]) if len(candidates) else len(fills)


def _seconds_to_fill(fills: Column, first: int, seconds: Column) -> float | None:
    """When the caches filled, or will at the pace of the later half of the requests."""
    if first < len(fills):
        return float(seconds[first])

    def fill_at(index: int) -> float:
        latest = fills[index - index // 10 : index + 1]
        return float(np.quantile(np.minimum(latest, 1), 0.1))

    half, last = (len(fills) - 1) // 2, len(fills) - 1
    growth = fill_at(last) - fill_at(half)
    if growth <= 0:
        return None
    return float(seconds[last] + (1 - fill_at(last)) / growth * (seconds[last] - seconds[half]))


def _sampling_error(saved: Column, columns: Columns, first: int) -> int:
    """Whole conversations were drawn, so the error follows from how those differ."""
    sample = columns.workload.sample
    tokens = columns.prompt_tokens[first:]
    if sample == 1 or not tokens.any():
        return 0
    by_conversation = np.bincount(columns.conversations[first:], _residuals(saved[first:], tokens))
    scale = columns.prompt_tokens.sum() / tokens.sum()
    error = scale * np.linalg.norm(by_conversation) * math.sqrt(1 - 1 / sample)
    return round(_ERRORS_IN_MARGIN * float(error))


def _residuals(saved: Column, prompt_tokens: Column) -> Column:
    """How much more each request saves than a request of its length does on average."""
    return np.asarray(saved - prompt_tokens * (saved.sum() / prompt_tokens.sum()))
