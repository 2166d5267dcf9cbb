"""Watches live servers for `check`: for a given time, or until the gains have settled."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple

from .._requests.live import LiveRun
from .check import Advice
from .progress import SteadyProgress
from .survey import Survey, Surveyor

FIRST_WATCH_SECONDS = 60.0
MOST_WATCH_SECONDS = 1800.0
_FIRST_LOOK = 0.75  # of the first watch, which leaves time for the replays
_FIRST_SHARE_OF_PROGRESS = 0.1
_PLANNED_SHARE_OF_PROGRESS = 0.9
_QUIET_GAPS = 10  # the traffic is over after this many mean gaps without a request

Advise = Callable[[Survey, Callable[[float], None]], Advice | None]


class Look(NamedTuple):
    """The traffic up to some moment, and the advice for that traffic."""

    survey: Survey
    advice: Advice | None


class _CancelledError(Exception):
    """The watch is over, so nobody waits for this look any more."""


class Watch:
    """One watch. Call one of its two methods, once.

    Args:
        run: the servers.
        surveyor: reads the run.
        advise: replays a survey, and gives its second argument the progress of that.
        progress: is given the progress of the watch.
    """

    def __init__(
        self, run: LiveRun, surveyor: Surveyor, advise: Advise, progress: SteadyProgress
    ) -> None:
        self._run = run
        self._surveyor = surveyor
        self._advise = advise
        self._progress = progress
        self._show: Callable[[Look], None] | None = None
        self._latest: Look | None = None
        self._is_final = False  # waiting would not change the latest look
        self._is_over = False
        self._looked_at = 0.0
        self._first_watch_seconds = run.watched.planned_seconds
        self._next_look_at = _FIRST_LOOK * self._first_watch_seconds
        self._pending: Future[Look] | None = None
        self._requests = 0
        self._last_request_at = 0.0

    def as_planned(self) -> Look:
        """Watch for the run's planned time."""
        self._progress.begin_pass(_PLANNED_SHARE_OF_PROGRESS)
        self._run.between_steps = lambda: self._progress(self._run.watched.share)
        return self._last_look(self._surveyor.read())

    def until_settled(self, show_first_look: Callable[[Look], None]) -> Look:
        """Look at the traffic now and then, and end the watch when waiting would change nothing.

        The replays of a look run on another thread, while the watch goes on. If the watch goes on
        after the first look that has advice, `show_first_look` is given that look.
        """
        self._show = show_first_look
        self._progress.begin_pass(_FIRST_SHARE_OF_PROGRESS)
        self._run.most_seconds = MOST_WATCH_SECONDS
        self._run.between_steps = self._between_steps
        try:
            self._surveyor.follow()
        finally:
            self._is_over = True
        if self._latest is not None and self._is_final:
            return self._latest
        look = self._last_look(self._surveyor.survey())
        was_interrupted = look.advice is not None and look.advice.was_interrupted
        return self._latest if self._latest is not None and was_interrupted else look

    def _last_look(self, survey: Survey) -> Look:
        self._progress.begin_pass()
        return Look(survey, self._advise(survey, self._progress))

    def _between_steps(self) -> None:
        if self._is_final:
            return
        now = self._run.watched.seconds
        self._progress((now - self._looked_at) / (self._next_look_at - self._looked_at))
        if self._surveyor.started_requests > self._requests:
            self._requests = self._surveyor.started_requests
            self._last_request_at = now
        if self._pending is not None:
            if self._pending.done():
                look, self._pending = self._pending.result(), None
                self._take(look)
        elif self._is_quiet(now):
            self._run.end()
        elif now >= self._next_look_at:
            self._start_look()

    def _is_quiet(self, now: float) -> bool:
        """Whether no request has come since the history, or none for a long time."""
        is_over = now >= self._first_watch_seconds
        mean_gap = self._last_request_at / max(1, self._requests)
        quiet_seconds = max(_FIRST_LOOK * self._first_watch_seconds, _QUIET_GAPS * mean_gap)
        return is_over and now - self._last_request_at >= quiet_seconds

    def _start_look(self) -> None:
        self._run.take_stock()
        survey = self._surveyor.survey()
        pending = self._pending = Future()

        def check_if_wanted(done: float) -> None:
            if self._is_over:
                raise _CancelledError

        def look() -> None:
            try:
                pending.set_result(Look(survey, self._advise(survey, check_if_wanted)))
            except Exception as error:
                pending.set_exception(error)

        threading.Thread(target=look, daemon=True).start()

    def _take(self, look: Look) -> None:
        self._latest = look
        advice, watched = look.advice, self._run.watched
        if advice is None:
            is_worth_waiting = self._run.metrics is None  # or the events cannot tell more
        else:
            is_worth_waiting = any(scenario.watch_seconds for scenario in advice.tried)
        if not is_worth_waiting:
            self._is_final = True
            self._run.end()
            return
        if advice is not None and self._show is not None:
            self._show(look)
            self._show = None
        settled_at = 2 * watched.seconds
        if advice is not None and advice.watch_seconds is not None:
            settled_at = advice.watch_seconds - watched.history_seconds
        self._looked_at = watched.seconds
        self._next_look_at = min(max(settled_at, 1.25 * watched.seconds), MOST_WATCH_SECONDS + 1)
        self._progress.begin_pass(0.75)
