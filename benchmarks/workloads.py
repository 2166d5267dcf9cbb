"""Requests for the benchmarks, as (prompt tokens, number of output tokens)."""

import json
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np

Work = tuple[list[int], int]

VOCABULARY = 150_000
BLOCK_SIZES = (64, 16)  # the defaults of vLLM 0.36 and of vLLM 0.32
TRACE_CACHE_TOKENS = 640_000
DECODE_CACHE_TOKENS = 64_000
_TOKENS_PER_ID = 512
_TAIL_SEEDS = 1 << 40


def _tokens(seed: int, count: int) -> list[int]:
    return np.random.default_rng(seed).integers(VOCABULARY, size=count).tolist()


def mooncake(path: Path, count: int) -> Iterator[Work]:
    """The trace's first requests. Each hash id becomes its own 512 random tokens."""
    with path.open() as lines:
        for row in map(json.loads, islice(filter(str.strip, lines), count)):
            prompt = [token for seed in row["hash_ids"] for token in _tokens(seed, _TOKENS_PER_ID)]
            yield prompt[: row["input_length"]], max(1, row["output_length"])


def weka(path: Path) -> Iterator[Work]:
    """A coding agent's session. Each hash id becomes its own tokens, and each tail new ones."""
    session = json.loads(path.read_text())
    size = session["block_size"]
    blocks: dict[int, list[int]] = {}
    for number, row in enumerate(session["requests"]):
        prompt = []
        for seed in row["hash_ids"]:
            prompt += blocks.get(seed) or blocks.setdefault(seed, _tokens(seed, size))
        prompt += _tokens(_TAIL_SEEDS + number, max(0, row["in"] - len(prompt)))
        yield prompt[: row["in"]], max(1, row["out"])


def decode_heavy(count: int) -> Iterator[Work]:
    """Short unrelated prompts with long answers of varied length."""
    return ((_tokens(seed, 40 + seed % 50), 800 + 7 * (seed % 59)) for seed in range(count))
