"""The KV cache events as a subscriber sees them. Imports neither vLLM nor torch."""

from enum import StrEnum
from typing import Annotated, Any, ClassVar

import msgspec

from ._decoding import MAX_PAYLOAD_BYTES, BatchDecoder, DecodeError, check_extra_key_depth

__all__ = [
    "MAX_PAYLOAD_BYTES",
    "Admission",
    "AllBlocksCleared",
    "BlockHash",
    "BlockRemoved",
    "BlockStored",
    "Cached",
    "DecodeError",
    "Ending",
    "Event",
    "KVEventBatch",
    "Origin",
    "Promotion",
    "decode",
]

BlockHash = bytes | int


class Origin(StrEnum):
    """Why a block was stored. Every origin but `REUSED` adds a physical copy."""

    NEW = "NEW"
    """This engine computes the block."""
    REUSED = "REUSED"
    """A request was admitted with the block as a prefix-cache hit."""
    PROMOTED = "PROMOTED"
    """The block got an entry without being computed here. `Promotion` says how."""


class Promotion(StrEnum):
    """How a `PROMOTED` block got its entry."""

    LOADED = "LOADED"
    """A KV connector supplies it, from an offload tier or a prefill server."""
    IN_PLACE = "IN_PLACE"
    """Its physical block was already cached under another hash."""


_ORIGINS: dict[str, Origin] = {origin.value: origin for origin in Origin}
_PROMOTIONS: dict[str, Promotion] = {promotion.value: promotion for promotion in Promotion}


