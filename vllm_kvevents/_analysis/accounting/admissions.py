"""The sums of admissions, which are what vLLM's own hit rate counts."""

from collections.abc import Sequence

import msgspec

from ...schema import Admission

_MAX_TOKENS = 1 << 40


class Prompts(msgspec.Struct):
    """None stands for "unknown".

    Attributes:
        tokens: prompt tokens at first admission, as in vLLM's `prefix_cache_queries`. A request
            that does not read the cache is left out.
        hit_tokens: those that were reused or loaded.
        readmissions: how often a request came back after a preemption.
        readmitted_tokens: the tokens that those requests needed again.
        readmitted_hit_tokens: the part of that which was still cached. The rest is what
            preemption cost.
    """

    tokens: int | None = 0
    hit_tokens: int | None = 0
    readmissions: int | None = 0
    readmitted_tokens: int | None = 0
    readmitted_hit_tokens: int | None = 0

    def add(self, admission: Admission) -> None:
        """Count an admission."""
        tokens = _plausible(admission.prompt_tokens)
        hit_tokens = _plausible(admission.hit_tokens)
        self.tokens = _plus(self.tokens, _plausible(admission.unstored_prompt_tokens))
        if admission.readmitted:
            self.readmissions = _plus(self.readmissions, 1)
            self.readmitted_tokens = _plus(self.readmitted_tokens, tokens)
            self.readmitted_hit_tokens = _plus(self.readmitted_hit_tokens, hit_tokens)
        elif admission.reads_cache:
            self.tokens = _plus(self.tokens, tokens)
            self.hit_tokens = _plus(self.hit_tokens, hit_tokens)


def unknown_prompts() -> Prompts:
    """Those of an engine that does not send its admissions."""
    return Prompts(None, None, None, None, None)


def total_of(parts: Sequence[Prompts]) -> Prompts:
    """A figure is unknown if it is for any part, or if there is no part."""
    if not parts:
        return unknown_prompts()
    columns = zip(*map(msgspec.structs.astuple, parts), strict=True)
    return Prompts(*(None if None in column else sum(column) for column in columns))


def _plausible(tokens: int | None) -> int | None:
    return tokens if tokens is not None and 0 <= tokens <= _MAX_TOKENS else None


def _plus(total: int | None, more: int | None) -> int | None:
    return None if total is None or more is None else total + more
