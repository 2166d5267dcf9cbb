"""Notices engines and tiers that name the same content differently."""

from collections.abc import Iterator, Sequence

from .stream_account import StreamAccount

HASHING_BLINDS = "`other_server`, `other_tier` and `plan` cannot see across them."
_ENOUGH_STORES = 3  # a single one may be of blocks from before the recording


def hashing_warnings(accounts: Sequence[StreamAccount]) -> Iterator[str]:
    """A sentence for each difference."""
    by_scheme: dict[tuple[int | None, ...], StreamAccount] = {}
    for account in accounts:
        layout = account.layout
        if layout is not None:
            by_scheme.setdefault((layout.root_hash, layout.hash_unit, layout.lookahead), account)
    if len(by_scheme) > 1:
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
