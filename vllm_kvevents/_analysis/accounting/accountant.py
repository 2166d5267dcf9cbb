"""The accounting: updates in, entries out, and the sums so far."""

from dataclasses import dataclass, field

from msgspec.structs import replace

from ..._cache.fleet import FleetCaches
from ..._requests.assembler import DEFAULT_HISTORY, Assembler, News
from ..._requests.bounded import Memory, clip
from ...schema import BlockHash
from ...updates import Batch, Gap, Snapshot, StreamId, Synced, Trouble, Update
from .causes import CauseFinder
from .entries import Entry, Tally
from .prompts import Prompts, total_of
from .stream_account import StreamAccount

MAX_STREAMS = 1024
MAX_RESIDENT_BLOCKS = 50_000_000
_CHECKS_PER_LIMIT = 50


@dataclass
class Departed:
    """The sums of the streams that have left, so that the fleet's totals never go backwards."""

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


class Accountant:
    """Keeps an account for each stream of a fleet. Not thread-safe.

    Args:
        history: how many evictions to remember. At least the latest half of that is kept.
        assembler: finds the requests. The default keeps none of their blocks.
        max_blocks: past this many resident blocks in all, the largest stream's are forgotten.
        keep_departed: keep the account of a stream that has left, for as long as there is room.
            Otherwise its figures go into `departed` at once.
        finds_causes: False leaves the entries without one, which is quicker.
    """

    def __init__(
        self,
        history: int = DEFAULT_HISTORY,
        assembler: Assembler | None = None,
        *,
        max_blocks: int = MAX_RESIDENT_BLOCKS,
        keep_departed: bool = True,
        finds_causes: bool = True,
    ) -> None:
        self.accounts: dict[StreamId, StreamAccount] = {}
        self.troubles: dict[str, str] = {}  # the latest of each source
        self.troubled: set[str] = set()  # the sources that have given nothing since
        self.departed = Departed()
        self.left_stale = 0  # times that a stream was not in step when it left
        self.too_many_streams = False
        self.history = history
        self._max_blocks = max_blocks
        self._keep_departed = keep_departed
        self._assembler = assembler or Assembler()
        self._evictions: Memory[BlockHash, float] = Memory(history)
        self._fleet = FleetCaches()
        self._split = CauseFinder(self._fleet, self.accounts).split if finds_causes else None
        self._stored = 0  # blocks since the resident ones were last counted

    @property
    def forgotten(self) -> int:
        """How many evictions the history had no room for."""
        return self._evictions.forgotten

    def apply(self, update: Update, counts: bool = True) -> tuple[list[Entry], News]:
        """Take the next update, notices too. Returns its entries, and its news of requests.

        Unless it `counts`, it changes what is known of the caches but none of the sums.
        """
        if isinstance(update, Trouble):
            self._note_trouble(update)
            return [], News()
        if isinstance(update, Gap) and update.left:
            return [], self._note_departure(update, counts)
        account = self.accounts.get(update.stream)
        if account is None:
            update = replace(update, stream=_clipped(update.stream))
            account = self._open(update.stream)
        if account is None:
            return [], News()
        if account.has_left:
            account.has_left = False
            self._fleet.add(account.stream, account.cache)
        if self.troubled and isinstance(update, Batch | Synced):
            self.troubled.discard(account.stream.source)
        news = self._settled(self._assembler.apply(update, counts))
        entries = account.apply(update, news, counts)
        for entry in entries:
            self._stored += len(entry.hashes)
        if self._stored * _CHECKS_PER_LIMIT >= self._max_blocks or isinstance(update, Snapshot):
            self._bound_resident_blocks()
        return entries, news

    def finish(self) -> News:
        """The input is over. Count the requests that were still running."""
        return self._settled(self._assembler.finish())

    def _settled(self, news: News) -> News:
        for request in news.settled:
            self.accounts[request.stream].settle(request)
        return news

    def _note_trouble(self, trouble: Trouble) -> None:
        source = clip(trouble.source)
        if trouble.settled:
            self.troubled.discard(source)
            # A server's last trouble is usually just that it was shut down.
            if not self._keep_departed or any(each.source == source for each in self.accounts):
                self.troubles.pop(source, None)
            return
        if len(self.troubles) >= MAX_STREAMS > len(self.troubled):
            del self.troubles[next(each for each in self.troubles if each not in self.troubled)]
        if source in self.troubles or len(self.troubles) < MAX_STREAMS:
            self.troubles[source] = clip(trouble.reason)
            self.troubled.add(source)

    def _note_departure(self, gap: Gap, counts: bool) -> News:
        account = self.accounts.get(_clipped(gap.stream))
        if account is None or account.has_left:
            return News()
        if gap.missed != 0 and counts:
            self.left_stale += 1
        news = self._settled(self._assembler.apply(replace(gap, stream=account.stream)))
        account.leave()
        self._fleet.remove(account.stream)
        if not self._keep_departed:
            self._close(account)
        return news

    def _close(self, account: StreamAccount) -> None:
        del self.accounts[account.stream]
        self.departed.add(account)
        for tier in account.tiers.values():
            self._evictions.tables.remove(tier.evictions)
        account.cache.listeners.clear()  # a cycle, which would wait for the garbage collector

    def _make_room(self) -> bool:
        """Whether there is room for another account, once that of a departed stream is closed."""
        if len(self.accounts) >= MAX_STREAMS:
            oldest = next((each for each in self.accounts.values() if each.has_left), None)
            if oldest is None:
                return False
            self._close(oldest)
        return True

    def _open(self, stream: StreamId) -> StreamAccount | None:
        if stream not in self.accounts:
            if not self._make_room():
                self.too_many_streams = True
                return None
            account = StreamAccount(stream, self._evictions, self._split)
            self.accounts[stream] = account
            self._fleet.add(stream, account.cache)
        return self.accounts[stream]

    def _bound_resident_blocks(self) -> None:
        self._stored = 0
        sizes = {cache: cache.num_blocks() for cache in self._fleet.caches.values()}
        if sum(sizes.values()) > self._max_blocks:
            largest = max(sizes, key=sizes.__getitem__)
            largest.forget_all(
                f"its blocks were forgotten, with over {self._max_blocks:,} resident in all"
            )


def _clipped(stream: StreamId) -> StreamId:
    return StreamId(clip(stream.source), stream.rank, clip(stream.topic))
