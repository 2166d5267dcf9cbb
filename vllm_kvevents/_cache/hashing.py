"""vLLM's block hashes without vLLM, and the search for the scheme that an engine uses."""

import contextlib
import hashlib
import pickle
import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from operator import index
from typing import Any, Self

import cbor2

from ..schema import BlockHash, BlockStored

ALGORITHMS = ("sha256", "sha256_cbor", "xxhash", "xxhash_cbor")
DEFAULT_SEED = "vllm-none-hash"
_PICKLE_PROTOCOL = 5
_INT_HASH_BYTES = 8
# Blocks are hashed in batches, which start small because most lookups end early.
_FIRST_BATCH = 4
_LARGEST_BATCH = 64


@dataclass(frozen=True)
class HashScheme:
    """How an engine hashes its blocks.

    Attributes:
        block_size: the tokens that each hash adds to the one before. That is the engine's
            block size, or its `--prefix-match-unit` if it has one.
        algorithm: its `--prefix-caching-hash-algo`: "sha256", "sha256_cbor", "xxhash" or
            "xxhash_cbor".
        seed: its `PYTHONHASHSEED`, if that is set.
        lookahead: the tokens after a block that its hash covers, with speculative decoding.
        as_bytes: hashes are whole digests, as with `VLLM_KV_EVENTS_USE_INT_BLOCK_HASHES=0`.

    Raises:
        ValueError: a value is out of range.
    """

    block_size: int
    algorithm: str = "sha256"
    seed: str = DEFAULT_SEED
    lookahead: int = 0
    as_bytes: bool = False

    def __post_init__(self) -> None:
        if self.block_size < 1:
            raise ValueError(f"block_size cannot be {self.block_size}")
        if self.lookahead < 0:
            raise ValueError(f"lookahead cannot be {self.lookahead}")
        if self.algorithm not in ALGORITHMS:
            raise ValueError(f"algorithm is {self.algorithm!r}, not one of {', '.join(ALGORITHMS)}")
        if not isinstance(self.seed, str):
            raise ValueError(f"seed must be text, as PYTHONHASHSEED is, not {self.seed!r}")


def block_hashes(
    token_ids: Sequence[int],
    scheme: HashScheme,
    *,
    cache_salt: str | None = None,
    lora_name: str | None = None,
    lora_path: str | None = None,
) -> list[BlockHash]:
    """The hash of each full block of a text prompt, as an engine's events would give it.

    Example:
        hashes = block_hashes(token_ids, HashScheme(block_size=16))

    Args:
        token_ids: the prompt.
        scheme: how the engine hashes. `CacheMirror.scheme` learns that from its events.
        cache_salt: the request's salt.
        lora_name: the name of the request's LoRA adapter.
        lora_path: where the engine loaded that adapter from. The hashes cover it too.

    Raises:
        TypeError: the token ids are not integers.
        ValueError: only one of `lora_name` and `lora_path` is given.
        ImportError: the algorithm needs the `xxhash` package, which is not installed.
    """
    chain = HashChain(checked_tokens(token_ids), scheme, cache_salt, adapter(lora_name, lora_path))
    return chain.first(chain.length)


def checked_tokens(token_ids: Sequence[int]) -> Sequence[int]:
    """The token ids as plain integers. Those of numpy or torch would hash differently."""
    if hasattr(token_ids, "tolist"):
        token_ids = token_ids.tolist()
    try:
        if isinstance(token_ids, list | tuple | range) and type(sum(token_ids)) is int:
            return token_ids
        if not isinstance(token_ids, str | bytes):
            return list(map(index, token_ids))
    except TypeError:
        pass
    raise TypeError("token_ids must be one prompt's token ids, as a flat sequence of integers")


def adapter(name: str | None, path: str | None) -> tuple[str, str] | None:
    """An adapter's name and path, or None for the base model."""
    if name is None and path is None:
        return None
    if name is None or path is None:
        raise ValueError(
            "give both lora_name and lora_path. /v1/models lists an adapter's path as its root"
        )
    return name, path


def root_hash(algorithm: str, seed: str) -> int:
    """The parent of every first block, as an integer hash."""
    encode, digest = _steps(algorithm)
    return int.from_bytes(digest(encode(seed, _PICKLE_PROTOCOL)).digest()[-_INT_HASH_BYTES:])


