"""A recording's diagnosis as a whole. `report --json` prints this struct."""

import msgspec

from ..accounting.hashing_check import HASHING_BLINDS
from .breaks import Break, Breaks
from .diagnoser import Diagnoser
from .reasons import REASONS

USE_TOKENS = "Record with --tokens to learn where prompts diverge, and from which request."


class Diagnosis(msgspec.Struct):
    """Why prompts missed.

    Attributes:
        cold: the cold tokens by kind, which add up to all of them. None stands for "unknown",
            and those tokens are then under `unexplained`.
        breaks: the places that cost most, or None without tokens to compare.
        notes: what the diagnosis could not see.
    """

    cold: dict[str, int | None]
    breaks: list[Break] | None
    notes: list[str]


def conclude(
    diagnoser: Diagnoser, breaks: Breaks, cold_tokens: int, *, has_prompt_lengths: bool
) -> Diagnosis:
    """The diagnosis so far. `cold_tokens` are all that the accountant has counted as cold."""
    counted = diagnoser.cold
    rest = max(0, cold_tokens - counted.total())
    is_whole = diagnoser.has_tokens and has_prompt_lengths and not diagnoser.undiagnosed
    cold: dict[str, int | None] = {
        "generated": counted["generated"] if has_prompt_lengths or counted["generated"] else None,
        "new_content": rest if is_whole else None,
        "evicted_elsewhere": counted["evicted_elsewhere"],
        **{reason: counted[reason] if diagnoser.has_tokens else None for reason in REASONS},
        "unexplained": 0 if is_whole else rest,
    }
    notes = []
    if not diagnoser.has_tokens and rest:
        notes.append(USE_TOKENS)
    if diagnoser.undiagnosed:
        notes.append(
            f"{diagnoser.undiagnosed:,} requests were not diagnosed, because the recording does "
            "not show how their prompts start."
        )
    if diagnoser.history.has_forgotten:
        notes.append(
            "Each prompt was compared only with the latest ones. Raise --history for more."
        )
    if "hashing" in breaks.reasons:
        notes.append(f"Some engines give the same tokens different hashes. {HASHING_BLINDS}")
    has_breaks = diagnoser.has_tokens or bool(breaks.reasons)
    return Diagnosis(cold, breaks.top() if has_breaks else None, notes)
