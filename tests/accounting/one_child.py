"""One child for all plans of a test run, since each takes seconds to import vLLM."""

import atexit
import contextlib
import functools
from unittest import mock

from vllm_kvevents import analysis
from vllm_kvevents._sandbox.replay.process import SchedulerProcess


@functools.cache
def _child():
    child = SchedulerProcess()
    atexit.register(child.__exit__)
    return child


def using(schedulers=None):
    """While this is entered, `plan` uses these schedulers, or else that child."""
    kept = contextlib.nullcontext(schedulers or _child())
    return mock.patch.object(analysis, "SchedulerProcess", lambda: kept)


def plan(*args, **kwargs):
    with using():
        return analysis.plan(*args, **kwargs)
