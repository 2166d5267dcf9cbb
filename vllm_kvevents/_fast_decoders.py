"""The decoders of the subscriber, the relay and the snapshot worker.

Where `schema.decode` fails a whole batch, these decoders leave out only the unreadable event.

Most of a payload is token ids, so two of the decoders skip the token ids. They declare the field
as `Raw`, and msgspec makes no objects for the inside of a `Raw` value.
"""

from collections.abc import Callable

from msgspec import Raw, msgpack

from ._decoding import BatchDecoder, Payload, is_flat_array
from .schema import AllBlocksCleared, BlockRemoved, BlockStored, Event, KVEventBatch

Decode = Callable[[Payload], KVEventBatch]


class _StoredWithoutTokens(BlockStored, tag="BlockStored"):
    token_ids: Raw  # type: ignore[assignment]
    lookahead_token_ids: Raw = None  # type: ignore[assignment]

    def __post_init__(self) -> None:
        # Structs of different classes are never equal, so turn into a plain `BlockStored`.
        self.__class__ = BlockStored  # type: ignore[assignment]
        self.token_ids = []  # type: ignore[assignment]
        self.lookahead_token_ids = None  # type: ignore[assignment]
        BlockStored.__post_init__(self)


class _BatchWithoutTokens(KVEventBatch):
    events: list[_StoredWithoutTokens | BlockRemoved | AllBlocksCleared]  # type: ignore[assignment]


class _StoredWithRawTokens(BlockStored, tag="BlockStored"):
    token_ids: Raw  # type: ignore[assignment]

    def __post_init__(self) -> None:
        if not is_flat_array(self.token_ids):
            raise ValueError("token_ids are in another dialect")  # the slow path rewrites them
        BlockStored.__post_init__(self)


_RawTokensEvent = _StoredWithRawTokens | BlockRemoved | AllBlocksCleared


class _BatchWithRawTokens(KVEventBatch):
    events: list[_RawTokensEvent]  # type: ignore[assignment]


def _decoder(batch_class: type[KVEventBatch]) -> Decode:
    fast_path = msgpack.Decoder(batch_class).decode
    return BatchDecoder(KVEventBatch, Event, fast_path=fast_path, skip_unreadable=True).decode


decode_with_tokens = _decoder(KVEventBatch)
# The next two are for forwarding events. They may leave `token_ids` encoded and unchecked.
decode_with_raw_tokens = _decoder(_BatchWithRawTokens)
decode_event_with_raw_tokens: Callable[[Raw], Event] = msgpack.Decoder(_RawTokensEvent).decode
_decode_skipping_tokens = _decoder(_BatchWithoutTokens)


def decode_without_tokens(payload: Payload) -> KVEventBatch:
    """Decode a batch with each store's `token_ids` empty, and no lookahead tokens."""
    batch = _decode_skipping_tokens(payload)
    if isinstance(batch, _BatchWithoutTokens):
        return KVEventBatch(batch.ts, batch.events, batch.data_parallel_rank, batch.publisher_id)  # type: ignore[arg-type]
    for event in batch.events:  # from the slow path, which does decode the tokens
        if isinstance(event, BlockStored):
            event.token_ids = []
            event.lookahead_token_ids = None
    return batch
