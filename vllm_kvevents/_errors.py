"""The error that commands report without a traceback."""


class UserError(Exception):
    """A problem that the user can mend. Commands print its message with no traceback."""
