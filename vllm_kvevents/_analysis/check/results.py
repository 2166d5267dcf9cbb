"""The answer of `check`. `check --json` prints exactly these structs."""

import msgspec

from ..diagnosis.breaks import Break
from ..explain.results import Diff

KINDS = ("prompt", "engine", "routing", "hardware")  # from the cheapest to the dearest


class Traffic(msgspec.Struct):
    """Some of the requests that an action concerns. `by` is "tag", "session" or "model"."""

    by: str
    key: str
    requests: int
    lost_tokens: int


class Action(msgspec.Struct, kw_only=True):
    """One thing to do, or several that gain only together.

    Attributes:
        kind: one of `KINDS`.
        what: it, in a few words.
        how: how to do it, or what it costs.
        whose: the traffic that it concerns, in a few words.
        saved_tokens: how many fewer tokens are then computed.
        saved_share: their share of the prompt tokens that are computed today.
        hit_tokens: today's and those together. None if today's are unknown.
        at_most: those are a bound, and come from no replay of the change itself.
        engine_flags: as in a plan's scenario.
        with_setup: the mend gains only together with a change of setup, which is part of it.
        breaks: those of the diagnosis that it mends.
        diffs: with a tokenizer, the text at each of those that has one.
        traffic: who loses most to those.
        model: whose servers it is about, if the input has several.
        then: the best further step that gains only after this one. Its figures include this one's.
    """

    kind: str
    what: str
    how: str
    whose: str = "all requests"
    saved_tokens: int
    saved_share: float = 0.0
    hit_tokens: int | None = None
    at_most: bool = False
    engine_flags: dict[str, str] = {}
    with_setup: bool = False
    breaks: list[Break] = []
    diffs: list[Diff] = []
    traffic: list[Traffic] = []
    model: str | None = None
    then: "Action | None" = None


class Gate(msgspec.Struct):
    """Whether the hit rate is good enough.

    Attributes:
        passed: None if that cannot be judged.
        reason: why, in a sentence.
        breaks: if it failed, those that the baseline lacks, or with no baseline the costliest.
    """

    passed: bool | None
    reason: str
    breaks: list[Break] = []
    has_baseline: bool = False


class Check(msgspec.Struct, kw_only=True):
    """None stands for "unknown".

    Attributes:
        read_as: what the figures are about, in words.
        requests: how many those are.
        seconds: the time over which they came.
        prompt_tokens: as in `report`, each prompt once.
        hit_tokens: today's. For a log, those in an unlimited cache.
        actions: best first. Empty if nothing gains half a point, or if there is too little traffic.
        verdict: if there is no action, why.
        unseen: the parts of the traffic that were not seen, and the changes that were not tried.
        notes: those of `unseen`, and then all else that qualifies a figure or would tell more.
        gate: if one was asked for.
    """

    read_as: str
    requests: int | None
    seconds: float
    prompt_tokens: int | None
    hit_tokens: int | None
    actions: list[Action] = []
    verdict: str | None = None
    unseen: list[str] = []
    notes: list[str] = []
    gate: Gate | None = None
