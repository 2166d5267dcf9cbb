"""Sample recordings, and ways to read and to damage a recording."""

from pathlib import Path

from tests.plain.made_up import A, B, batch, new, offloaded, removed
from vllm_kvevents._recording.reader import RecordingFile
from vllm_kvevents.updates import Gap, Restarted, Snapshot, Stale, StreamId, Synced, Trouble

# Written once by the first release. Never write it again.
FORMAT_1 = Path(__file__).parent / "data" / "format-1.kvev"
C = StreamId("c", 1, "topic")
# The updates that FORMAT_1 holds.
EVERY_TYPE = [
    Synced(A),
    Synced(B),
    batch(new(*range(1, 11), request="first"), offloaded(1, 2, 3), at=100),
    batch(new(*range(1, 7), request="far"), on=B, at=101),
    batch(removed(*range(1, 11)), new(1, request="short"), at=110),
    batch(new(*range(1, 16), request="cmpl-x-0-0123abcd"), at=140),
    Trouble("c", "nothing listens"),
    Gap(C, None, "joined late"),
    Stale(C, "waiting"),
    Snapshot(C, 7, [batch(new(b"\x01" * 32)).batch, batch(new(2**64 - 1, lora_name="poet")).batch]),
    Gap(B, 2, "no replay"),
    Restarted(B),
]


def read(path, data=None):
    if data is not None:
        path.write_bytes(data)
    recording = RecordingFile(path)
    return list(recording), " ".join(recording.flaws)


def flipped(data, offset, bit=0x10):
    return data[:offset] + bytes([data[offset] ^ bit]) + data[offset + 1 :]
