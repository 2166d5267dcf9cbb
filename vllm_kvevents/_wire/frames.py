"""The frames and addresses of the live, replay and snapshot sockets."""

END_OF_REPLAY = b"\xff" * 8
SNAPSHOT_REQUEST = b"snapshot"
SNAPSHOT_UNAVAILABLE = -2
PUBLISHER_ID_BYTES = 16


def pack_seq(seq: int) -> bytes:
    """The frame of a sequence number."""
    return seq.to_bytes(8, signed=True)


def unpack_seq(frame: bytes) -> int | None:
    """The sequence number in a frame, or None if it is no such frame."""
    return int.from_bytes(frame, signed=True) if len(frame) == 8 else None


def for_rank(endpoint: str, rank: int) -> str:
    """A rank's endpoint. As in vLLM, rank n adds n to a port other than 0."""
    if rank == 0:
        return endpoint
    if not endpoint.startswith("tcp://"):
        return f"{endpoint}_dp{rank}"
    address, _, port = endpoint.rpartition(":")
    return f"{address}:{int(port) + rank}" if port.isdigit() and int(port) else endpoint
