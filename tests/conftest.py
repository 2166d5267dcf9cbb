import contextlib
import os
import signal
import sys

import pytest

# vLLM caches what it knows of a model, and each release would overwrite what another has found.
os.environ.setdefault("VLLM_CACHE_ROOT", os.path.join(sys.prefix, "vllm-cache"))
os.environ["KVEVENTS_RECORDING_KEY"] = "the key of all tests"  # so none is made in a home folder


@pytest.fixture
def use():
    """Enters a context manager until the end of the test."""
    with contextlib.ExitStack() as stack:
        yield stack.enter_context


@pytest.fixture
def cli(capsys):
    from tests.plain.made_up import Commands

    handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGHUP)}
    yield Commands(capsys)
    for number, handler in handlers.items():  # `main` replaces them
        signal.signal(number, handler)
