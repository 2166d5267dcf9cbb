"""Turns damage in a recording into a gap in each stream, since any may have lost a batch."""

from ..updates import StreamId
from .records import Record

_MAX_STREAMS = 1 << 16
_OF_A_STREAM = frozenset(("batch", "snapshot", "gap", "restarted", "stale", "synced"))


class Losses:
    """Follows one file's records. `present` are the streams so far, and it keeps them so."""

    def __init__(self, present: set[StreamId]) -> None:
        self._present = present
        self._has_damage = False
        self._owes_gaps = False

    def note_damage(self) -> None:
        """Records were lost just before the next one."""
        self._has_damage = True
        self._owes_gaps = True

    def around(self, record: Record) -> list[Record]:
        """The record, after any gaps that have to come before it."""
        lost: list[StreamId] = []
        if self._owes_gaps:
            self._owes_gaps = False
            lost = sorted(self._present)
        if record.type in _OF_A_STREAM:
            stream = StreamId(record.source, record.rank, record.topic)
            if record.left:
                self._present.discard(stream)
            elif stream not in self._present:
                if len(self._present) < _MAX_STREAMS:
                    self._present.add(stream)
                if self._has_damage and not _starts_a_stream(record):
                    lost.append(stream)
        if not lost:
            return [record]
        reason = "the recording is damaged"
        return [*(Record("gap", record.time, *stream, reason=reason) for stream in lost), record]


def _starts_a_stream(record: Record) -> bool:
    return record.type == "snapshot" or (record.type == "batch" and record.seq == 0)
