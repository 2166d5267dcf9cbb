"""The accounting: updates in, entries out, and the sums so far."""

from ..._cache.fleet import Fleet
from ...updates import Batch, Snapshot, StreamId, Synced, Trouble, Update
from .bounded import clip
from .causes import CauseFinder
from .entries import Entry
from .evictions import EvictionHistory
from .stream_account import StreamAccount

DEFAULT_HISTORY = 2_000_000
MAX_STREAMS = 1024
MAX_RESIDENT_BLOCKS = 50_000_000
_CHECKS_PER_LIMIT = 50


class Accountant:
    """Keeps an account for each stream of a fleet. Not thread-safe.

    Args:
        history: how many evictions to remember. At least the latest half of that is kept.
        max_blocks: past this many resident blocks in all, the largest stream's are forgotten.
    """

    def __init__(
        self, history: int = DEFAULT_HISTORY, *, max_blocks: int = MAX_RESIDENT_BLOCKS
    ) -> None:
        self.accounts: dict[StreamId, StreamAccount] = {}
        self.troubles: dict[str, str] = {}  # the latest of each source
        self.troubled: set[str] = set()  # the sources that have given nothing since
        self.too_many_streams = False
        self.history = history
        self._max_blocks = max_blocks
        self._evictions = EvictionHistory(history)
        self._fleet = Fleet()
        self._causes = CauseFinder(self._fleet, self.accounts)
        self._stored = 0  # blocks since the resident ones were last counted

    @property
    def forgotten(self) -> int:
        """How many evictions the history had no room for."""
        return self._evictions.forgotten

    def apply(self, update: Update, counts: bool = True) -> list[Entry]:
        """Take the next update, notices too. Returns the entries of its stores.

        Unless it `counts`, it changes what is known of the caches but none of the sums.
        """
        if isinstance(update, Trouble):
            self._note_trouble(update)
            return []
        account = self.accounts.get(update.stream) or self._open(update.stream)
        if account is None:
            return []
        if self.troubled and isinstance(update, Batch | Synced):
            self.troubled.discard(account.stream.source)
        entries = account.apply(update, counts)
        for entry in entries:
            self._stored += len(entry.hashes)
        if self._stored * _CHECKS_PER_LIMIT >= self._max_blocks or isinstance(update, Snapshot):
            self._bound_resident_blocks()
        return entries

    def _note_trouble(self, trouble: Trouble) -> None:
        source = clip(trouble.source)
        if source in self.troubles or len(self.troubles) < MAX_STREAMS:
            self.troubles[source] = clip(trouble.reason)
            self.troubled.add(source)

    def _open(self, stream: StreamId) -> StreamAccount | None:
        stream = StreamId(clip(stream.source), stream.rank, clip(stream.topic))
        if stream not in self.accounts:
            if len(self.accounts) >= MAX_STREAMS:
                self.too_many_streams = True
                return None
            account = StreamAccount(stream, self._evictions, self._causes.split)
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
