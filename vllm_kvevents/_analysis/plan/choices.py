"""The setups to replay: those that were asked for, or else those that an operator would try."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar

from ..._errors import UserError
from ..accounting.accountant import MAX_STREAMS
from .setups import CACHE_AWARE, RECORDED, ROUND_ROBIN, ROUTINGS, UNLIMITED, Setup, scaled
from .sizes import Size
from .workload import Workload

T = TypeVar("T")

MAX_SCENARIOS = 256
_LEAST_BLOCKS = 2  # vLLM keeps one back
_NEW_TIER_FACTOR = 4

# A trace names no setup, so its scenarios start from this one.
ONE_UNLIMITED_SERVER = Setup((UNLIMITED,), (0,), ROUND_ROBIN)


class Question(NamedTuple):
    """Lists to cross. An empty one stands for today's value."""

    servers: Sequence[int] = ()
    blocks: Sequence[Size] = ()
    offload_blocks: Sequence[Size] = ()
    routing: Sequence[str] = ()

    def check(self) -> None:
        """Raise a `UserError` if the lists cross into too many scenarios."""
        count = 1
        for values in self:
            count *= len(values) or 1
        if count > MAX_SCENARIOS:
            raise UserError(
                f"these lists make {count:,} scenarios, and the limit is {MAX_SCENARIOS}"
            )


def parse_servers(text: str) -> int:
    """Read a number of servers, or raise a `ValueError`."""
    if not (text.isascii() and text.isdigit() and 1 <= int(text) <= MAX_STREAMS):
        raise ValueError(f"{text!r} is not a number from 1 to {MAX_STREAMS}")
    return int(text)


def parse_routing(text: str) -> str:
    """Read one of `ROUTINGS`, or raise a `ValueError`."""
    name = text.lower().replace("_", "-")
    if name not in ROUTINGS:
        raise ValueError(f"{text!r} is not one of {', '.join(ROUTINGS)}")
    return name


def asked_setups(question: Question, workload: Workload) -> list[Setup]:
    """Every combination of the question's values, in its order."""
    base = workload.today or ONE_UNLIMITED_SERVER
    combinations = itertools.product(
        _or_todays(question.servers),
        _or_todays(_in_blocks(question.blocks, workload, may_be_zero=False)),
        _or_todays(_in_blocks(question.offload_blocks, workload, may_be_zero=True)),
        _or_todays(question.routing),
    )
    setups = [
        base.changed(servers=servers, blocks=blocks, offload_blocks=tier, routing=routing)
        for servers, blocks, tier, routing in combinations
    ]
    if any(setup.routing == RECORDED and setup.servers != base.servers for setup in setups):
        known = f"this recording has {base.servers}" if workload.today else "a trace names none"
        raise UserError(
            f"recorded routing needs the recorded servers, and {known}. For another number, "
            f"give --routing {ROUND_ROBIN},{CACHE_AWARE}"
        )
    return setups


def _or_todays(values: Sequence[T]) -> Sequence[T | None]:
    return values or [None]


def _in_blocks(sizes: Sequence[Size], workload: Workload, *, may_be_zero: bool) -> list[int]:
    found = []
    for size in sizes:
        blocks = size.in_blocks(workload.block_size, workload.bytes_per_token)
        if blocks < _LEAST_BLOCKS and not (may_be_zero and size.amount == 0):
            raise UserError(
                f"{size.text} is less than {_LEAST_BLOCKS} blocks of {workload.block_size} tokens. "
                "A comma separates sizes, so write 1200 and not 1,200"
            )
        found.append(blocks)
    return found


def likely_changes(today: Setup) -> Iterator[tuple[str, Setup]]:
    """Single things that could be done about today's setup, each with its name."""
    is_sized = UNLIMITED not in today.blocks
    if today.servers > 1:
        yield "cache-aware routing", today.changed(routing=CACHE_AWARE)
    if is_sized:
        yield "twice the memory", today._replace(blocks=scaled(today.blocks, 2))
    if is_sized and not any(today.offload_blocks):
        tier = today._replace(offload_blocks=scaled(today.blocks, _NEW_TIER_FACTOR))
        yield f"a CPU tier of {_NEW_TIER_FACTOR} times the GPU cache", tier
    elif is_sized:
        if UNLIMITED not in today.offload_blocks:
            larger = scaled(today.offload_blocks, 2)
            yield "twice the offload tier", today._replace(offload_blocks=larger)
        yield "no offload tier", today.changed(offload_blocks=0)
    more_servers = today.changed(servers=2 * today.servers, routing=ROUND_ROBIN)
    yield "twice the servers, round-robin", more_servers


def likely_pairs(today: Setup) -> Iterator[tuple[str, Setup]]:
    """Cache-aware routing together with more hardware."""
    routed = today.changed(routing=CACHE_AWARE)
    if today.servers > 1 and UNLIMITED not in today.blocks:
        larger = routed._replace(blocks=scaled(today.blocks, 2))
        yield "cache-aware routing and twice the memory", larger
    yield "cache-aware routing and twice the servers", routed.changed(servers=2 * today.servers)
