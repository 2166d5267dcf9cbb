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

# How far ahead the other name of an engine is looked for.
_LOOKAHEAD_UPDATES = 4096
_LOOKAHEAD_ITEMS = 1 << 18
_MAX_FINGERPRINTS = 1 << 16

_Numbered = tuple[int, Recorded]  # with the number of its recorder
_Seen = tuple[int, StreamId]  # a stream, as that recorder names it


class Merger:
    """Merges readings by time. Afterwards `names` has the streams that go by another name."""

    def __init__(self) -> None:
        self.names: dict[_Seen, StreamId] = {}
        self._started: set[_Seen] = set()  # those of which an update has been passed on
        self._fingerprints: dict[object, _Seen] = {}
        self._older_fingerprints: dict[object, _Seen] = {}

    def merge(self, readings: Sequence[Iterator[Recorded]]) -> Iterator[Recorded]:
        """Yield the updates that one recorder of all those engines would have had."""
        numbered = (zip(repeat(number), reading) for number, reading in enumerate(readings))
        by_time = heapq.merge(*numbered, key=lambda pair: pair[1].time)
        seams = _Handovers()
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
            for each in seams.join(number, update):
                yield replace(recorded, update=each)

    def _looked_ahead(self, records: Iterable[_Numbered]) -> Iterator[_Numbered]:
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
        """No two engines share a publisher id, or send a batch of one number in one microsecond."""
        seen = (number, update.stream)
        position = position_after(update, None)
        if position is None or seen in self.names:
            return
        events = update.batch.events if isinstance(update, Batch) else []
        first_request = getattr(events[0], "request_id", None) if events else None
        mark = position.publisher_id or (position, len(events), first_request)
        fingerprint = (update.stream.rank, mark)
        other = self._fingerprints.get(fingerprint) or self._older_fingerprints.get(fingerprint)
        if other is None or other[0] == number or other[1] == update.stream:
            if len(self._fingerprints) >= _MAX_FINGERPRINTS:
                self._older_fingerprints = self._fingerprints
                self._fingerprints = {}
            self._fingerprints[fingerprint] = seen
        elif other not in self.names:
            newer, older = (other, seen) if seen in self._started else (seen, other)
            self.names[newer] = older[1]


class _Lead(NamedTuple):
    """The recorder that gave a stream's last batch or snapshot."""

    number: int
    position: Position | None
    key_id: str


class _Handovers:
    """Follows each stream from one recorder's updates over to another's."""

    def __init__(self) -> None:
        self._leads: dict[StreamId, _Lead] = {}
        self._first_batches: dict[_Seen, int] = {}  # where one joined, or -1 after a loss

    def join(self, number: int, update: Update) -> Iterator[Update]:
        """Yield the update if it is news, after the notices for what lies between recorders."""
        assert not isinstance(update, Trouble)
        stream = update.stream
        lead = self._leads.get(stream)
        if lead is not None and lead.number != number and lead.position is not None:
            if isinstance(update, Batch | Snapshot):
                if not _is_later(update, lead.position):
                    return
                yield from self._between(lead, lead.position, number, update)
                update = replace(update, joined=False) if isinstance(update, Snapshot) else update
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
        stream = update.stream
        first = self._first_batches.pop((number, stream), 0)
        here = position_after(update, None)
        # Heartbeats take numbers and are not recorded, so with them only a gap is proof.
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
