"""KV cache events from vLLM that say why each block was stored, and a subscriber for them."""

import typing as _typing

__version__ = "0.2.0"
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
