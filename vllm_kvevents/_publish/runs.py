"""Stores as a snapshot keeps them: still encoded, so that it mostly copies bytes.

Decoding and offloading store one block at a time, and such an event is several times larger than
its block's tokens. So a run takes in the one-block stores that follow its first, and keeps only
what differs between them.
"""

from collections.abc import Callable
from typing import Any

from msgspec import DecodeError, Raw, Struct, msgpack

from .._cache.copies import Tier
from ..schema import BlockHash, BlockStored
from .stores import slice_store

IsNeeded = Callable[[BlockHash], bool]

_encode = msgpack.Encoder().encode
_decode_fields = msgpack.Decoder(dict[str, Any]).decode
_ARRAY_32 = b"\xdd"


class Run(Struct, gc=False):
    """Consecutive blocks of one prompt, with their tokens.

    `encoded` is the first store. `appended` holds the tokens, extra keys and lookahead of each
    block that was added since, as one encoded array for each.
    """

    tier: Tier
    hashes: list[BlockHash]
    parent: BlockHash | None
    encoded: Raw
    appended: bytearray | None = None

    def append(self, event: BlockStored) -> None:
        """Add a one-block store that differs from the run's first only in its block."""
        if self.appended is None:
            self.appended = bytearray()
        self.appended += _encode((event.token_ids, event.extra_keys, event.lookahead_token_ids))
        self.hashes += event.block_hashes

    def trimmed(self, is_needed: IsNeeded) -> "Run | None":
        """The run up to its last needed block, or None if it has none."""
        length = len(self.hashes)
        while length and not is_needed(self.hashes[length - 1]):
            length -= 1
        if length == 0:
            return None
        if length == len(self.hashes):
            return self
        try:
            fields = slice_store(self._fields(), 0, length)
        except (ValueError, DecodeError, RecursionError):  # tokens are passed on unchecked
            fields = None
        if fields is None:
            return self
        return Run(self.tier, self.hashes[:length], self.parent, Raw(_encode(fields)))

    def stores(self) -> list[Raw]:
        """The encoded events that store the run's blocks."""
        return [self.encoded if self.appended is None else Raw(_encode(self._fields()))]

    def _fields(self) -> dict[str, Any]:
        fields = _decode_fields(self.encoded)
        if self.appended is None:
            return fields
        header = _ARRAY_32 + (len(self.hashes) - 1).to_bytes(4)
        for tokens, extra_keys, lookahead in msgpack.decode(header + self.appended):
            fields["token_ids"] += tokens
            if extra_keys is not None:
                fields["extra_keys"] += extra_keys
            if lookahead is not None:
                fields["lookahead_token_ids"] += lookahead
        fields["block_hashes"] = self.hashes
        return fields


class Placeholders(Run):
    """Unrelated blocks that a connector stored one by one, with neither tokens nor a parent."""

    def append(self, event: BlockStored) -> None:
        self.hashes += event.block_hashes

    def trimmed(self, is_needed: IsNeeded) -> "Run | None":
        needed = list(filter(is_needed, self.hashes))
        return Placeholders(self.tier, needed, None, self.encoded) if needed else None

    def stores(self) -> list[Raw]:
        # A router may take the hashes of one event for a chain, so each goes out as it came.
        fields = _decode_fields(self.encoded)
        events = []
        for block_hash in self.hashes:
            fields["block_hashes"] = (block_hash,)
            events.append(Raw(_encode(fields)))
        return events
