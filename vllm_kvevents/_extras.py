"""Checks for optional dependencies."""

from importlib.util import find_spec

from ._errors import UserError


def require(module: str, *, extra: str) -> None:
    """Raise a `UserError` unless `module` is installed. `extra` is the extra that has it."""
    if find_spec(module) is None:
        raise UserError(
            f"this needs {module}, which is not installed. Install this package with its "
            f"`{extra}` extra: pip install '.[{extra}]' in its folder"
        )
