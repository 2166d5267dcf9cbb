"""The payloads that the real scheduler publishes for a trace, for the benchmarks downstream."""

import logging
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tests.harness.engine import Engine
from tests.harness.groups import full

from .workloads import Work, mooncake

CONCURRENCY = 32
SHAPE: dict[str, Any] = dict(budget=8192, max_len=262_144, seqs=CONCURRENCY)


def payloads(trace: Path, requests: int, blocks: int) -> list[bytes]:
    logging.disable(logging.WARNING)
    work, sent = mooncake(trace, requests), []
    with Engine([full(16)], blocks=blocks, **SHAPE) as engine:
        while top_up(engine, work):
            engine.advance()
            sent += engine.receive()
    return sent


def request_id() -> str:
    """A new id in the form that vLLM's server gives a chat request."""
    return f"chatcmpl-{uuid.uuid4().hex}-0123abcd"


def top_up(engine: Engine, work: Iterator[Work]) -> bool:
    """Add requests until the batch is full. False once all are served."""
    while len(engine.scheduler.requests) < CONCURRENCY and (job := next(work, None)):
        engine.add(job[0], outputs=job[1], name=request_id())
    return bool(engine.busy)
