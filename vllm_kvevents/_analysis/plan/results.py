"""A plan. `plan --json` prints exactly these structs."""

import msgspec


class Scenario(msgspec.Struct):
    """A setup and its hits. Sizes are each server's, and None is no limit."""

    servers: int
    blocks: int | None
    offload_blocks: int | None
    routing: str
    hit_tokens: int
    hit_rate: float
    imbalance: float  # the busiest server's requests, over the mean
    filled: bool  # whether the input is long enough to fill each cache that has a limit
    engine_flags: dict[str, str] = {}  # those that differ from today's, without their dashes
    replayed_on: str = "model"  # or "vllm"


class Change(msgspec.Struct):
    """One thing to do, and how many fewer tokens are then computed."""

    name: str
    scenario: Scenario
    saved_tokens: int
    saved_tokens_per_hour: int | None  # None if the input has no duration
    cost: str = ""


class Point(msgspec.Struct):
    """The hits at one size."""

    blocks: int
    hit_tokens: int


class SizeCurve(msgspec.Struct):
    """Hits against one size of `base`, which keeps its other settings.

    Attributes:
        varies: "blocks" or "offload_blocks".
        knee: the least size that gives 90% of the gain from the first point to no limit.
        filled_blocks: the input is too short to fill any larger cache.
    """

    varies: str
    base: Scenario
    points: list[Point]
    knee: Point | None
    filled_blocks: int


class Plan(msgspec.Struct):
    """All that is said of one trace, or of one model's servers.

    Attributes:
        requests: those that count. `warm_up_requests` only fill the caches.
        observed_hit_tokens: what the servers hit. None for a trace.
        today: the recorded setup, replayed. None for a trace, or if it cannot be replayed.
        doubts: why the replay cannot be believed. If there is any, nothing is ranked.
        changes: those that gain, best first.
        warnings: what else qualifies the figures.
        model: whose servers it is about.
        cache_groups: a request takes blocks in each. A hybrid model has several.
        other_models: no cache serves two models, so each further one has a plan of its own.
        tier_bytes_per_token: what a token takes in one engine's CPU tier, for all of its GPUs.
            `bytes_per_token` is what it takes on one GPU.
    """

    read_as: list[str]
    requests: int
    warm_up_requests: int
    seconds: float
    block_size: int
    bytes_per_token: float | None
    prompt_tokens: int
    ceiling_hit_tokens: int
    observed_hit_tokens: int | None
    today: Scenario | None
    doubts: list[str]
    changes: list[Change]
    scenarios: list[Scenario]
    curves: list[SizeCurve]
    warnings: list[str]
    model: str | None = None
    cache_groups: int = 1
    other_models: "list[Plan]" = []
    tier_bytes_per_token: float | None = None
