"""A summary's diagnosis as tables of text."""

from .._analysis.accounting.summary import Summary
from .._analysis.diagnosis.breaks import Break
from .._text import printable
from .tables import UNKNOWN, Table, share, short

COLD_MEANINGS = {
    "generated": "the engine's own output",
    "new_content": "like no earlier prompt",
    "evicted_elsewhere": "another engine had it, and lost it",
    "edited": "after a change in the prompt",
    "reordered": "after pieces changed places",
    "salt": "cached under another salt",
    "adapter": "cached for another LoRA adapter",
    "media": "after another image or embedding",
    "hashing": "cached under other hashes",
    "below_one_block": "shared, but short of a block",
    "speculation": "held back for the draft model",
    "skipped_cache": "its request does not read the cache",
    "unexplained": "the recording does not show why",
}
_ALWAYS_SHOWN = ("generated", "new_content")
_WHAT_HAPPENS = {
    "salt": "match an earlier prompt but for their cache salt",
    "adapter": "match an earlier prompt but for their LoRA adapter",
    "media": "match an earlier prompt but for an image or embedding",
    "hashing": "match a prompt on an engine that hashes differently",
    "below_one_block": "share less than a block with an earlier prompt",
    "speculation": "lose a block to speculative decoding",
    "skipped_cache": "match an earlier prompt but do not read the cache",
}


def diagnosis_tables(summary: Summary) -> list[Table]:
    """Where prompts break, and what the cold tokens were. A table with no rows is left out."""
    return [table for table in (_breaks(summary), _cold(summary)) if table.rows]


def costliest_break(summary: Summary) -> list[str]:
    """The sentence on the costliest break, if there is one."""
    if summary.diagnosis is None or not summary.diagnosis.breaks:
        return []
    top = summary.diagnosis.breaks[0]
    cost = f"{short(top.lost_tokens)} tokens"
    if summary.prompts.tokens:
        cost += f", {_points(top, summary)} points of hit rate"
    if top.requests == 1:
        return [f"The costliest break, `{top.reason}`, is in one request: {cost}."]
    return [f"{top.requests:,} requests {_what_happens(top)}: {cost}."]


def _what_happens(place: Break) -> str:
    if place.token is None:
        return _WHAT_HAPPENS[place.reason]
    verb = "differ at" if place.reason == "edited" else "are reordered from"
    return f"{verb} token {place.token:,} and then match for {place.matched_tokens:,} tokens"


def _points(place: Break, summary: Summary) -> str:
    prompts = summary.prompts
    tokens = (prompts.tokens or 0) - (prompts.decode_tokens or 0)
    return f"{100 * place.lost_tokens / tokens:.1f}" if tokens else UNKNOWN


def _breaks(summary: Summary) -> Table:
    headers = ("reason", ">requests", ">at token", ">then match", ">tokens", ">points", "explain")
    rows = [
        (
            place.reason,
            f"{place.requests:,}",
            "-" if place.token is None else f"{place.token:,}",
            "-" if place.token is None else f"{place.matched_tokens:,}",
            f"{place.lost_tokens:,}",
            _points(place, summary),
            printable(place.request_id),
        )
        for place in (summary.diagnosis and summary.diagnosis.breaks) or ()
    ]
    return Table("Where prompts break", headers, rows)


def _cold(summary: Summary) -> Table:
    total = summary.causes["cold"].tokens
    kinds = summary.diagnosis.cold if summary.diagnosis and total else {}
    rows = [
        (kind, UNKNOWN, UNKNOWN, COLD_MEANINGS[kind])
        if tokens is None
        else (kind, f"{tokens:,}", share(tokens, total), COLD_MEANINGS[kind])
        for kind, tokens in kinds.items()
        if tokens or kind in _ALWAYS_SHOWN
    ]
    return Table("What the cold tokens were", ("kind", ">tokens", ">share", "meaning"), rows)
