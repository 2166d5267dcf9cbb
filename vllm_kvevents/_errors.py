"""The error that commands report without a traceback, and the check for a missing extra."""

from importlib.util import find_spec


class UserError(Exception):
    """A problem that the user can fix. Commands print its message with no traceback."""


def require(module: str, *, extra: str) -> None:
    """Raise a `UserError` unless `module` is installed. `extra` is the extra that installs it."""
    if find_spec(module) is None:
        raise UserError(
            f"this needs {module}, which is not installed. Install this package with its "
            f"`{extra}` extra: pip install '.[{extra}]' in its folder"
        )
