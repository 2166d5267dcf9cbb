"""Watches calls to vLLM's methods, whatever arguments a release gives them.

A call is passed on exactly as it came, and an observer reads only the arguments that it names.
Setting a hook up is also the check that this vLLM has that method and those arguments.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from operator import itemgetter
from typing import Any

# Takes a call's `args` and `kwargs`, and gives the values of some of its arguments.
ArgumentReader = Callable[[tuple[Any, ...], Mapping[str, Any]], tuple[Any, ...]]

_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
_EMPTY = inspect.Parameter.empty
_ABSENT = object()

_Parameters = Mapping[str, inspect.Parameter]


class MismatchError(Exception):
    """This vLLM lacks something that the plugin uses."""


def require(owner: Any, *names: str) -> None:
    """Raise a `MismatchError` unless `owner` has each of these attributes."""
    for name in names:
        if not hasattr(owner, name):
            raise MismatchError(f"this vLLM has no {_full_name(owner, name)}")


def argument_reader(owner: Any, name: str, *wanted: str, **optional: Any) -> ArgumentReader:
    """Make a function that picks arguments out of a call to one of vLLM's methods.

    A subclass or a decorator may wrap the method in any signature. vLLM still makes its calls for
    its own signature, so that signature gives each argument's position and default.

    Args:
        owner: the object that has the method.
        name: the method's name.
        wanted: arguments that the method must take, in vLLM's order.
        optional: further arguments, each with its value where vLLM's signature gives none.

    Raises:
        MismatchError: the method or a wanted argument is missing.
    """
    require(owner, name)
    definitions = _definitions(owner, name)
    original = next((found for found in definitions if set(wanted) <= found.keys()), None)
    if original is not None:
        order = _positional_names(original)
        given = {key: parameter.default for key, parameter in original.items()}
        defaults = optional | {key: value for key, value in given.items() if value is not _EMPTY}
    elif any(parameter.kind in _VARIADIC for parameter in definitions[0].values()):
        # Another plugin has replaced vLLM's method with a wrapper that hides the signature.
        order = [*wanted, *optional]
        defaults = optional
    else:
        missing = next(argument for argument in wanted if argument not in definitions[0])
        raise MismatchError(f"this vLLM's {_full_name(owner, name)} takes no `{missing}`")
    vllm_names = _renamed_parameters(definitions, order)
    pick = _picker(*wanted, *optional)

    def read(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[Any, ...]:
        if not args:
            try:
                return pick(kwargs)  # vLLM's call for each new block names every argument
            except KeyError:
                pass
        arguments = defaults.copy()
        arguments.update(zip(order, args, strict=False))
        for new_name, vllm_name in vllm_names.items():
            if new_name in kwargs:
                arguments[vllm_name] = kwargs[new_name]
        arguments.update(kwargs)
        return pick(arguments)

    return read


class Hooks:
    """Changes to the objects of one scheduler, which `remove` takes back.

    Args:
        on_fault: is called while an observer's exception is being handled.
    """

    def __init__(self, on_fault: Callable[[], None]) -> None:
        self.on_fault = on_fault
        self._replaced: list[tuple[Any, str, Any]] = []

    def replace(self, owner: Any, name: str, value: Any) -> None:
        """Set an attribute that `owner` already has."""
        require(owner, name)
        old = getattr(owner, name)
        # A method that comes from the class is restored by deleting the replacement. Do not look
        # in `vars(owner)` for it: that call slows all later access to `owner`'s attributes.
        if inspect.ismethod(old) and old.__func__ is getattr(type(owner), name, None):
            old = _ABSENT
        setattr(owner, name, value)
        self._replaced.append((owner, name, old))

    def before(self, owner: Any, name: str, observer: Callable[..., None]) -> None:
        """Call `observer` before each call of a method, with the arguments in its signature."""
        observe = self._observe(owner, name, observer)
        method = getattr(owner, name)

        @wraps(method)
        def observed(*args: Any, **kwargs: Any) -> Any:
            observe(args, kwargs)
            return method(*args, **kwargs)

        self.replace(owner, name, observed)

    def after(self, owner: Any, name: str, observer: Callable[..., None]) -> None:
        """Like `before`, but call `observer` after the method, even if the method has raised."""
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
        """Restore every attribute that was replaced."""
        while self._replaced:
            owner, name, old = self._replaced.pop()
            if old is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, old)

    def _observe(self, owner: Any, name: str, observer: Callable[..., None]) -> Callable[..., None]:
        parameters = inspect.signature(observer).parameters
        defaults = {key: parameter.default for key, parameter in parameters.items()}
        wanted = [key for key, default in defaults.items() if default is _EMPTY]
        optional = {key: default for key, default in defaults.items() if default is not _EMPTY}
        read = argument_reader(owner, name, *wanted, **optional)

        def observe(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
            try:
                observer(*read(args, kwargs))
            except Exception:
                self.on_fault()

        return observe


def _definitions(owner: Any, name: str) -> list[_Parameters]:
    """The parameters of each definition of a method, from the base class's to the last override."""
    kind = type(owner)
    classes = [base for base in reversed(kind.__mro__) if name in vars(base)]
    methods = [vars(base)[name].__get__(owner, kind) for base in classes]
    return [inspect.signature(method).parameters for method in (*methods, getattr(owner, name))]


def _positional_names(parameters: _Parameters) -> list[str]:
    return [name for name, parameter in parameters.items() if parameter.kind in _POSITIONAL]


def _renamed_parameters(definitions: Sequence[_Parameters], order: list[str]) -> dict[str, str]:
    """Map each parameter that an override has renamed to vLLM's name for that position."""
    vllm_names = {}
    for parameters in definitions:
        for new_name, vllm_name in zip(_positional_names(parameters), order, strict=False):
            if new_name not in order and vllm_name not in parameters:
                vllm_names[new_name] = vllm_name
    return vllm_names


def _picker(*names: str) -> Callable[[Mapping[str, Any]], tuple[Any, ...]]:
    if len(names) > 1:
        return itemgetter(*names)
    return lambda given: tuple(given[name] for name in names)


def _full_name(owner: Any, name: str) -> str:
    """`Class.name`, with the base class that defines the attribute if there is one."""
    definers = (kind for kind in reversed(type(owner).__mro__) if name in vars(kind))
    return f"{next(definers, type(owner)).__name__}.{name}"
