"""KV cache events from vLLM that say why each block was stored, and a subscriber for them."""

import typing as _typing

__version__ = "0.1.0"
__all__ = ["AsyncSubscriber", "CacheMirror", "Health", "Location", "Source", "Subscriber"]

if _typing.TYPE_CHECKING:
    from ._cache.health import Health
    from ._cache.mirror import CacheMirror, Location
    from ._subscribe.source import Source
    from ._subscribe.subscriber import AsyncSubscriber, Subscriber
else:
    # Every vLLM process imports this package for its entry point and needs none of the exports,
    # so each is imported at its first use. A type checker must not see `__getattr__`, or it
    # would accept any name.
    _MODULES = {
        "AsyncSubscriber": "._subscribe.subscriber",
        "CacheMirror": "._cache.mirror",
        "Health": "._cache.health",
        "Location": "._cache.mirror",
        "Source": "._subscribe.source",
        "Subscriber": "._subscribe.subscriber",
    }

    def __getattr__(name: str) -> object:
        from importlib import import_module

        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(_MODULES[name], __name__), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