class HashChain:
    """The hashes of one prompt, made only as far as they are asked for."""

    def __init__(
        self,
        tokens: Sequence[int],
        scheme: HashScheme,
        salt: str | None = None,
        lora: tuple[str, str] | None = None,
    ) -> None:
        self.num_tokens = len(tokens)
        self.unit = scheme.block_size
        self.length = max(0, len(tokens) - scheme.lookahead) // self.unit  # of the whole chain
        self._tokens = tokens
        self._scheme = scheme
        self._encode, self._digest = _steps(scheme.algorithm)
        self._parent = self._digest(self._encode(scheme.seed, _PICKLE_PROTOCOL)).digest()
        self._hashes: list[BlockHash] = []
        lora_keys = [("lora", *map(_fresh, lora))] if lora else []
        salt_keys = [("cache_salt", _fresh(salt))] if salt else []
        self._first_keys = tuple(lora_keys + salt_keys) or None
        self._keys = tuple(lora_keys) or None

    def at(self, num_tokens: int) -> BlockHash | None:
        """The hash of the prompt's first `num_tokens`, or None if it has no such hash."""
        count = num_tokens // self.unit
        if count > self.length:
            return None
        self._extend(count)
        return self._hashes[count - 1]

    def in_batches(self, start: int, limit: int, size: int) -> Iterator[list[BlockHash]]:
        """The hashes of the entries of `size` tokens that lie between `start` and `limit`."""
        stride = size // self.unit
        done = start // self.unit
        last = min(limit // self.unit, self.length)
        batch = _FIRST_BATCH
        while done < last:
            end = min(done + batch * stride, last)
            self._extend(end)
            yield self._hashes[done + stride - 1 : end : stride]
            done = end
            batch = min(2 * batch, _LARGEST_BATCH)

    def first(self, count: int) -> list[BlockHash]:
        """The first `count` hashes."""
        self._extend(count)
        return self._hashes[:count]

    def _extend(self, count: int) -> None:
        done = len(self._hashes)
        if count <= done:
            return
        stretch = iter(self._tokens[done * self.unit : count * self.unit])
        blocks = zip(*[stretch] * self.unit, strict=True)  # tuples of `unit` tokens
        encode = self._encode
        digest = self._digest
        parent = self._parent
        digests = []
        for block, keys in zip(blocks, self._extra_keys(done, count), strict=True):
            parent = digest(encode((parent, block, keys), _PICKLE_PROTOCOL)).digest()
            digests.append(parent)
        self._parent = parent
        if self._scheme.as_bytes:
            self._hashes += digests
        else:
            skipped = len(parent) - _INT_HASH_BYTES
            self._hashes += struct.unpack(">" + f"{skipped}xQ" * len(digests), b"".join(digests))

    def _extra_keys(self, start: int, end: int) -> list[Any]:
        keys: list[Any] = [self._keys] * (end - start)
        if start == 0:
            keys[0] = self._first_keys
        lookahead = self._scheme.lookahead
        if lookahead:
            block_ends = range((start + 1) * self.unit, end * self.unit + 1, self.unit)
            for position, block_end in enumerate(block_ends):
                keys[position] = (keys[position], *self._tokens[block_end : block_end + lookahead])
        return keys


def _steps(algorithm: str) -> tuple[Callable[[Any, int], bytes], Callable[[bytes], Any]]:
    """How a value becomes bytes, and how those become a hash object."""
    encode = _canonical_cbor if algorithm.endswith("_cbor") else pickle.dumps
    if algorithm.startswith("sha256"):
        return encode, hashlib.sha256
    try:
        return encode, import_module("xxhash").xxh3_128
    except ImportError:
        raise ImportError(f"{algorithm} needs the xxhash package: pip install xxhash") from None


def _canonical_cbor(value: Any, pickle_protocol: int) -> bytes:
    """Takes the arguments of `pickle.dumps`, so that the usual algorithm needs no wrapper."""
    return cbor2.dumps(value, canonical=True)


def _fresh(text: str) -> str:
    """A copy. Pickle shortens an object that it meets twice, and a server's strings are apart."""
    return (text + " ")[:-1]


# No event gives PYTHONHASHSEED away, but guides and images set it to one of these.
_USUAL_SEEDS = (DEFAULT_SEED, "0", "42", "1", "123", "1234")


@dataclass(frozen=True)
class FirstBlock:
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
    sample: FirstBlock,
    units: Sequence[int],
    stated: HashScheme | None,
    lora: tuple[str, str] | None,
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
