"""Joins what several recorders saw, so that each engine is one stream and each batch comes once."""

import heapq
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import repeat
from typing import NamedTuple

from msgspec.structs import replace

from .._cache.position import Position, position_after
from ..updates import Batch, Gap, Restarted, Snapshot, StreamId, Synced, Trouble, Update
from .reader import Recorded
from .records import num_items

# Two recorders may know one engine under different names. Look this far ahead for proof of that.
_LOOKAHEAD_UPDATES = 4096
_LOOKAHEAD_ITEMS = 1 << 18
_MAX_FINGERPRINTS = 1 << 16

_Numbered = tuple[int, Recorded]  # a recorder's number, and one of its updates
_Seen = tuple[int, StreamId]  # a recorder's number, and its name for a stream


class Merger:
    """Merges the updates of several recorders by time.

    Attributes:
        names: for each stream that turned out to be an engine that another recorder knows, the
            other recorder's name for the engine.
    """

    def __init__(self) -> None:
        self.names: dict[_Seen, StreamId] = {}
        self._started: set[_Seen] = set()  # the streams that have been yielded under their own name
        self._fingerprints: dict[object, _Seen] = {}
        self._older_fingerprints: dict[object, _Seen] = {}

    def merge(self, readings: Sequence[Iterator[Recorded]]) -> Iterator[Recorded]:
        """Yield the updates that one recorder of all those engines would have had."""
        numbered = (zip(repeat(number), reading) for number, reading in enumerate(readings))
        by_time = heapq.merge(*numbered, key=lambda pair: pair[1].time)
        handovers = _Handovers()
        for number, recorded in self._looked_ahead(by_time):
            update = recorded.update
            if isinstance(update, Trouble):
                yield recorded
                continue
            seen = (number, update.stream)
            if seen not in self.names:
                self._started.add(seen)
            else:
                if seen in self._started:
                    self._started.remove(seen)
                    reason = f"it is the same engine as {self.names[seen]}"
                    yield replace(recorded, update=Gap(update.stream, None, reason, left=True))
                update = replace(update, stream=self.names[seen])
            for joined in handovers.join(number, update):
                yield replace(recorded, update=joined)

    def _looked_ahead(self, records: Iterable[_Numbered]) -> Iterator[_Numbered]:
        """Yield the same records, but only after `_compare` has seen the records that follow."""
        waiting: deque[tuple[_Numbered, int]] = deque()
        items = 0
        for number, recorded in records:
            update = recorded.update
            if isinstance(update, Batch | Snapshot):
                self._compare(number, update)
            size = num_items(update.batch) if isinstance(update, Batch) else 0
            waiting.append(((number, recorded), size))
            items += size
            while len(waiting) > _LOOKAHEAD_UPDATES or items > _LOOKAHEAD_ITEMS:
                pair, size = waiting.popleft()
                items -= size
                yield pair
        yield from (pair for pair, _ in waiting)

    def _compare(self, number: int, update: Batch | Snapshot) -> None:
        """Note in `names` if the update shows that another recorder has seen the same engine.

        No two engines share a publisher id, or send batches with the same number in the same
        microsecond. Either of the two is therefore a fingerprint of the engine.
        """
        seen = (number, update.stream)
        position = position_after(update, None)
        if position is None or seen in self.names:
            return
        events = update.batch.events if isinstance(update, Batch) else []
        first_request = getattr(events[0], "request_id", None) if events else None
        mark = position.publisher_id or (position, len(events), first_request)
        fingerprint = (update.stream.rank, mark)
        other = self._fingerprints.get(fingerprint) or self._older_fingerprints.get(fingerprint)
        if other is not None:
            other_number, other_stream = other
            if other_number != number and other_stream != update.stream:
                self._note_same_engine(seen, other)
                return
        if len(self._fingerprints) >= _MAX_FINGERPRINTS:
            self._older_fingerprints = self._fingerprints
            self._fingerprints = {}
        self._fingerprints[fingerprint] = seen

    def _note_same_engine(self, seen: _Seen, other: _Seen) -> None:
        """Rename one of two streams. `seen` keeps its name only if the name has been yielded."""
        if other in self.names:
            return
        renamed, kept = (other, seen) if seen in self._started else (seen, other)
        _, kept_name = kept
        self.names[renamed] = kept_name


class _Lead(NamedTuple):
    """The recorder that gave a stream's last batch or snapshot."""

    number: int
    position: Position | None
    key_id: str


class _Handovers:
    """Hands each stream over from one recorder's updates to another's, with no batch twice."""

    def __init__(self) -> None:
        self._leads: dict[StreamId, _Lead] = {}
        # The number of the batch at which a recorder joined a stream, or -1 after a real loss.
        self._first_batches: dict[_Seen, int] = {}

    def join(self, number: int, update: Update) -> Iterator[Update]:
        """Yield the update unless it is a repeat, after any notices that a handover needs."""
        assert not isinstance(update, Trouble)
        stream = update.stream
        lead = self._leads.get(stream)
        if lead is not None and lead.number != number and lead.position is not None:
            if isinstance(update, Batch | Snapshot):
                if not _is_later(update, lead.position):
                    return
                yield from self._between(lead, lead.position, number, update)
                if isinstance(update, Snapshot):
                    update = replace(update, joined=False)
            else:
                if isinstance(update, Gap) and not update.left:
                    first = (update.missed or 0) if update.joined else -1
                    self._first_batches[number, stream] = first
                elif isinstance(update, Synced):
                    yield Synced(stream)
                return
        if isinstance(update, Batch | Snapshot):
            self._leads[stream] = _Lead(number, position_after(update, None), update.key_id)
        elif isinstance(update, Restarted) or (isinstance(update, Gap) and update.left):
            self._leads.pop(stream, None)
        yield update

    def _between(
        self, lead: _Lead, last: Position, number: int, update: Batch | Snapshot
    ) -> Iterator[Update]:
        """Yield the notices for what happened between the lead's `last` batch and `update`."""
        stream = update.stream
        first = self._first_batches.pop((number, stream), 0)
        here = position_after(update, None)
        # An engine with a publisher id sends heartbeats, which take numbers and are not recorded.
        # For such an engine a jump in the numbers proves no loss, and only a recorded gap does.
        may_lack_batches = last.publisher_id is None or first < 0 or first > last.seq + 1
        if here is None or here.publisher_id != last.publisher_id or here.seq < last.seq:
            yield Gap(stream, None, "the engine restarted between two of the recordings")
            yield Restarted(stream)
            if first and isinstance(update, Batch):
                yield Gap(stream, first if first > 0 else None, "no recording has them")
        elif isinstance(update, Batch) and update.key_id != lead.key_id:
            yield Gap(stream, None, "its hashes go on under another key")
        elif isinstance(update, Batch) and here.seq > last.seq + 1 and may_lack_batches:
            yield Gap(stream, here.seq - last.seq - 1, "no recording has them")


def _is_later(update: Batch | Snapshot, last: Position) -> bool:
    if isinstance(update, Batch):
        return update.batch.ts > last.ts or (update.batch.ts == last.ts and update.seq > last.seq)
    here = position_after(update, None)
    return here is not None and (here.publisher_id != last.publisher_id or here.seq > last.seq)
