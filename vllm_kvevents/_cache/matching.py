"""The hit that each engine of a fleet would give a prompt."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from ..updates import StreamId
from .engine_facts import EngineFacts, EngineModel
from .fleet import Fleet, each_engine
from .hashing import HashChain, HashScheme
from .health import Health
from .prediction import Hit, Prediction
from .stream_cache import StreamCache

_MEDIA = "the hashes of images, audio and prompt embeddings cannot be made from token ids"
_INCOMPLETE = "events were lost or predate the mirror, so it may hold more than the mirror knows"
_NOT_YET = "nothing is known of its cache yet"


class Match(NamedTuple):
    """What one engine would do with a prompt that came now.

    Attributes:
        tokens: the prompt's tokens that it would not compute, local hits and loads together.
            None if the mirror cannot tell.
        by_medium: how many of those come from each medium, such as {"GPU": 32, "CPU": 64}.
            If `tokens` is None, this is the part that is certain.
        health: that of the stream. If it is stale, the answer is as of its last batch.
        reason: why `tokens` is None.
    """

    tokens: int | None
    by_medium: Mapping[str, int]
    health: Health
    reason: str | None = None


class Prompt(NamedTuple):
    """All of a request that its hashes cover."""

    tokens: Sequence[int]
    salt: str | None
    lora: tuple[str, str] | None
    has_media: bool


def match_all(
    fleet: Fleet, facts: Mapping[StreamId, EngineFacts], prompt: Prompt
) -> dict[StreamId, Match]:
    """Engines that are alike are asked together, and each scheme hashes the prompt once."""
    bits = fleet.bits
    alike: defaultdict[EngineModel | str, int] = defaultdict(int)
    for stream, bit in bits.items():
        alike[_MEDIA if prompt.has_media else facts[stream].model(prompt.lora)] |= bit

    exact = Health.EXACT
    not_exact = 0
    for stream, cache in fleet.caches.items():
        if cache.health is not exact:
            not_exact |= bits[stream]

    matches: dict[int, Match] = {}
    for hit, engines in _hits(fleet, alike, prompt):
        certain = _by_medium(hit)
        usual = Match(sum(certain.values()), certain, exact)
        for bit in each_engine(engines):
            is_usual = hit.doubt is None and not bit & not_exact
            matches[bit] = usual if is_usual else _qualified(usual, hit, fleet.cache_of(bit))
    return {stream: matches[bit] for stream, bit in bits.items()}


def _hits(
    fleet: Fleet, alike: Mapping[EngineModel | str, int], prompt: Prompt
) -> Iterator[tuple[Hit, int]]:
    chains: dict[HashScheme, HashChain] = {}
    for model, engines in alike.items():
        if isinstance(model, str):
            yield Hit((), (), model), engines
            continue
        if model.scheme not in chains:
            chains[model.scheme] = HashChain(prompt.tokens, model.scheme, prompt.salt, prompt.lora)
        yield from _predict(fleet, model, chains[model.scheme], engines)


def _predict(
    fleet: Fleet, model: EngineModel, chain: HashChain, engines: int
) -> Iterator[tuple[Hit, int]]:
    first, *others = (
        Prediction(chain, layout, model.offload_tiers, fleet.holders_in)
        for layout in model.guesses.layouts
    )
    for hit, some in first.hits(engines):
        agreeing = some
        for other in others:
            if agreeing:
                agreeing = sum(same for its_hit, same in other.hits(agreeing) if its_hit == hit)
        yield hit, agreeing
        if agreeing != some:
            yield hit._replace(loaded=(), doubt=hit.doubt or model.guesses.doubt), some ^ agreeing


def _by_medium(hit: Hit) -> dict[str, int]:
    by_medium = dict(hit.local)
    for medium, tokens in hit.loaded:
        by_medium[medium] = by_medium.get(medium, 0) + tokens
    return by_medium


def _qualified(usual: Match, hit: Hit, cache: StreamCache) -> Match:
    """The match for a stream that is not exact, or whose hit is in doubt."""
    health = cache.health
    doubt = hit.doubt
    is_empty = not any(copies.hashes for copies in cache.tiers.values())
    if not cache.complete or cache.reported is Health.PARTIAL:
        doubt = _INCOMPLETE
    elif doubt is not None and is_empty and not hit.may_load:
        doubt = None if health is Health.EXACT else _NOT_YET  # an empty cache gives no hit
    return Match(None if doubt else usual.tokens, usual.by_medium, health, doubt)
