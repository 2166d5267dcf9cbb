"""What a tracker is given, what it asks for, and where messages wait meanwhile."""

from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

from ..schema import KVEventBatch

MAX_HELD_MESSAGES = 10_000
MAX_HELD_BYTES = 64 << 20


class Message(NamedTuple):
    """A decoded batch, with the checksum and the size of its payload."""

    seq: int
    batch: KVEventBatch
    checksum: int
    size: int
    topic: str = ""


@dataclass(eq=False)
class Request:
    """A replay from `start`, or a snapshot if that is None. The tracker's caller sends it."""

    start: int | None
    blocking: bool  # live messages wait for its answer
    sent_at: float
    deadline: float
    answered: bool = False  # a reply other than the end marker has come
    same_process: bool = False  # the replies are known to continue what was delivered
    advanced: bool = False  # a reply has been delivered


class Held(NamedTuple):
    """A live message that waits, and when it came."""

    arrived_at: float
    message: Message


class HeldMessages:
    """Live messages that wait for a repair. Past a bound, the oldest are dropped.

    What is dropped shows as a gap later, and is repaired like any other.
    """

    def __init__(self) -> None:
        self._held: deque[Held] = deque()
        self._bytes = 0

    @property
    def waiting_since(self) -> float | None:
        """When the first message came, even if it has been dropped. None if none waits."""
        return self._held[0].arrived_at if self._held else None

    def add(self, message: Message, arrived_at: float) -> None:
        """Hold a message back."""
        held = self._held
        held.append(Held(arrived_at, message))
        self._bytes += message.size
        while len(held) > MAX_HELD_MESSAGES or (self._bytes > MAX_HELD_BYTES and len(held) > 1):
            dropped = held.popleft()
            self._bytes -= dropped.message.size
            held[0] = Held(dropped.arrived_at, held[0].message)

    def take_all(self) -> deque[Held]:
        """The messages in their order. None is held any more."""
        held = self._held
        self._held = deque()
        self._bytes = 0
        return held
