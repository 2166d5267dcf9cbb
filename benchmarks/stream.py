"""Keeps a real scheduler's batch full of a workload's requests."""

import uuid
from collections.abc import Iterator
from typing import Any

from tests.harness.engine import Engine

from .workloads import Work

CONCURRENCY = 32
SHAPE: dict[str, Any] = dict(budget=8192, max_len=262_144, seqs=CONCURRENCY)


def request_id() -> str:
    """A new id in the form that vLLM's server gives a chat request."""
    return f"chatcmpl-{uuid.uuid4().hex}-0123abcd"


def top_up(engine: Engine, work: Iterator[Work]) -> bool:
    """Add requests until the batch is full. False once all are served."""
    while len(engine.scheduler.requests) < CONCURRENCY and (job := next(work, None)):
        engine.add(job[0], outputs=job[1], name=request_id())
    return bool(engine.busy)
