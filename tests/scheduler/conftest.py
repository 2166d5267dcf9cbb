import contextlib
import logging

import pytest
from vllm import envs

from tests.harness.engine import Engine


@pytest.fixture
def start():
    """Starts engines, and shuts them down after the test."""
    with contextlib.ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(Engine(*args, **options))


@pytest.fixture
def log(caplog):
    """The lines that the labelling logs. vLLM's logger does not pass them on to the root."""
    logger = logging.getLogger("vllm.kvevents")
    caplog.set_level(logging.INFO, logger.name)
    lines = []
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(f"{record.levelname} {record.getMessage()}")
    logger.addHandler(handler)
    yield lines
    logger.removeHandler(handler)


@pytest.fixture
def byte_hashes():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_KV_EVENTS_USE_INT_BLOCK_HASHES", "0")
        envs.disable_envs_cache()
        yield
    envs.enable_envs_cache()
