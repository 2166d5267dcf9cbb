import contextlib

import pytest


@pytest.fixture
def use():
    """Enters a context manager until the end of the test."""
    with contextlib.ExitStack() as stack:
        yield stack.enter_context
