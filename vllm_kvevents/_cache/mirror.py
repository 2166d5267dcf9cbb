"""The public view of a fleet's caches, and the hit that each engine would give a prompt."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from ..schema import BlockHash
from ..updates import Batch, Gap, Snapshot, StreamId, Trouble, Update
from .engine_facts import EngineFacts, EngineModel
from .fleet import FleetCaches, each_engine
from .hashing import HashChain, HashScheme, adapter, checked_tokens
from .health import Health
from .hit_rules import PredictedHit, Prediction
from .layout import CacheGroup
from .stream_cache import DEFAULT_MAX_BLOCKS, DEFAULT_MAX_UNREMOVED_TOKENS, StreamCache

_MEDIA = "the hashes of images, audio and prompt embeddings cannot be made from token ids"
_INCOMPLETE = "events were lost or predate the mirror, so it may hold more than the mirror knows"
_NOT_YET = "nothing is known of its cache yet"


class Match(NamedTuple):
    """What one engine would do with a prompt that came now.

    Attributes:
        tokens: the prompt's tokens that the engine would not compute, local hits and loads
            together. None if the mirror cannot tell.
        by_medium: how many of those tokens come from each medium, such as {"GPU": 32, "CPU": 64}.
            If `tokens` is None, this is the part of the hit that is certain.
        health: the stream's health. For a stale stream, the answer is as of its last batch.
        reason: why `tokens` is None.
    """

    tokens: int | None
    by_medium: Mapping[str, int]
    health: Health
    reason: str | None = None


class _MatchQuery(NamedTuple):
    """The parts of a request that its block hashes depend on."""

    tokens: Sequence[int]
    salt: str | None
    lora: tuple[str, str] | None
    has_media: bool


def _match_all(
    fleet: FleetCaches, facts: Mapping[StreamId, EngineFacts], prompt: _MatchQuery
) -> dict[StreamId, Match]:
    """Each stream's match for a prompt.

    Engines with the same model are asked together, and each scheme hashes the prompt once.
    """
    bits = fleet.bits
    # The set of engines for each model. A string in place of a model says why there is none.
    engines_by_model: defaultdict[EngineModel | str, int] = defaultdict(int)
    for stream, bit in bits.items():
        model = _MEDIA if prompt.has_media else facts[stream].model(prompt.lora)
        engines_by_model[model] |= bit

    exact = Health.EXACT
    not_exact = 0
    for stream, cache in fleet.caches.items():
        if cache.health is not exact:
            not_exact |= bits[stream]

    matches: dict[int, Match] = {}
    for hit, engines in _hits(fleet, engines_by_model, prompt):
        certain = _by_medium(hit)
        usual = Match(sum(certain.values()), certain, exact)
        for bit in each_engine(engines):
            if hit.doubt is None and not bit & not_exact:
                matches[bit] = usual
            else:
                matches[bit] = _qualified(usual, hit, fleet.cache_of(bit))
    return {stream: matches[bit] for stream, bit in bits.items()}


def _hits(
    fleet: FleetCaches, engines_by_model: Mapping[EngineModel | str, int], prompt: _MatchQuery
) -> Iterator[tuple[PredictedHit, int]]:
    """Yield each distinct hit, with the set of engines that would give it."""
    chains: dict[HashScheme, HashChain] = {}
    for model, engines in engines_by_model.items():
        if isinstance(model, str):
            yield PredictedHit((), (), model), engines
            continue
        if model.scheme not in chains:
            chains[model.scheme] = HashChain(prompt.tokens, model.scheme, prompt.salt, prompt.lora)
        yield from _predict(fleet, model, chains[model.scheme], engines)


def _predict(
    fleet: FleetCaches, model: EngineModel, chain: HashChain, engines: int
) -> Iterator[tuple[PredictedHit, int]]:
    """Yield as `_hits` does, for the engines of one model.

    The first layout gives the shortest hits. Where another layout differs, the hit is in doubt.
    """
    first, *others = (
        Prediction(chain, layout, model.offload_tiers, fleet.holders_in)
        for layout in model.guesses.layouts
    )
    for hit, hitting in first.hits(engines):
        agreeing = hitting
        for other in others:
            if agreeing:
                other_hits = other.hits(agreeing)
                agreeing = sum(subset for other_hit, subset in other_hits if other_hit == hit)
        yield hit, agreeing
        if agreeing != hitting:
            doubt = hit.doubt or model.guesses.doubt
            yield hit._replace(loaded=(), doubt=doubt), hitting ^ agreeing


def _by_medium(hit: PredictedHit) -> dict[str, int]:
    by_medium = dict(hit.local)
    for medium, tokens in hit.loaded:
        by_medium[medium] = by_medium.get(medium, 0) + tokens
    return by_medium


def _qualified(usual: Match, hit: PredictedHit, cache: StreamCache) -> Match:
    """The match for a stream that is not exact, or whose hit is in doubt."""
    health = cache.health
    doubt = hit.doubt
    is_empty = not any(copies.hashes for copies in cache.tiers.values())
    if not cache.complete or cache.reported is Health.PARTIAL:
        doubt = _INCOMPLETE
    elif doubt is not None and is_empty and not hit.may_load:
        doubt = None if health is Health.EXACT else _NOT_YET  # an empty cache gives no hit
    return Match(None if doubt else usual.tokens, usual.by_medium, health, doubt)


class Location(NamedTuple):
    """A place where a block is resident.

    Attributes:
        stream: the engine that holds the block.
        medium: such as "GPU" or "CPU".
        group: the KV cache group.
        copies: the number of physical copies there.
    """

    stream: StreamId
    medium: str
    group: int
    copies: int


class CacheMirror:
    """The blocks that each engine holds, kept from a subscriber's updates. Not thread-safe.

    Example:
        mirror = CacheMirror()
        for update in Subscriber("http://127.0.0.1:8000"):
            mirror.apply(update)
            print(mirror.match(token_ids))

    Args:
        max_blocks: a stream that grows past this many hashes is emptied and becomes partial.
        max_unremoved_tokens: the bound on each offload tier that has never sent a removal,
            with each block counted as at least 16 tokens. Past it, the tier's oldest blocks
            are forgotten and the stream becomes partial.
        scheme: how the engines hash, for engines whose events do not reveal their scheme. The
            mirror checks the scheme against the events wherever it can.
    """

    def __init__(
        self,
        *,
        max_blocks: int = DEFAULT_MAX_BLOCKS,
        max_unremoved_tokens: int = DEFAULT_MAX_UNREMOVED_TOKENS,
        scheme: HashScheme | None = None,
    ) -> None:
        if max_unremoved_tokens < 0:
            raise ValueError(f"max_unremoved_tokens cannot be {max_unremoved_tokens}")
        self._max_blocks = max_blocks
        self._max_unremoved_tokens = max_unremoved_tokens
        self._stated_scheme = scheme
        self._facts: dict[StreamId, EngineFacts] = {}
        self._fleet = FleetCaches()
        self._caches = self._fleet.caches

    def apply(self, update: Update) -> None:
        """Take the next update.

        Args:
            update: from a subscriber or a recording. Give every update, notices too, in order.
        """
        if isinstance(update, Trouble):
            return
        cache = self._caches.get(update.stream)
        if isinstance(update, Gap) and update.left:
            if cache is not None:
                self._fleet.remove(update.stream)
                del self._facts[update.stream]
            return
        if cache is None:
            self._facts[update.stream] = EngineFacts(self._stated_scheme)
            cache = StreamCache(
                facts=self._facts[update.stream],
                max_blocks=self._max_blocks,
                max_unremoved_tokens=self._max_unremoved_tokens,
            )
            self._fleet.add(update.stream, cache)
        cache.apply(update)
        if isinstance(update, Batch | Snapshot) and update.key_id:
            self._facts[update.stream].note_hidden_hashes()

    def streams(self) -> list[StreamId]:
        """The streams that the mirror has heard of and that have not left, oldest first."""
        return list(self._caches)

    def health(self, stream: StreamId) -> Health:
        """How far the mirror of `stream` can be trusted. An unknown stream is stale."""
        cache = self._caches.get(stream)
        return Health.STALE if cache is None else cache.health

    def match(
        self,
        token_ids: Sequence[int],
        *,
        cache_salt: str | None = None,
        lora_name: str | None = None,
        lora_path: str | None = None,
        has_media: bool = False,
    ) -> dict[StreamId, Match]:
        """For each stream, the hit that its engine would give a prompt that came now.

        Args:
            token_ids: the prompt, after any chat template, as the server's /tokenize gives it.
            cache_salt: the request's salt.
            lora_name: the name of the request's LoRA adapter.
            lora_path: where the engines loaded that adapter from. The hashes cover it too.
            has_media: the request has images, audio or prompt embeddings. Their hashes cannot be
                made from token ids, so the `tokens` of each match is then None.

        Raises:
            TypeError: the token ids are not integers.
            ValueError: only one of `lora_name` and `lora_path` is given.
        """
        lora = adapter(lora_name, lora_path)
        prompt = _MatchQuery(checked_tokens(token_ids), cache_salt, lora, has_media)
        return _match_all(self._fleet, self._facts, prompt)

    def groups(self, stream: StreamId) -> list[CacheGroup]:
        """The kind and block size of each KV cache group of `stream`, as far as they are known."""
        return self._facts[stream].groups() if stream in self._facts else []

    def scheme(self, stream: StreamId) -> HashScheme | None:
        """How `stream` hashes its blocks, for `block_hashes`. None if that is not known."""
        scheme = self._facts[stream].scheme() if stream in self._facts else None
        return scheme if isinstance(scheme, HashScheme) else None

    def __contains__(self, block_hash: BlockHash) -> bool:
        """Whether any engine holds the block, in any medium or group."""
        return any(
            block_hash in copies.hashes
            for stream in self._fleet.candidates([block_hash])
            for copies in self._caches[stream].tiers.values()
        )

    def locate(self, block_hash: BlockHash) -> list[Location]:
        """Every place where the block with this hash is resident, on stale streams too."""
        found: dict[tuple[StreamId, str, int], int] = {}
        for stream in self._fleet.candidates([block_hash]):
            for tier, copies in self._caches[stream].tiers.items():
                if block_hash in copies.hashes:
                    place = (stream, tier.medium, tier.group)
                    found[place] = found.get(place, 0) + copies.count(block_hash)
        return [Location(*place, count) for place, count in found.items()]

    def longest_prefix(
        self, hashes: Iterable[BlockHash], *, medium: str | None = None, group: int = 0
    ) -> dict[StreamId, int]:
        """For each stream, how many blocks it holds from the start of a prompt.

        This is residency in one group. For the hit that an engine would give, use `match`.

        Args:
            hashes: the hashes of the prompt's blocks, in order.
            medium: count only the blocks on this medium. With None, any medium will do.
            group: the KV cache group to look in.
        """
        tiers = [
            tier
            for tier in self._fleet.tiers()
            if tier.group == group and medium in (None, tier.medium)
        ]
        return self._fleet.leading_blocks(hashes, tiers)

    def blocks(self, stream: StreamId) -> dict[tuple[str, int], int]:
        """How many distinct hashes `stream` holds in each (medium, group) that has any."""
        cache = self._caches.get(stream)
        return {} if cache is None else cache.blocks_by_medium_and_group()
