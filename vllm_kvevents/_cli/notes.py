import sys

from .._text import printable


def note(text: str) -> None:
    """Tell the user something, apart from a command's own output."""
    print(printable(text), file=sys.stderr, flush=True)