class Admission(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """A request was given its blocks: at first, or again after a preemption or a failed load.

    A `readmitted` admission states only the request's present prompt and hit.

    Attributes:
        prompt_tokens: the length of the prompt. After a preemption, this includes the tokens that
            the request had generated.
        hit_tokens: the tokens that are reused or to be loaded, as vLLM counts them. Version 0.1
            of the plugin sent this field only if it reported the request's reuse.
        arrived_at: when the server received the request, in Unix seconds.
        queue_seconds: the time from `arrived_at` until this admission.
        readmitted: the request had been preempted.
        reads_cache: False for a request that never hits, such as one with `prompt_logprobs`.
        unstored_prompt_tokens: the prompt tokens of other requests that had ended without a
            store. Only version 0.1 sent this field.
        loaded_tokens: the part of the hit that a connector is to load.
        decodes: a prefill server has computed the prompt.
        call: the id that all requests of the client's call share, on every server.
        model: the name under which the model is served.
        session_id: the session id that the client gave.
        tag: the request's `kvevents_tag`.
        adapter: the name of the request's LoRA adapter.
        group: the KV cache group that the next four fields describe.
        block_size: the tokens in each block of that group. It is 0 if version 0.1 sent the event.
        blocks: the number of full blocks in the prompt.
        landmarks: the hashes of a few of the prompt's full blocks, from the first to the last.
        hit_hash: the hash of the last full block that was reused.
        unit: the tokens that each of `unit_hashes` adds to the one before. It is 0 unless the
            engine could take `--prefix-match-unit` and has none.
        unit_hashes: a hash for each of the prompt's last whole units, from about the end of the
            hit. Each covers the prompt from its start. They are not the hashes of any store.
    """

    prompt_tokens: int
    hit_tokens: int | None = None
    arrived_at: float | None = None
    queue_seconds: float | None = None
    readmitted: bool = False
    reads_cache: bool = True
    unstored_prompt_tokens: int = 0
    loaded_tokens: int = 0
    decodes: bool = False
    call: str | None = None
    model: str | None = None
    session_id: str | None = None
    tag: str | None = None
    adapter: str | None = None
    group: int = 0
    block_size: int = 0
    blocks: int = 0
    landmarks: tuple[BlockHash, ...] = ()
    hit_hash: BlockHash | None = None
    unit: int = 0
    unit_hashes: tuple[Annotated[int, msgspec.Meta(ge=0)], ...] = ()


class Ending(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """A request is over. It may never have been admitted.

    Attributes:
        prompt_tokens: the length of the prompt, with any input that the request streamed later.
        output_tokens: the length of the reply.
        ended_at: when the request ended, in Unix seconds.
        reason: vLLM's finish reason, such as "stop", "length", "abort" or "error".
        first_token_at: when the first token was sampled, or None if no token was.
        loaded_tokens: the tokens that a connector really loaded for the first admission.
    """

    prompt_tokens: int
    output_tokens: int
    ended_at: float
    reason: str
    first_token_at: float | None = None
    loaded_tokens: int = 0


class Cached(msgspec.Struct, frozen=True, gc=False):
    """What the GPU's pool holds after the events so far.

    Attributes:
        blocks: the distinct hashes of each group, added up.
        copies: the number of physical copies of those hashes.
        is_only_tier: the engine sends events of no other tier.
    """

    blocks: int
    copies: int
    is_only_tier: bool


class _Event(msgspec.Struct, omit_defaults=True, gc=False, tag=True):
    pass


class BlockStored(_Event):
    """A run of consecutive blocks that entered the cache, or were found in it.

    Attributes:
        block_hashes: one hash for each block. It covers the whole prefix up to the block's end.
        parent_block_hash: the hash of the block before the first, or None at a prompt's start.
        token_ids: the tokens of all the blocks. Empty if the sender or the subscriber left
            them out.
        block_size: the tokens in each block, or 0 if a connector does not say.
        lora_id: the number of the request's LoRA adapter.
        medium: where the blocks are, such as "GPU" or "CPU". None means the GPU.
        lora_name: the name of the request's LoRA adapter.
        extra_keys: for each block, what its hash covers besides tokens, such as a cache salt.
        group_idx: the KV cache group. A hybrid model has one for each kind of layer.
        kv_cache_spec_kind: the group's kind, such as "full_attention" or "mamba".
        kv_cache_spec_sliding_window: the group's window in tokens, if it has one.
        locality: "LOCAL" or "REMOTE", as seen from the engine.
        ownership: the name of the secondary offload tier that holds the blocks.
        session_id: the session of the request behind the event.
        lookahead_token_ids: for each block, the tokens after it that its hash covers.
        origin: an `Origin`, or plain text if this release does not know the value. None means
            "not reported", never `NEW`.
        promotion: a `Promotion` if the origin is `PROMOTED`, or plain text as for `origin`.
        request_id: the engine's id of the request behind the event.
        load_seconds: the time from admission until an asynchronous load was ready.
        layout: on a store that starts a prompt, what decides the engine's hits, as JSON.
        admission: the request's admission, on the first store that the admission makes.
    """

    block_hashes: list[BlockHash]
    parent_block_hash: BlockHash | None
    token_ids: list[int]
    block_size: int
    lora_id: int | None = None
    medium: str | None = None
    lora_name: str | None = None
    extra_keys: list[tuple[Any, ...] | None] | None = None
    group_idx: int | None = None
    kv_cache_spec_kind: str | None = None
    kv_cache_spec_sliding_window: int | None = None
    locality: str | None = None
    ownership: str | None = None
    session_id: str | None = None
    lookahead_token_ids: list[list[int]] | None = None
    origin: str | None = None
    promotion: str | None = None
    request_id: str | None = None
    load_seconds: float | None = None
    layout: str | None = None
    admission: Admission | None = None

    def __post_init__(self) -> None:
        if self.origin is not None:
            self.origin = _ORIGINS.get(self.origin, self.origin)
        if self.promotion is not None:
            self.promotion = _PROMOTIONS.get(self.promotion, self.promotion)
        keys = self.extra_keys
        if keys and keys.count(None) < len(keys):
            check_extra_key_depth(keys)

    def __repr__(self) -> str:
        """Leaves out the token ids: they are a user's prompt, and a repr ends up in logs."""
        fields = []
        for name, value in msgspec.structs.asdict(self).items():
            if value is not None:
                shown = f"<{len(value)} hidden>" if name.endswith("token_ids") else repr(value)
                fields.append(f"{name}={shown}")
        return f"BlockStored({', '.join(fields)})"


class BlockRemoved(_Event):
    """One physical copy of each of these hashes left the cache.

    A removal with no hashes only carries one of the engine's records, in the fields listed here.
    The other fields mean the same as in `BlockStored`.

    Attributes:
        request_id: the request that `admission`, `more_input` and `ending` describe.
        admission: an admission that made no store in its step.
        more_input: the start and the end, in tokens, of further input that the request streamed.
        ending: the request's end.
        engine: the engine's description of itself, as JSON.
        cached: the count of the blocks in the engine's GPU pool.
    """

    block_hashes: list[BlockHash]
    medium: str | None = None
    group_idx: int | None = None
    locality: str | None = None
    ownership: str | None = None
    request_id: str | None = None
    admission: Admission | None = None
    more_input: tuple[int, int] | None = None
    ending: Ending | None = None
    engine: str | None = None
    cached: Cached | None = None


class AllBlocksCleared(_Event):
    """The GPU tier is empty. Offload tiers keep their blocks."""


Event = BlockStored | BlockRemoved | AllBlocksCleared


class KVEventBatch(msgspec.Struct, array_like=True, omit_defaults=True, dict=True):
    """Events of one scheduler step, in order.

    Attributes:
        ts: when the engine published the batch, in Unix seconds by its own clock.
        events: the events.
        data_parallel_rank: the rank of the engine.
        publisher_id: 16 bytes that are new at each start, from an engine that serves snapshots.
        unknown_events: the type of each event that the decoder did not know and left out of
            `events`. A subscriber also lists here each event that it could not read, as
            "unreadable: " and the cause. This is not a field on the wire.
    """

    ts: float
    events: list[Event]
    data_parallel_rank: int | None = None
    publisher_id: bytes | None = None
    unknown_events: ClassVar[tuple[str, ...]] = ()


_decoder = BatchDecoder(KVEventBatch, Event)


def decode(payload: bytes | bytearray | memoryview) -> KVEventBatch:
    """Decode a batch from vLLM 0.10.2 or later, or from SGLang.

    Events may be arrays or maps. A missing field is None, and an unknown field is ignored. An
    unknown origin is kept as text, and an unknown type of event is named in `unknown_events`.
    Tokens in pairs (SGLang with EAGLE), nil tokens (Mooncake's master) and events that are packed
    twice (llm-d's file store) become ordinary stores.

    A payload may have 64 MiB, 2**20 events and about 2**21 lists in `extra_keys` and
    `lookahead_token_ids`. `extra_keys` may be nested 8 deep.

    Args:
        payload: the last frame of a ZMQ message.

    Raises:
        DecodeError: the payload is truncated, mistyped, too deeply nested or too large.
    """
    return _decoder.decode(payload)
