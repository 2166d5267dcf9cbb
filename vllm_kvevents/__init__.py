"""KV cache events from vLLM that say why each block was stored, and a subscriber for them.

docs/subscriber.md is the guide. The details that the guide leaves out follow.

Sources:
    A server that is given twice is followed once, under its first spelling. The ranks of a URL are
    discovered again each second while a rank is disconnected, and otherwise every 30 seconds.
    Up to 1,024 engines can share one ZMQ endpoint, told apart by rank and topic. If one of them
    disconnects, each gets a `Gap`, because ZMQ does not say which one did.

    A list may have 4,096 servers. A name that has IPv4 addresses gives only those, so that a
    dual-stack pod is followed once. In a `file_sd` file, `__scheme__` is the only label that is
    used, and `[]` lists no server. A `user:password@` in a URL is sent as basic authentication.
    Neither a password nor a bearer token appears in a message, a label or a recording.

    During a repair, a stream buffers 10,000 live messages or 64 MiB. Any more are repaired like
    another loss. `Subscriber.discarded` counts stray and undecodable messages. A subscriber raises
    its soft limit on open files, and refuses to start if the hard limit is too low.

The rule of `CacheMirror.match`:
    The hit is the longest prefix that every KV cache group accepts, and ends before the prompt's
    last token. Full attention needs every block. A sliding window needs the blocks of the window
    that ends at the hit. Chunked attention needs the blocks since the start of the hit's chunk.
    Mamba needs a checkpoint at the hit's end. An offload tier then extends the local hit, which
    `OffloadingConnector` does only by whole chunks of blocks.

    The mirror finds an engine's hash algorithm and seed by trying them on the engine's events. It
    tries vLLM's default seed, and 0, 1, 42, 123 and 1234 as `PYTHONHASHSEED`. For that it keeps the
    tokens of one block, unless the subscriber has `tokens=False`. The `xxhash` algorithms need the
    package of that name.

Rarer cases in which `match` cannot tell:
    - A group has a rule of its own, as DFlash's window does, or the engine returns routed experts.
    - The adapter's stores do not fit `lora_path`. /v1/models lists the path as `root`.
    - A tier reads a store that other engines fill and empty.
    - `OffloadingConnector` holds some of the prompt, and the model has Mamba layers with partial
      entries or mixed block sizes, or a window with speculative decoding. Before vLLM 0.34, either
      CPU tier with speculative decoding is such a case.
    - `SimpleCPUOffloadConnector` holds more of the prompt, and the local hit ends inside a chunk.
    - The engine sends no layout, and the answer depends on an attention chunk, on a tier or on a
      group that has stored nothing yet. Stock vLLM, the native series and the relay send no layout.
      With `tokens=False` they also need a stated `HashScheme`. Without a layout, a prediction can
      be too long under speculative decoding or bounded replay.
"""

import typing as _typing

__version__ = "0.3.0"
__all__ = [
    "AsyncSubscriber",
    "CacheGroup",
    "CacheMirror",
    "HashScheme",
    "Health",
    "Location",
    "Match",
    "Source",
    "Subscriber",
    "block_hashes",
]

if _typing.TYPE_CHECKING:
    from ._cache.hashing import HashScheme, block_hashes
    from ._cache.health import Health
    from ._cache.layout import CacheGroup
    from ._cache.mirror import CacheMirror, Location, Match
    from ._subscribe.source import Source
    from ._subscribe.subscriber import AsyncSubscriber, Subscriber
else:
    # Every vLLM process imports this package for its entry point and needs none of the exports,
    # so each export is imported at its first use. A type checker must not see `__getattr__`, or
    # the checker would accept any name.
    _MODULES = {
        "AsyncSubscriber": "._subscribe.subscriber",
        "CacheGroup": "._cache.layout",
        "CacheMirror": "._cache.mirror",
        "HashScheme": "._cache.hashing",
        "Health": "._cache.health",
        "Location": "._cache.mirror",
        "Match": "._cache.mirror",
        "Source": "._subscribe.source",
        "Subscriber": "._subscribe.subscriber",
        "block_hashes": "._cache.hashing",
    }

    def __getattr__(name: str) -> object:
        from importlib import import_module

        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(_MODULES[name], __name__), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
