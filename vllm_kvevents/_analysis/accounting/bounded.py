"""Bounds on what is kept from the wire."""

import hashlib
from collections import OrderedDict
from typing import TypeVar

_MAX_TEXT = 256
_MAX_LIVE_REQUESTS = 8192

K = TypeVar("K")
V = TypeVar("V")


def clip(text: str) -> str:
    """`text` within a fixed length. Different texts stay different."""
    if len(text) <= _MAX_TEXT:
        return text
    digest = hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:16]
    return f"{text[: _MAX_TEXT - 17]}~{digest}"


class RequestNotes(OrderedDict[K, V]):
    """A note for each of the latest requests. No event says that a request has ended."""

    def put(self, key: K, value: V) -> None:
        """Keep a note, and drop the oldest if there are too many."""
        self[key] = value
        self.move_to_end(key)
        if len(self) > _MAX_LIVE_REQUESTS:
            self.popitem(last=False)
