"""Messages for the user on standard error."""

import sys

from .._text import printable


def note(text: str) -> None:
    """Print `text` on standard error with control characters escaped, as it may be untrusted."""
    print(printable(text), file=sys.stderr, flush=True)
