"""Notices engines and tiers that name the same content differently."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from .stream_account import StreamAccount

HASHING_BLINDS = "`other_server`, `other_tier` and `plan` cannot see across them."
_ENOUGH_STORES = 3  # a single one may be of blocks from before the recording


def hashing_warnings(accounts: Sequence[StreamAccount]) -> Iterator[str]:
    """A sentence for each difference."""
    by_model: defaultdict[str | None, dict[object, StreamAccount]] = defaultdict(dict)
    for account in accounts:
        if layout := account.engine.layout:
            scheme = (layout.root_hash, layout.hash_unit, layout.lookahead)
            by_model[account.engine.model].setdefault(scheme, account)
    for by_scheme in (each for each in by_model.values() if len(each) > 1):
        one, other, *_ = by_scheme.values()
        yield (
            f"{one.stream} and {other.stream} hash differently: they differ in the algorithm, the "
            f"seed, the block size or speculative decoding. {HASHING_BLINDS}"
        )
    for account in accounts:
        foreign = {
            tier.medium for tier in account.tiers.values() if tier.foreign_stores >= _ENOUGH_STORES
        }
        foreign -= {tier.medium for tier in account.tiers.values() if tier.shares_hashes}
        if account.tally.blocks["new"]:
            for medium in sorted(foreign):
                yield (
                    f"{account.stream} and its {medium} tier seem to hash differently: the tier "
                    f"has named none of the engine's blocks. {HASHING_BLINDS}"
                )
