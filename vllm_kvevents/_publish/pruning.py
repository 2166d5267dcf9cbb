"""Finds the stores that a snapshot still needs: those of resident blocks and their ancestors."""

from collections import defaultdict
from collections.abc import Container, Mapping
from functools import partial
from typing import NamedTuple

from .._cache.copies import Copies, Tier
from ..schema import BlockHash
from .runs import Placeholders, Run


class Selection(NamedTuple):
    """The runs to keep, oldest first, and the copies that they would store."""

    runs: list[Run]
    stored: dict[Tier, Copies]


def select_runs(
    runs: list[Run],
    resident: Mapping[Tier, Copies],
    *,
    tokenless: Container[Tier],
    without_ancestors: Container[Tier],
) -> Selection:
    """Drop the runs, and the ends of runs, that no snapshot needs.

    Args:
        runs: every store that is kept so far, oldest first.
        resident: the copies that the snapshot must end at.
        tokenless: tiers whose stores have no tokens. Routers learn such a block's tokens from
            its store in another tier, so that store is needed too.
        without_ancestors: tiers whose old blocks are forgotten for good, ancestors or not.
    """
    resident = defaultdict(Copies, resident)
    described_elsewhere: set[BlockHash] = set()
    for tier, copies in resident.items():
        if tier in tokenless:
            described_elsewhere |= copies.hashes
    if not described_elsewhere:
        # vLLM evicts a chain from its end, so a run whose first and last blocks are gone is nearly
        # always gone whole. Looking at every block is the largest cost here, so try without.
        quick = _select(runs, resident, set(), without_ancestors, thorough=False)
        if _has_every_copy(quick, resident) and _has_every_parent(quick, without_ancestors):
            return quick
    return _select(runs, resident, described_elsewhere, without_ancestors, thorough=True)


def _select(
    runs: list[Run],
    resident: Mapping[Tier, Copies],
    ancestors: set[BlockHash],
    without_ancestors: Container[Tier],
    *,
    thorough: bool,
) -> Selection:
    # Newest first, because a needed run makes its parent's older run needed too.
    candidates = []
    for run in reversed(runs):
        held = resident[run.tier].hashes
        needed = run.hashes[0] in held or run.hashes[-1] in held
        if not needed and (thorough or isinstance(run, Placeholders)):
            needed = not (held.isdisjoint(run.hashes) and ancestors.isdisjoint(run.hashes))
        if needed:
            candidates.append(run)
            if run.parent is not None and run.tier not in without_ancestors:
                ancestors.add(run.parent)

    # Oldest first, so that of several stores of a hash the ones kept come before its children.
    selection = Selection([], defaultdict(Copies))
    for run in reversed(candidates):
        stored = selection.stored[run.tier]
        kept = run.trimmed(partial(_lacks_a_copy, stored, resident[run.tier], ancestors))
        if kept is not None:
            selection.runs.append(kept)
            stored.add(kept.hashes)
    return selection


def _lacks_a_copy(
    stored: Copies, resident: Copies, ancestors: set[BlockHash], block_hash: BlockHash
) -> bool:
    if block_hash not in stored.hashes:
        return block_hash in resident.hashes or block_hash in ancestors
    return stored.count(block_hash) < resident.count(block_hash)


def _has_every_copy(selection: Selection, resident: Mapping[Tier, Copies]) -> bool:
    return all(selection.stored[tier].covers(copies) for tier, copies in resident.items())


def _has_every_parent(selection: Selection, without_ancestors: Container[Tier]) -> bool:
    """Whether each run's parent is stored before it."""
    awaited: dict[Tier, set[BlockHash]] = defaultdict(set)
    for run in reversed(selection.runs):
        parents = awaited[run.tier]
        if parents:
            parents.difference_update(run.hashes)
        if run.parent is not None and run.tier not in without_ancestors:
            parents.add(run.parent)
    return not any(awaited.values())
