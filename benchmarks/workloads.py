"""Requests for the benchmarks, as (prompt tokens, number of output tokens)."""

import json
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np

Work = tuple[list[int], int]

VOCABULARY = 150_000
_TOKENS_PER_ID = 512


def _tokens(seed: int, count: int) -> list[int]:
    return np.random.default_rng(seed).integers(VOCABULARY, size=count).tolist()


def mooncake(path: Path, count: int) -> Iterator[Work]:
    """The trace's first requests. Each hash id becomes its own 512 random tokens."""
    with path.open() as lines:
        for row in map(json.loads, islice(filter(str.strip, lines), count)):
            prompt = [token for seed in row["hash_ids"] for token in _tokens(seed, _TOKENS_PER_ID)]
            yield prompt[: row["input_length"]], max(1, row["output_length"])


def decode_heavy(count: int) -> Iterator[Work]:
    """Short unrelated prompts with long answers of varied length."""
    return ((_tokens(seed, 40 + seed % 50), 800 + 7 * (seed % 59)) for seed in range(count))
