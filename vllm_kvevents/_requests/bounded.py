"""Bounds on what is kept from the wire: of names, of times, and of the number of keys."""

from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable
from itertools import repeat
from typing import Generic, TypeVar

from .._cache.naming import bounded

LAST_TIME = 253_402_300_799  # the end of the year 9999
_MAX_TEXT = 256
_MAX_LATEST = 8192

K = TypeVar("K")
V = TypeVar("V")


def clip(text: str) -> str:
    """`text` within a fixed length. Different texts stay different."""
    return text if len(text) <= _MAX_TEXT else bounded(text, _MAX_TEXT)


def plausible_time(time: float | None) -> float | None:
    """A Unix time or a duration, or None if the number cannot be one."""
    return time if time is not None and 0 <= time <= LAST_TIME else None


class Latest(OrderedDict[K, V]):
    """A dictionary that keeps only its latest keys."""

    def put(self, key: K, value: V) -> None:
        """Set a key, and drop the oldest key if there are too many."""
        self[key] = value
        self.move_to_end(key)
        if len(self) > _MAX_LATEST:
            self.popitem(last=False)


class MemoryTable(Generic[K, V]):
    """A dictionary in two generations, so that forgetting costs nothing for each key.

    Attributes:
        recent: the keys of the current generation.
        older: the keys of the generation before.
        get: gives a key's latest value, if one is remembered.
    """

    def __init__(self) -> None:
        self.recent: dict[K, V] = {}
        self.older: dict[K, V] = {}
        self.get: Callable[[K], V | None] = self.recent.get

    def start_generation(self) -> None:
        """Forget the keys that only the older generation has."""
        older = self.older = self.recent
        recent = self.recent = {}
        self.get = lambda key: recent[key] if key in recent else older.get(key)

    def among(self, keys: Collection[K]) -> set[K]:
        """Those of the keys that are remembered."""
        found = set(filter(self.recent.__contains__, keys))
        return found.union(filter(self.older.__contains__, keys)) if self.older else found

    def has_any(self, keys: Iterable[K]) -> bool:
        """Whether any of the keys is remembered."""
        return not (self.recent.keys().isdisjoint(keys) and self.older.keys().isdisjoint(keys))


class Memory(Generic[K, V]):
    """Tables that together remember up to `size` keys, and at least the latest half as many.

    Attributes:
        generation: how many generations have ended.
        forgotten: how many keys there was no room for, if `counts_forgotten` asks for that.
    """

    def __init__(self, size: int, *, counts_forgotten: bool = False) -> None:
        self._counts_forgotten = counts_forgotten
        self.generation = 0
        self.forgotten = 0
        self.tables: list[MemoryTable[K, V]] = []
        self._generation_size = max(1, size // 2)
        self._room = self._generation_size

    def new_table(self) -> MemoryTable[K, V]:
        """A further table under the same bound."""
        self.tables.append(MemoryTable())
        return self.tables[-1]

    def add(self, table: MemoryTable[K, V], keys: Iterable[K], value: V, weight: int = 0) -> None:
        """Give the keys a value. The value itself takes the room of `weight` keys."""
        if self._room <= 0:
            self._start_generation()
        size = len(table.recent)
        table.recent.update(zip(keys, repeat(value)))
        self._room -= len(table.recent) - size + weight

    def _start_generation(self) -> None:
        self.generation += 1
        self._room = self._generation_size
        for table in self.tables:
            if self._counts_forgotten:
                self.forgotten += len(table.older.keys() - table.recent.keys())
            table.start_generation()
