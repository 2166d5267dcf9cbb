"""Compares a prompt with the earlier ones that are like it, and names what cost it most."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from ..._cache.hit_rules import hit_on_prefix
from ..._cache.layout import Layout, plain_layout
from ..._requests.request import Request
from ..._requests.token_text import common_run
from .alignment import Run, is_reordering, runs_after
from .history import PIECE, STRETCH, History

REASONS = (
    "edited",
    "reordered",
    "salt",
    "adapter",
    "media",
    "hashing",
    "below_one_block",
    "speculation",
    "skipped_cache",
)

# What follows a difference counts only if this much of it matches again. Less than that may be
# a chat template's boilerplate.
MIN_MATCH = 32
# It must also be a quarter of what was not known, or be this long.
_LONG_MATCH = 128
_MIN_SHARED = 16
_EVEN_PROBES = 5
_PIECES_AFTER_KNOWN = (0, 1, 2, 3, 4, 5, 6, 8, 12, 16, 24, 32)
_MAX_CANDIDATES = 6
_RUN_PENALTY = 8  # of two prompts that match as much, the one with fewer breaks is nearer


@dataclass(frozen=True, slots=True)
class Finding:
    """What kept a prompt from a hit.

    Attributes:
        reason: one of `REASONS`.
        earlier: the request that it is most like.
        token: the index of the first token that differs, or 0 if none does.
        lost_tokens: how many more tokens could have hit.
        runs: what matches again after that token.
        has_difference: whether any token differs.
    """

    reason: str
    earlier: Request
    token: int
    lost_tokens: int
    runs: list[Run] = field(default_factory=list)
    has_difference: bool = True


class _Candidate(NamedTuple):
    earlier: Request
    shared: int  # the length of the common prefix
    matches_later: bool  # a piece from further on led to it


def diagnose(prompt: Request, history: History) -> Finding | None:
    """None if its miss was new content, or is explained by an eviction or the routing."""
    candidates = list(_candidates(prompt, history))
    if not candidates:
        return None
    nearest = candidates[0]
    if len(candidates) > 1:
        nearest = max(candidates, key=lambda each: _nearness(prompt, each, []))
    layout = (prompt.engine and prompt.engine.layout) or plain_layout(prompt.block_size)
    if not prompt.reads_cache and prompt.known:
        return _of_prefix("skipped_cache", prompt, nearest, prompt.known)
    findings = [
        _other_keys(prompt, nearest, layout),
        _changed_content(prompt, candidates),
        _short_of_a_block(prompt, nearest, layout),
    ]
    return max(filter(None, findings), key=lambda finding: finding.lost_tokens, default=None)


def _candidates(prompt: Request, history: History) -> Iterator[_Candidate]:
    text = prompt.text
    later: list[Request] = []
    for number, start in enumerate(_probes(prompt.known, len(text))):
        owners = history.with_stretch(prompt, start)
        if not owners:
            continue
        if owners[0] in later or len(later) >= _MAX_CANDIDATES:
            break  # one prompt has a long stretch of this one
        # Later owners are mostly shifted copies of the first. But a short question at the end
        # may be all that tells one request from the others with its system prompt.
        later += dict.fromkeys((owners[-1], owners[0]) if number == 0 else owners[:1])
    found = later.copy()
    # Prompts that start alike have their pieces in the same places.
    boundary = prompt.known - prompt.known % PIECE
    for pieces in _PIECES_AFTER_KNOWN:
        owner = history.first_with_piece(prompt, boundary + pieces * PIECE)
        if owner is None:
            break
        found.append(owner)
    if boundary:
        found += filter(None, [history.first_with_piece(prompt, boundary - PIECE)])
    if prompt.holder is not None and prompt.holder.could_share_with(prompt):
        found.append(prompt.holder)
    for earlier in dict.fromkeys(found):
        shared = _common_prefix(prompt, earlier)
        if shared is not None and earlier is not prompt:
            yield _Candidate(earlier, shared, earlier in later)


def _probes(start: int, end: int) -> list[int]:
    """Where to look for moved content: all along, and more densely near the start.

    The last comes first, since the end of a prompt tells best which request it follows.
    """
    last = end - STRETCH
    if last <= start:
        return [max(last, 0)] if end else []
    spacing = max(STRETCH, (last - start) // _EVEN_PROBES)
    probes = list(range(last, start, -spacing))
    offset = _LONG_MATCH // 2
    while offset < spacing:
        probes.append(start + offset)
        offset *= 4
    return probes


def _common_prefix(prompt: Request, earlier: Request) -> int | None:
    """None if the two may differ within tokens that the recording lacks."""
    hidden = max(prompt.hidden, earlier.hidden)
    if not prompt.text:  # a recording without tokens
        hidden = prompt.known
    if hidden:
        last = prompt.chain.at(hidden // prompt.block_size)
        if last is None or last != earlier.chain.at(hidden // prompt.block_size):
            return None
    return hidden + common_run(prompt.text, hidden, earlier.text, hidden)


def _nearness(prompt: Request, candidate: _Candidate, runs: list[Run]) -> tuple[int, ...]:
    """Most tokens in common, and then the closest length. A later turn has all of its last one."""
    earlier = candidate.earlier
    last = runs[-1] if runs else Run(0, 0, candidate.shared)
    matched = candidate.shared + sum(run.length - _RUN_PENALTY for run in runs)
    if last.earlier_end == len(earlier.text):  # its last tokens filled no block, but may match
        matched += min(earlier.prompt_tokens - len(earlier.text), len(prompt.text) - last.end)
    return (
        matched,
        -abs(earlier.prompt_tokens - prompt.prompt_tokens),
        candidate.shared,
        earlier.number,
    )


def _of_prefix(reason: str, prompt: Request, candidate: _Candidate, lost_tokens: int) -> Finding:
    differs = candidate.shared < min(len(prompt.text), len(candidate.earlier.text))
    token = candidate.shared if differs else 0
    return Finding(reason, candidate.earlier, token, lost_tokens, has_difference=differs)


def _other_keys(prompt: Request, nearest: _Candidate, layout: Layout) -> Finding | None:
    """The two share whole blocks of tokens, and yet not their hashes."""
    earlier = nearest.earlier
    size = max(prompt.block_size, earlier.block_size)
    lookahead = layout.lookahead
    usable = nearest.shared - lookahead
    lost = usable - usable % size - prompt.known
    if lost < size:
        return None
    first_lost = prompt.known // prompt.block_size + 1
    if prompt.chain.at(first_lost) == earlier.chain.at(first_lost):
        return None  # the history has forgotten the hash, and kept the content
    end = prompt.known + size + lookahead
    if prompt.adapter != earlier.adapter:
        reason = "adapter"
    elif prompt.salt != earlier.salt:
        reason = "salt"
    elif _media_before(prompt, end) != _media_before(earlier, end):
        reason = "media"
    else:
        reason = "hashing"
    return _of_prefix(reason, prompt, nearest, lost)


def _media_before(prompt: Request, end: int) -> list[str]:
    return [name for name, start in prompt.media.items() if start < end]


def _changed_content(prompt: Request, candidates: list[_Candidate]) -> Finding | None:
    """The two differ, and then match again beyond all that the prompt shares with any other."""
    text = prompt.text
    base = max(prompt.known, *(candidate.shared for candidate in candidates))
    unknown = len(text) - base
    if unknown < MIN_MATCH:
        return None
    best = None
    for candidate in candidates:
        if not candidate.matches_later and unknown > _LONG_MATCH:
            continue
        if best is not None and candidate.earlier.prompt_tokens < best[0][0]:
            continue  # it is too short to match more
        runs = runs_after(text, candidate.earlier.text, candidate.shared)
        lost = _tokens_between(runs, base, len(text))
        is_enough = lost >= MIN_MATCH and (lost >= _LONG_MATCH or 4 * lost >= unknown)
        # If it follows another request up to `base`, what it shares with this one is chance.
        stretch = base - candidate.shared
        follows_it = stretch <= MIN_MATCH or 2 * _tokens_between(runs, 0, base) >= stretch
        if is_enough and follows_it:
            nearness = _nearness(prompt, candidate, runs)
            if best is None or nearness > best[0]:
                best = nearness, candidate, runs, lost
    if best is None:
        return None
    _, (earlier, shared, _), runs, lost = best
    is_reordered = is_reordering(text, earlier.text, runs, prompt.block_size)
    return Finding("reordered" if is_reordered else "edited", earlier, shared, lost, runs)


def _tokens_between(runs: list[Run], start: int, end: int) -> int:
    return sum(max(0, min(run.end, end) - max(run.start, start)) for run in runs)


def _short_of_a_block(prompt: Request, nearest: _Candidate, layout: Layout) -> Finding | None:
    """The two share more than was hit, and the engine's own rule forbids the rest."""
    shared = nearest.shared
    if not prompt.known and _MIN_SHARED <= shared < layout.hit_unit:
        return _of_prefix("below_one_block", prompt, nearest, shared)
    possible = hit_on_prefix(layout, prompt.prompt_tokens, shared)
    without_speculation = replace(plain_layout(layout.hit_unit), computed_tail=layout.computed_tail)
    held_back = hit_on_prefix(without_speculation, prompt.prompt_tokens, shared) - possible
    is_the_cause = held_back > 0 and prompt.hit_tokens == possible
    return _of_prefix("speculation", prompt, nearest, held_back) if is_the_cause else None
