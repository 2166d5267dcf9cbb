"""Finds the hash scheme that reproduces what an engine has sent."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Self

from ..schema import BlockHash, BlockStored
from .hashing import ALGORITHMS, DEFAULT_SEED, HashChain, HashScheme, root_hash

# No event gives PYTHONHASHSEED away, but guides and images set it to one of these.
_USUAL_SEEDS = (DEFAULT_SEED, "0", "42", "1", "123", "1234")


@dataclass(frozen=True)
class Sample:
    """The first block of a text prompt, and the hash that the engine gave it."""

    block_hash: BlockHash
    block_size: int
    tokens: Sequence[int] = field(repr=False)  # the block's, and then its lookahead
    salt: str | None = field(repr=False)

    @classmethod
    def of(cls, event: BlockStored) -> Self | None:
        """The sample in a store that starts a prompt, if it has one."""
        size = event.block_size
        if not event.token_ids or len(event.token_ids) != size * len(event.block_hashes):
            return None
        keys = (event.extra_keys[0] if event.extra_keys else None) or ()
        if event.lora_name is not None:
            keys = keys[1:]
        if len(keys) > 1 or not all(isinstance(key, str) for key in keys):  # it has media
            return None
        lookahead = event.lookahead_token_ids[0] if event.lookahead_token_ids else []
        salt = keys[0] if keys else None
        return cls(event.block_hashes[0], size, event.token_ids[:size] + lookahead, salt)

    @property
    def lookahead(self) -> int:
        """The tokens after the block that its hash covers."""
        return len(self.tokens) - self.block_size

    def fits(self, scheme: HashScheme, lora: tuple[str, str] | None = None) -> bool:
        """Whether the scheme gives the engine's hash."""
        chain = HashChain(self.tokens, scheme, self.salt, lora)
        return self.block_size % chain.unit == 0 and chain.at(self.block_size) == self.block_hash


def scheme_of_sample(
    sample: Sample, units: Sequence[int], stated: HashScheme | None, lora: tuple[str, str] | None
) -> HashScheme | None:
    """The first scheme with one of these block sizes that fits the sample."""
    as_bytes = isinstance(sample.block_hash, bytes)
    for algorithm, seed in _candidates(stated):
        for unit in units:
            scheme = HashScheme(unit, algorithm, seed, sample.lookahead, as_bytes)
            if sample.fits(scheme, lora):
                return scheme
    return None


def algorithm_and_seed(root: int, stated: HashScheme | None) -> tuple[str, str] | None:
    """Those that give an engine's root hash."""
    return next((each for each in _candidates(stated) if root_hash(*each) == root), None)


def _candidates(stated: HashScheme | None) -> Iterator[tuple[str, str]]:
    usable = []
    for algorithm in ALGORITHMS:
        with contextlib.suppress(ImportError):
            root_hash(algorithm, DEFAULT_SEED)
            usable.append(algorithm)
    for seed in [stated.seed, *_USUAL_SEEDS] if stated else _USUAL_SEEDS:
        for algorithm in usable:
            yield algorithm, seed
