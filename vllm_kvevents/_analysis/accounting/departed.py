"""The sums of the streams that have left the fleet, and no longer have accounts of their own."""

from dataclasses import dataclass, field

from .entries import Tally
from .prompts import Prompts, total_of
from .stream_account import StreamAccount


@dataclass
class Departed:
    """What they add to the fleet's totals, so that those never go backwards."""

    streams: int = 0
    flawed_streams: int = 0
    gaps: int = 0
    restarts: int = 0
    tally: Tally = field(default_factory=Tally)
    prompts: Prompts = field(default_factory=Prompts)
    reports_reuse: bool = True
    times: list[float] = field(default_factory=list)  # the earliest and the latest of any batch

    def add(self, account: StreamAccount) -> None:
        """Take over an account's figures."""
        self.streams += 1
        self.flawed_streams += bool(account.flaws)
        self.gaps += account.gaps
        self.restarts += account.restarts
        self.tally.merge(account.tally)
        self.prompts = total_of([self.prompts, account.prompts])
        self.reports_reuse &= account.reports_reuse
        if account.start is not None and account.end is not None:
            self.times = [min([account.start, *self.times]), max([account.end, *self.times])]
