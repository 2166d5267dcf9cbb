"""One fraction for a job of several passes, whose number is not known at the start."""

from collections.abc import Callable

_SHARE_OF_A_FURTHER_PASS = 0.2


class SteadyProgress:
    """Is called with the fraction of the current pass. What it reports never goes back.

    Each pass takes a share of what is left. A lower fraction starts a further pass.
    """

    def __init__(self, report: Callable[[float], None]) -> None:
        self._report = report
        self._start = self._end = self._done = self._fraction = 0.0

    def begin_pass(self, share_of_rest: float = _SHARE_OF_A_FURTHER_PASS) -> None:
        """Start a pass that will take this share of what is left."""
        self._start = self._done
        self._end = self._done + share_of_rest * (1 - self._done)
        self._fraction = 0.0

    def __call__(self, fraction: float) -> None:
        if fraction < self._fraction:
            self.begin_pass()
        self._fraction = fraction
        self._done = max(self._done, self._start + min(1, fraction) * (self._end - self._start))
        self._report(self._done)
