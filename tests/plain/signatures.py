"""Checks that a callable still takes every call that its released form took."""

from inspect import Parameter, signature

_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def assert_compatible(current, released):
    """`released` is a lambda with the released arguments. Optional arguments may be added."""
    now = signature(current).parameters
    then = signature(released).parameters
    for position, (name, old) in enumerate(then.items()):
        assert name in now, f"the argument `{name}` is gone"
        assert now[name].kind == old.kind, f"`{name}` is no longer {old.kind.description}"
        if old.kind == Parameter.POSITIONAL_OR_KEYWORD:
            assert list(now).index(name) == position, f"the argument `{name}` has moved"
        if old.default is not Parameter.empty:
            assert now[name].default == old.default, f"the default of `{name}` has changed"
    for name, new in now.items():
        if name not in then and new.kind not in _VARIADIC:
            assert new.default is not Parameter.empty, f"the new argument `{name}` is required"
