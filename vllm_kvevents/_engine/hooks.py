"""Watches calls to vLLM's methods, whatever arguments a release gives them.

A call is passed on exactly as it came, and an observer reads only the arguments that it names.
Setting a hook up is also the check that this vLLM has that method and those arguments.
"""

import inspect
from collections.abc import Callable, Mapping
from functools import wraps
from operator import itemgetter
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # it imports vLLM
    from .fallback import Fallback

# Takes a call's `args` and `kwargs`, and gives the values of some of its arguments.
ArgumentReader = Callable[[tuple[Any, ...], Mapping[str, Any]], tuple[Any, ...]]

_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
_ABSENT = object()


class MismatchError(Exception):
    """This vLLM lacks something that the plugin uses."""


def require(owner: Any, *names: str) -> None:
    """Raise a `MismatchError` unless `owner` has each of these attributes."""
    for name in names:
        if not hasattr(owner, name):
            raise MismatchError(f"this vLLM has no {_full_name(owner, name)}")


def argument_reader(owner: Any, name: str, *wanted: str, **optional: Any) -> ArgumentReader:
    """Reads arguments by name, wherever they stand in the signature of one of vLLM's methods.

    Args:
        owner: the object or the class that has the method.
        name: the method's name.
        wanted: arguments that the method must take.
        optional: arguments that only some releases have, with the value for the others.

    Raises:
        MismatchError: the method or a wanted argument is missing.
    """
    require(owner, name)
    parameters = list(inspect.signature(getattr(owner, name)).parameters.values())
    if isinstance(owner, type):
        del parameters[:1]  # self
    named = [each for each in parameters if each.kind not in _VARIADIC]
    order = [each.name for each in named]
    missing = [each for each in wanted if each not in order]
    if len(named) < len(parameters):  # someone's wrapper, which does not say what it passes on
        order += missing
    elif missing:
        raise MismatchError(f"this vLLM's {_full_name(owner, name)} takes no `{missing[0]}`")
    defaults = optional | {each.name: each.default for each in named}
    defaults = {
        key: value for key, value in defaults.items() if value is not inspect.Parameter.empty
    }
    pick = _picker(*wanted, *optional)

    def read(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[Any, ...]:
        if not args and len(kwargs) >= len(wanted):
            try:
                return pick(kwargs)  # how vLLM makes the calls that are frequent
            except KeyError:
                pass
        return pick({**defaults, **dict(zip(order, args, strict=False)), **kwargs})

    return read


class Hooks:
    """Changes to the objects of one scheduler, which `remove` takes back.

    Args:
        fallback: is taken if an observer raises.
    """

    def __init__(self, fallback: "Fallback") -> None:
        self.fallback = fallback
        self._replaced: list[tuple[Any, str, Any]] = []

    def replace(self, owner: Any, name: str, value: Any) -> None:
        """Set an attribute that `owner` already has."""
        require(owner, name)
        # `vars(owner)` would tell too, but CPython then reads each of its attributes more slowly.
        old = getattr(owner, name)
        if inspect.ismethod(old) and old.__func__ is getattr(type(owner), name, None):
            old = _ABSENT
        setattr(owner, name, value)
        self._replaced.append((owner, name, old))

    def before(self, owner: Any, name: str, observer: Callable[..., None]) -> None:
        """Call `observer` before each call of a method, with the arguments that it names."""
        observe = self._observe(owner, name, observer)
        method = getattr(owner, name)

        @wraps(method)
        def observed(*args: Any, **kwargs: Any) -> Any:
            observe(args, kwargs)
            return method(*args, **kwargs)

        self.replace(owner, name, observed)

    def after(self, owner: Any, name: str, observer: Callable[..., None]) -> None:
        """As `before`, but when the call is over, even if it has raised."""
        observe = self._observe(owner, name, observer)
        method = getattr(owner, name)

        @wraps(method)
        def observed(*args: Any, **kwargs: Any) -> Any:
            try:
                return method(*args, **kwargs)
            finally:
                observe(args, kwargs)

        self.replace(owner, name, observed)

    def remove(self) -> None:
        """Leave every object as it was found."""
        while self._replaced:
            owner, name, old = self._replaced.pop()
            if old is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, old)

    def _observe(self, owner: Any, name: str, observer: Callable[..., None]) -> Callable[..., None]:
        read = argument_reader(owner, name, *inspect.signature(observer).parameters)
        fallback = self.fallback

        def observe(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
            try:
                observer(*read(args, kwargs))
            except Exception:
                fallback.take()

        return observe


def _picker(*names: str) -> Callable[[Mapping[str, Any]], tuple[Any, ...]]:
    if len(names) > 1:
        return itemgetter(*names)
    return lambda given: tuple(given[name] for name in names)


def _full_name(owner: Any, name: str) -> str:
    kind = owner if isinstance(owner, type) else type(owner)
    return f"{kind.__name__}.{name}"
