"""One request's diagnosis. `explain --json` prints these structs."""

from collections.abc import Callable

import msgspec

from ..._requests.request import Request
from ..._requests.token_text import as_token_ids
from ..diagnosis.reasons import Finding

Detokenize = Callable[[list[int]], str]

_CONTEXT_TOKENS = 24
_MAX_CHANGED_TOKENS = 48

FIXES = {
    "edited": "Move what changes, such as a timestamp or a user's name, to the prompt's end.",
    "reordered": "Give tools, documents and JSON keys in a fixed order.",
    "salt": "Use one cache_salt for all requests that may share a cache, such as a tenant's.",
    "adapter": "Adapters cannot share blocks. Send each adapter's requests to the same servers.",
    "media": "Put images and audio after the shared text, and do not encode them anew.",
    "hashing": "Give all engines the same --prefix-caching-hash-algo, PYTHONHASHSEED, block size "
    "and adapter paths.",
    "below_one_block": "Make the shared prefix longer, or lower --block-size or "
    "--prefix-match-unit.",
    "speculation": "This is a cost of speculative decoding. A smaller block makes it smaller.",
    "skipped_cache": "Leave out prompt_logprobs and skip_reading_prefix_cache where they are not "
    "needed.",
}


class Diff(msgspec.Struct):
    """The text around the first difference. Each part is cut to a few dozen tokens."""

    before: str
    earlier: str
    this: str
    after: str


class Divergence(msgspec.Struct):
    """How a request differs from the earlier one that it is most like.

    Attributes:
        request_id: that earlier request, on any server.
        source: its server.
        rank: its data-parallel rank.
        token: the index of the first token that differs, or 0 if none does.
        reason: one of the keys of `FIXES`.
        matched_tokens: how many tokens match again after that one.
        lost_tokens: how many more tokens could have hit.
        fix: what usually mends it.
        diff: only with a tokenizer, and only if a token differs.
    """

    request_id: str
    source: str
    rank: int
    token: int
    reason: str
    matched_tokens: int
    lost_tokens: int
    fix: str
    diff: Diff | None = None


def divergence_of(prompt: Request, finding: Finding, detokenize: Detokenize | None) -> Divergence:
    """What `explain` says of a finding. It has no text of a prompt without `detokenize`."""
    earlier = finding.earlier
    divergence = Divergence(
        earlier.request_id,
        earlier.stream.source,
        earlier.stream.rank,
        finding.token,
        finding.reason,
        sum(run.length for run in finding.runs),
        finding.lost_tokens,
        FIXES[finding.reason],
    )
    if detokenize is not None and finding.has_difference:
        parts = _around_the_difference(prompt, finding)
        divergence.diff = Diff(*(detokenize(as_token_ids(part)) if part else "" for part in parts))
    return divergence


def _around_the_difference(prompt: Request, finding: Finding) -> tuple[str, str, str, str]:
    start = finding.token
    end = start + _MAX_CHANGED_TOKENS
    earlier_end = end
    after = ""
    if finding.reason == "edited":
        run = finding.runs[0]
        if max(run.start, run.earlier_start) <= end:
            after = prompt.text[run.start : min(run.end, run.start + _CONTEXT_TOKENS)]
        earlier_end = min(end, run.earlier_start)
        end = min(end, run.start)
    before = prompt.text[max(prompt.hidden, start - _CONTEXT_TOKENS) : start]
    return before, finding.earlier.text[start:earlier_end], prompt.text[start:end], after
