"""KV cache events from vLLM that say why each block was stored, and a subscriber for them."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._stream.mirror import CacheMirror, Health, Location
    from ._stream.source import Source
    from ._stream.subscriber import AsyncSubscriber, Subscriber

__all__ = ["AsyncSubscriber", "CacheMirror", "Health", "Location", "Source", "Subscriber"]

# Every vLLM process imports this package for its entry point, and needs none of these.
_MODULES = {
    "AsyncSubscriber": "subscriber",
    "CacheMirror": "mirror",
    "Health": "mirror",
    "Location": "mirror",
    "Source": "source",
    "Subscriber": "subscriber",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"._stream.{_MODULES[name]}", __name__), name)
