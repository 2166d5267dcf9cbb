"""How much of the engines' work is missing from their streams."""

from collections.abc import Iterable
from dataclasses import dataclass

from ..updates import Batch, Gap, Restarted, Snapshot, Stale, StreamId, Synced, Trouble, Update
from .bounded import plausible_time

_MAX_STREAMS = 65_536


@dataclass(slots=True)
class _StreamCoverage:
    last_seq: int = -1
    last_time: float | None = None
    blind_seconds: float = 0.0  # in which an unknown number of batches was lost
    has_open_gap: bool = False  # an unknown number was lost since `last_time`
    is_in_step: bool = False
    has_left: bool = False
    starts_over: bool = False  # it came back to a list, and is followed from batch 0 again


class Coverage:
    """Takes every update of an input, and estimates the share of the work that was missed.

    A loss of known size counts by its batches. Any other loss counts by the time that it may cover.
    """

    def __init__(self) -> None:
        self._streams: dict[StreamId, _StreamCoverage] = {}
        self._troubled_sources: set[str] = set()
        self._batches = 0
        self._lost_batches = 0
        self._start: float | None = None
        self._end = 0.0

    def add(self, update: Update, counts: bool) -> None:
        """Take the next update. A loss before the part that counts is no loss."""
        if isinstance(update, Trouble):
            if update.settled:
                self._troubled_sources.discard(update.source)
            elif len(self._troubled_sources) < _MAX_STREAMS:
                self._troubled_sources.add(update.source)
            return
        stream = self._streams.get(update.stream)
        if stream is None:
            if len(self._streams) >= _MAX_STREAMS:
                return
            stream = self._streams[update.stream] = _StreamCoverage()
        stream.has_left = False
        if isinstance(update, Batch):
            self._add_batch(stream, update, counts)
        elif isinstance(update, Gap):
            self._add_gap(stream, update, counts)
        elif isinstance(update, Snapshot):
            if counts and not (update.joined or update.carried):
                self._lost_batches += max(0, update.seq - stream.last_seq)
            stream.last_seq = update.seq
        elif isinstance(update, Restarted):
            stream.last_seq = -1
        elif isinstance(update, Stale | Synced):
            stream.is_in_step = isinstance(update, Synced)

    def unheard_ranks(self, known_ranks: Iterable[tuple[str, int]]) -> list[StreamId]:
        """Those of the (source, rank) pairs that sent nothing, though their source did."""
        heard = {(stream.source, stream.rank) for stream in self._streams}
        sources = {source for source, _ in heard}
        unheard = set(known_ranks) - heard
        return sorted(StreamId(source, rank) for source, rank in unheard if source in sources)

    def missing_share(self, known_ranks: Iterable[tuple[str, int]], ended_at: float = 0.0) -> float:
        """The estimate, from 0 to 1.

        Args:
            known_ranks: the (source, rank) pairs that the servers are known to have.
            ended_at: when the input ended, if that is later than its last batch.
        """
        sources = {stream.source for stream in self._streams}
        unheard = len(self._troubled_sources - sources) + len(self.unheard_ranks(known_ranks))
        end = max(self._end, ended_at)
        blind_shares = [self._blind_share(stream, end) for stream in self._streams.values()]
        blind_share = (sum(blind_shares) + unheard) / max(1, len(blind_shares) + unheard)
        lost_share = self._lost_batches / max(1, self._lost_batches + self._batches)
        return 1 - (1 - blind_share) * (1 - lost_share)

    def _add_batch(self, stream: _StreamCoverage, update: Batch, counts: bool) -> None:
        stream.last_seq = update.seq
        stream.starts_over = False
        time = plausible_time(update.batch.ts)
        if not counts or time is None:
            return
        self._batches += 1
        self._start = time if self._start is None else min(self._start, time)
        self._end = max(self._end, time)
        self._close_gap(stream, time)
        stream.last_time = time

    def _add_gap(self, stream: _StreamCoverage, gap: Gap, counts: bool) -> None:
        if counts and gap.missed is None:
            stream.has_open_gap = True
        elif counts and gap.missed and not gap.joined:
            seen_before = stream.last_seq + 1 if stream.starts_over else 0
            self._lost_batches += max(0, gap.missed - seen_before)
        if gap.left:
            self._close_gap(stream, self._end)
            stream.has_left = True
            stream.starts_over = True

    def _close_gap(self, stream: _StreamCoverage, time: float) -> None:
        if stream.has_open_gap:
            stream.has_open_gap = False
            stream.blind_seconds += self._silent_seconds(stream, time)

    def _silent_seconds(self, stream: _StreamCoverage, time: float) -> float:
        since = self._start if stream.last_time is None else stream.last_time
        return 0.0 if since is None else max(0.0, time - since)

    def _blind_share(self, stream: _StreamCoverage, end: float) -> float:
        blind_seconds = stream.blind_seconds
        if not stream.has_left and (stream.has_open_gap or not stream.is_in_step):
            blind_seconds += self._silent_seconds(stream, end)
        if not blind_seconds or self._start is None:
            return 0.0
        return min(1.0, blind_seconds / (end - self._start))
