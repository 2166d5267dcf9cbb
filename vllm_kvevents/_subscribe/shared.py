"""What all the links and watches of one subscriber have in common."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from .._cache.position import Position
from .._wire.decoders import Decode
from .._wire.sockets import Context
from ..updates import StreamId, Trouble, Update
from .agenda import Agenda
from .descriptors import Descriptors

if TYPE_CHECKING:
    from .link import Link


@dataclass
class Shared:
    """Its fields are for any of them to use.

    Attributes:
        positions: where an earlier subscriber stopped, for each stream that has yet to go on.
        links: the open links, under the identity of their live endpoint.
        joining_until: a link that opens by this time is to an engine that was there already.
    """

    context: Context
    emit: Callable[[Update], None]
    decode: Decode
    timeout: float
    discarded: Counter[str]
    positions: dict[StreamId, Position | None]
    agenda: Agenda = field(default_factory=Agenda)
    descriptors: Descriptors = field(default_factory=Descriptors)
    links: dict[str, list["Link"]] = field(default_factory=dict)
    joining_until: float = 0.0
    _troubled: set[str] = field(default_factory=set)

    def report(self, source: str, reason: str) -> None:
        """Say that a source has trouble."""
        self._troubled.add(source)
        self.emit(Trouble(source, reason))

    def settle(self, source: str, reason: str) -> None:
        """Say that a source needs no more attention, if any trouble was reported for it."""
        if source in self._troubled:
            self._troubled.remove(source)
            self.emit(Trouble(source, reason, settled=True))
