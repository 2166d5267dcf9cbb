"""Tokens over time, in a bounded number of intervals."""

from collections import Counter, defaultdict

from .entries import Entry

_MAX_INTERVALS = 120


class Timeline:
    """Intervals of `seconds`, which doubles whenever they get too many."""

    def __init__(self) -> None:
        self.seconds = 0.125
        self._tokens: defaultdict[int, Counter[str]] = defaultdict(Counter)

    def add(self, entry: Entry) -> None:
        """Count an entry in the interval of its time."""
        if not entry.counted:
            return
        index = int(entry.time // self.seconds)
        is_new = index not in self._tokens
        self._tokens[index][entry.origin] += entry.tokens
        if entry.cause is not None:
            self._tokens[index][entry.cause] += entry.tokens
        while is_new and max(self._tokens) - min(self._tokens) >= _MAX_INTERVALS:
            self.seconds *= 2
            fine, self._tokens = self._tokens, defaultdict(Counter)
            for index, tokens in fine.items():
                self._tokens[index // 2].update(tokens)

    def intervals(self) -> list[tuple[float, Counter[str]]]:
        """(start, tokens by origin and by cause) for every interval, the idle ones too."""
        indices = range(min(self._tokens, default=0), max(self._tokens, default=-1) + 1)
        return [(index * self.seconds, self._tokens.get(index, Counter())) for index in indices]
