"""Digests of the tokens inside blocks, which show whether a prompt has an earlier prompt's tail.

A prompt's tail is the part after its last full block. A Mamba hybrid with `--prefix-match-unit`
caches each tail, rounded down to that unit. No hash of a full block shows who shares a tail.

An engine without the flag sends the digests, as each admission's `unit_hashes`. An engine with the
flag stores its tails, so the digests are made here from the tokens of its stores.
"""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

from .._cache.copies import GPU
from ..schema import BlockHash, BlockStored, KVEventBatch
from .bounded import Latest, clip
from .engine import Engine
from .request import Request


class TailDigests(NamedTuple):
    """What is kept of one request's tokens. A digest covers the prompt from its start.

    Attributes:
        fork_tokens: the start of the first block that no earlier request had.
        after_fork: a digest for each unit from there on, as far as the prompt's tokens were seen.
        tail: the digest at the end of the request's own tail. None if its tokens were not seen.
    """

    fork_tokens: int = 0
    after_fork: Sequence[int] = ()
    tail: int | None = None


def match_unit(engine: Engine) -> int:
    """The engine's `--prefix-match-unit`, or else one that it could take. 0 if there is none."""
    layout, size = engine.layout, engine.block_size
    if layout is None:
        return 0
    unit = layout.hit_unit if _caches_tails(engine) else layout.finer_hit_unit
    return unit if unit < size else 0


def could_cache_tails(engine: Engine) -> bool:
    """Whether the engine could take `--prefix-match-unit`, and has none."""
    return match_unit(engine) > 0 and not _caches_tails(engine)


def _caches_tails(engine: Engine) -> bool:
    return engine.layout is not None and engine.layout.hit_unit < engine.block_size


def tail_end(request: Request, unit: int) -> int:
    """The position at which the engine caches the request's tail."""
    return max(0, request.prompt_tokens - 1) // unit * unit


class TailReader:
    """Gives the digests of each finished request. It keeps no tokens."""

    def __init__(self) -> None:
        # By engine and request id: the digests of each stored block, by the block's parent.
        self._blocks: Latest[tuple[Engine, str], dict[BlockHash | None, list[int]]] = Latest()

    def add(self, engine: Engine, batch: KVEventBatch) -> None:
        """Take a batch, before any request that the batch finishes is taken."""
        if not _caches_tails(engine):
            return
        unit = match_unit(engine)
        for event in batch.events:
            if isinstance(event, BlockStored) and event.request_id and event.origin != "REUSED":
                is_counted = (event.medium or GPU, event.group_idx or 0) == engine.counted
                if is_counted and event.token_ids and event.block_size > 0:
                    self._add_store(self._blocks_of(engine, event.request_id), event, unit)

    def take(self, request: Request) -> TailDigests | None:
        """The digests of a finished request, if the input has any."""
        engine = request.engine
        if engine is None or not (unit := match_unit(engine)):
            return None
        blocks = self._blocks.pop((engine, request.request_id), None)
        return _from_stores(request, blocks, unit) if blocks else _from_admission(request, unit)

    def _blocks_of(self, engine: Engine, request_id: str) -> dict[BlockHash | None, list[int]]:
        key = (engine, clip(request_id))
        blocks = self._blocks.get(key, {})
        self._blocks.put(key, blocks)
        return blocks

    def _add_store(
        self, blocks: dict[BlockHash | None, list[int]], store: BlockStored, unit: int
    ) -> None:
        size = store.block_size
        parents = [store.parent_block_hash, *store.block_hashes[:-1]]
        all_keys = store.extra_keys or [None] * len(parents)
        for number, (parent, keys) in enumerate(zip(parents, all_keys, strict=False)):
            tokens = store.token_ids[number * size : (number + 1) * size]
            if len(tokens) // unit > len(blocks.get(parent, ())):
                blocks[parent] = _digests(parent, repr(keys or None), tokens, unit)


def _from_admission(request: Request, unit: int) -> TailDigests | None:
    admission, size = request.admission, request.block_size
    if admission is None or admission.unit != unit or not size:
        return None
    start = (admission.prompt_tokens // unit - len(admission.unit_hashes)) * unit
    if start < 0 or start % size:
        return None
    end = tail_end(request, unit)
    digests = admission.unit_hashes[: max(0, end - start) // unit]
    fork_tokens = max(start, request.known_tokens - request.known_tokens % size)
    after_fork = array("Q", digests[(fork_tokens - start) // unit :])
    return TailDigests(fork_tokens, after_fork, digests[-1] if digests and end % size else None)


def _from_stores(
    request: Request, blocks: dict[BlockHash | None, list[int]], unit: int
) -> TailDigests:
    size = request.block_size
    fork_tokens = request.known_tokens - request.known_tokens % size
    after_fork = array("q")
    for depth in range(fork_tokens // size, len(request.chain) + 1):
        digests = blocks.get(request.chain.at(depth), [])
        after_fork.extend(digests)
        if len(digests) * unit < size:
            break
    end = tail_end(request, unit)
    del after_fork[max(0, end - fork_tokens) // unit :]
    # A tail can also lie in a block that an earlier request had in full.
    units = end % size // unit
    in_tail = blocks.get(request.chain.at(end // size), [])
    tail = in_tail[units - 1] if 0 < units <= len(in_tail) else None
    return TailDigests(fork_tokens, after_fork, tail)


def _digests(parent: BlockHash | None, keys: str, tokens: list[int], unit: int) -> list[int]:
    """`keys` stands for the adapter, the salt and the images, which vLLM hashes too."""
    digest = hash((parent, keys))
    digests = []
    for end in range(unit, len(tokens) + 1, unit):
        digest = hash((digest, *tokens[end - unit : end]))
        digests.append(digest)
    return digests
