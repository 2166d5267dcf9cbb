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
        block_size: the tokens that each hash adds to the hash before it. This is the engine's
            block size, or the engine's `--prefix-match-unit` if that is set.
        algorithm: the engine's `--prefix-caching-hash-algo`: "sha256", "sha256_cbor", "xxhash"
            or "xxhash_cbor".
        seed: the engine's `PYTHONHASHSEED`, if that is set.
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
    tokens = checked_tokens(token_ids)
    chain = HashChain(tokens, scheme, cache_salt, adapter(lora_name, lora_path))
    return chain.first(chain.length)


def checked_tokens(token_ids: Sequence[int]) -> Sequence[int]:
    """The token ids as plain integers. numpy's and torch's integers would hash differently."""
    if hasattr(token_ids, "tolist"):
        token_ids = token_ids.tolist()
    try:
        # The sum is a quick test of every item: it is a plain `int` only if all the items are.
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
    root = digest(encode(seed, _PICKLE_PROTOCOL)).digest()
    return int.from_bytes(root[-_INT_HASH_BYTES:])


class HashChain:
    """The hashes of one prompt, computed only as far as they are asked for.

    Attributes:
        num_tokens: the length of the prompt.
        unit: the tokens that each hash adds to the hash before it.
        length: the number of hashes in the whole chain, computed or not.
    """

    def __init__(
        self,
        tokens: Sequence[int],
        scheme: HashScheme,
        salt: str | None = None,
        lora: tuple[str, str] | None = None,
    ) -> None:
        self.num_tokens = len(tokens)
        self.unit = scheme.block_size
        self.length = max(0, len(tokens) - scheme.lookahead) // self.unit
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
        """The hash of the prompt's first `num_tokens`, or None if the chain is too short."""
        count = num_tokens // self.unit
        if count > self.length:
            return None
        self._extend(count)
        return self._hashes[count - 1]

    def in_batches(self, start: int, limit: int, size: int) -> Iterator[list[BlockHash]]:
        """Yield the hashes of the blocks of `size` tokens that lie between `start` and `limit`."""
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
        """Compute hashes until there are at least `count`."""
        done = len(self._hashes)
        if count <= done:
            return
        tokens = iter(self._tokens[done * self.unit : count * self.unit])
        blocks = zip(*[tokens] * self.unit, strict=True)  # tuples of `unit` tokens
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
            # The integer hash is a digest's last 8 bytes. One call converts all the digests.
            digest_format = f"{len(parent) - _INT_HASH_BYTES}xQ"
            self._hashes += struct.unpack(">" + digest_format * len(digests), b"".join(digests))

    def _extra_keys(self, start: int, end: int) -> list[Any]:
        """For each of the blocks `start` to `end`, what its hash covers besides its tokens."""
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
    """The algorithm's two functions: from a value to bytes, and from bytes to a hash object."""
    encode = _canonical_cbor if algorithm.endswith("_cbor") else pickle.dumps
    if algorithm.startswith("sha256"):
        return encode, hashlib.sha256
    try:
        return encode, import_module("xxhash").xxh3_128
    except ImportError:
        raise ImportError(f"{algorithm} needs the xxhash package: pip install xxhash") from None


def _canonical_cbor(value: Any, pickle_protocol: int) -> bytes:
    """Encode as CBOR. The signature is that of `pickle.dumps`, so that pickle needs no wrapper."""
    return cbor2.dumps(value, canonical=True)


def _fresh(text: str) -> str:
    """An equal string that is a new object.

    Pickle writes a back reference for an object that it meets twice, which changes the hash. In
    a server, the salt and the adapter's name and path are always separate objects.
    """
    return (text + " ")[:-1]


# The search for an engine's scheme.

# No event reveals PYTHONHASHSEED, but guides and container images set it to one of these values.
_USUAL_SEEDS = (DEFAULT_SEED, "0", "42", "1", "123", "1234")


@dataclass(frozen=True)
class FirstBlock:
    """The first block of a text prompt, and the hash that the engine gave it."""

    block_hash: BlockHash
    block_size: int
    tokens: Sequence[int] = field(repr=False)  # the block's tokens, and then its lookahead
    salt: str | None = field(repr=False)

    @classmethod
    def of(cls, event: BlockStored) -> Self | None:
        """The first block of a store that starts a prompt. None if it lacks tokens or has media."""
        size = event.block_size
        if not event.token_ids or len(event.token_ids) != size * len(event.block_hashes):
            return None
        keys: tuple[Any, ...] = ()
        if event.extra_keys:
            keys = event.extra_keys[0] or ()
        if event.lora_name is not None:
            keys = keys[1:]  # the first key names the adapter
        # A text prompt has at most one key left, its salt. Any other key stands for media.
        if len(keys) > 1 or not all(isinstance(key, str) for key in keys):
            return None
        lookahead = event.lookahead_token_ids[0] if event.lookahead_token_ids else []
        salt = keys[0] if keys else None
        return cls(event.block_hashes[0], size, event.token_ids[:size] + lookahead, salt)

    @property
    def lookahead(self) -> int:
        """The number of tokens after the block that the block's hash covers."""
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
    """The first scheme that reproduces the sample's hash. `units` are the block sizes to try."""
    as_bytes = isinstance(sample.block_hash, bytes)
    for algorithm, seed in _candidates(stated):
        for unit in units:
            scheme = HashScheme(unit, algorithm, seed, sample.lookahead, as_bytes)
            if sample.fits(scheme, lora):
                return scheme
    return None


def algorithm_and_seed(root: int, stated: HashScheme | None) -> tuple[str, str] | None:
    """The algorithm and the seed that give an engine's root hash, or None if none does."""
    for algorithm, seed in _candidates(stated):
        if root_hash(algorithm, seed) == root:
            return algorithm, seed
    return None


def _candidates(stated: HashScheme | None) -> Iterator[tuple[str, str]]:
    """Yield each installed algorithm with each likely seed. The stated seed comes first."""
    usable = []
    for algorithm in ALGORITHMS:
        with contextlib.suppress(ImportError):
            root_hash(algorithm, DEFAULT_SEED)
            usable.append(algorithm)
    seeds = (stated.seed, *_USUAL_SEEDS) if stated else _USUAL_SEEDS
    for seed in seeds:
        for algorithm in usable:
            yield algorithm, seed
