"""The sums of requests, which are what vLLM's own hit rate counts."""

from collections.abc import Sequence

import msgspec

from ..._requests.request import Request
from ...schema import Admission

GROUPINGS = ("session", "tag", "model", "adapter", "server")
MAX_GROUPS = 1_000_000


class Prompts(msgspec.Struct, gc=False):
    """None stands for "unknown".

    Attributes:
        tokens: prompt tokens at first admission, as in vLLM's `prefix_cache_queries`. A request
            that does not read the cache is left out.
        hit_tokens: those that were reused or loaded.
        readmissions: how often a request came back after a preemption.
        readmitted_tokens: the tokens that those requests needed again.
        readmitted_hit_tokens: the part of that which was still cached. The rest is what
            preemption cost.
        requests: how many were admitted.
        handed_over_tokens: the part of `hit_tokens` that a decode server loaded from the same
            call's prefill server.
        decode_tokens: the part of `tokens` that is of such requests.
        decode_hit_tokens: their part of `hit_tokens`.
    """

    tokens: int | None = 0
    hit_tokens: int | None = 0
    readmissions: int | None = 0
    readmitted_tokens: int | None = 0
    readmitted_hit_tokens: int | None = 0
    requests: int | None = 0
    handed_over_tokens: int | None = 0
    decode_tokens: int | None = 0
    decode_hit_tokens: int | None = 0

    def hit_rate_terms(self) -> tuple[int, int] | None:
        """The hit tokens and the prompt tokens of the headline, which counts each prompt once.

        A decode server computes no prompt, so it counts only if no other server does.
        """
        if self.tokens is None or self.hit_tokens is None:
            return None
        if self.tokens == self.decode_tokens:
            return self.hit_tokens - (self.handed_over_tokens or 0), self.tokens
        return self.hit_tokens - (self.decode_hit_tokens or 0), self.tokens - (
            self.decode_tokens or 0
        )

    def add(self, request: Request) -> None:
        """Count a request whose hit is settled."""
        admission = request.admission
        tokens = request.prompt_tokens * request.reads_cache if admission else None
        hit_tokens = None if not admission or admission.hit_tokens is None else request.hit_tokens
        self.requests = _plus(self.requests, 1)
        self.tokens = _plus(self.tokens, tokens)
        self.hit_tokens = _plus(self.hit_tokens, hit_tokens if request.reads_cache else 0)
        if request.decodes:
            self.handed_over_tokens = _plus(self.handed_over_tokens, request.loaded_tokens)
            self.decode_tokens = _plus(self.decode_tokens, tokens)
            self.decode_hit_tokens = _plus(self.decode_hit_tokens, hit_tokens)

    def add_admission(self, admission: Admission) -> None:
        """Count what an admission tells besides its request's first hit."""
        self.tokens = _plus(self.tokens, admission.unstored_prompt_tokens)
        if admission.readmitted:
            self.readmissions = _plus(self.readmissions, 1)
            self.readmitted_tokens = _plus(self.readmitted_tokens, admission.prompt_tokens)
            self.readmitted_hit_tokens = _plus(self.readmitted_hit_tokens, admission.hit_tokens)


class Group(Prompts):
    """The sums of the requests that share a `key`. It is None for those that have none."""

    key: str | None = None


class Groups:
    """Adds requests up by one of `GROUPINGS`."""

    def __init__(self, by: str) -> None:
        self.left_out = 0  # requests, once there are too many groups
        self._by = by
        self._groups: dict[str | None, Group] = {}

    def add(self, admission: Admission | None, request: Request) -> None:
        """Count a readmission of the request, or with None its settled hit."""
        key = getattr(request, self._by)
        if key not in self._groups and len(self._groups) < MAX_GROUPS:
            self._groups[key] = Group(key=key)
        if key not in self._groups:
            self.left_out += admission is None
        elif admission is None:
            self._groups[key].add(request)
        else:
            self._groups[key].add_admission(admission)

    def ranked(self) -> list[Group]:
        """The one that computed the most prompt tokens comes first."""
        groups = map(msgspec.structs.replace, self._groups.values())
        return sorted(groups, key=lambda group: (group.hit_tokens or 0) - (group.tokens or 0))


def unknown_prompts() -> Prompts:
    """Those of an engine that does not send its admissions."""
    return Prompts(**dict.fromkeys(Prompts.__struct_fields__))


def total_of(parts: Sequence[Prompts]) -> Prompts:
    """A figure is unknown if it is for any part, or if there is no part."""
    if not parts:
        return unknown_prompts()
    columns = zip(*map(msgspec.structs.astuple, parts), strict=True)
    return Prompts(*(None if None in column else sum(column) for column in columns))


def _plus(total: int | None, more: int | None) -> int | None:
    return None if total is None or more is None else total + more
