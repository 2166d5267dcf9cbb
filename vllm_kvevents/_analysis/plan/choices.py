"""The setups to replay: those that were asked for, or else those that an operator would try."""

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple, TypeVar

import msgspec

from ..._cache.layout import EngineDescription
from ..._errors import UserError
from ..accounting.accountant import MAX_STREAMS
from .engines import doubles_in_8_bits, other_connectors, tier_block_bytes
from .on_scheduler import Tried
from .setups import CACHE_AWARE, RECORDED, ROUND_ROBIN, ROUTINGS, UNLIMITED, Setup, scaled
from .workload import Workload

_MAX_BLOCKS = 1 << 40
_SIZE = re.compile(r"(?P<number>(?:0|[1-9][0-9_]{0,18})(?:\.[0-9]{1,9})?) ?(?P<unit>[a-z ]*)")
_COUNT_UNIT = re.compile(r"(?P<scale>[km]?) ?(?P<noun>|blocks?|t|tok|tokens?)")
_SCALES = {"": 1, "k": 10**3, "m": 10**6}
_BYTES: dict[str, int] = {
    "b": 1,
    **{f"{letter}b": 1000**power for power, letter in enumerate("kmgt", 1)},
    **{f"{letter}ib": 1024**power for power, letter in enumerate("kmgt", 1)},
    **{f"{letter}i": 1024**power for power, letter in enumerate("kmgt", 1)},
}
T = TypeVar("T")

MAX_SCENARIOS = 256
_LEAST_BLOCKS = 2  # vLLM keeps one back
_NEW_TIER_FACTOR = 4
_ROUTER = "a router that follows the caches, and a less even load"
_TIER = "CPU memory, and the time that a load takes"
_SERVERS = "twice the GPUs"

# A trace names no setup, so its scenarios start from this one.
ONE_UNLIMITED_SERVER = Setup(1, (UNLIMITED,), (0,), ROUND_ROBIN)


class Size(NamedTuple):
    """An amount, and the text that it was read from."""

    amount: float
    unit: Literal["blocks", "tokens", "bytes"]
    text: str

    def in_blocks(self, block_size: int, bytes_per_token: float | None) -> int:
        """The whole blocks that fit.

        Raises:
            UserError: it is in bytes and a token's bytes are unknown, or it is too large.
        """
        if self.amount == UNLIMITED:
            return UNLIMITED
        per_block: float = 1 if self.unit == "blocks" else block_size
        if self.unit == "bytes":
            if bytes_per_token is None:
                raise UserError(
                    f"{self.text} needs the bytes that a token takes, and the input does not say. "
                    "Give --bytes-per-token, such as 128KiB for Llama 3.1 8B in 16 bits"
                )
            per_block *= bytes_per_token
        blocks = int(self.amount / per_block)
        if blocks > _MAX_BLOCKS:
            raise UserError(f"{self.text} is over {_MAX_BLOCKS:,} blocks. Give `unlimited`")
        return blocks


def parse_size(text: str) -> Size:
    """Read a size such as "4000", "2M tokens", "64GiB" or "unlimited".

    Raises:
        ValueError: it is no size.
    """
    text = text.strip()
    if text.lower() == "unlimited":
        return Size(UNLIMITED, "blocks", text)
    size = _SIZE.fullmatch(text.lower())
    if size:
        number = float(size["number"].replace("_", ""))
        if size["unit"] in _BYTES:
            return Size(number * _BYTES[size["unit"]], "bytes", text)
        unit = _COUNT_UNIT.fullmatch(size["unit"])
        if unit and (unit["scale"] or number.is_integer()):
            amount = round(number * _SCALES[unit["scale"]])
            return Size(amount, "tokens" if unit["noun"].startswith("t") else "blocks", text)
    raise ValueError(
        f"{text!r} is not a size such as 4000 (blocks), 2Mtokens, 64GiB or unlimited. "
        "A comma separates sizes, so write 4000 and not 4,000"
    )


def parse_bytes(text: str) -> float:
    """Read a positive number of bytes, such as "131072" or "128KiB".

    Raises:
        ValueError: it is none.
    """
    size = _SIZE.fullmatch(text.strip().lower())
    if size and (size["unit"] or "b") in _BYTES:
        amount = float(size["number"].replace("_", "")) * _BYTES[size["unit"] or "b"]
        if amount >= 1:
            return amount
    raise ValueError(f"{text!r} is not a number of bytes such as 131072 or 128KiB")


class Question(NamedTuple):
    """Lists to cross. An empty one stands for today's value."""

    servers: Sequence[int] = ()
    blocks: Sequence[Size] = ()
    offload_blocks: Sequence[Size] = ()
    routing: Sequence[str] = ()
    flags: Sequence[str] = ()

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


def asked_setups(question: Question, workload: Workload, tried: Sequence[Tried]) -> list[Setup]:
    """Every combination of the question's values, in its order. `tried` stands for its flags."""
    base = workload.today or ONE_UNLIMITED_SERVER
    combinations = itertools.product(
        _or_todays(question.servers),
        _or_todays(_in_blocks(question.blocks, workload, is_tier=False)),
        _or_todays(_in_blocks(question.offload_blocks, workload, is_tier=True)),
        _or_todays(question.routing),
        tried or [Tried()],
    )
    setups = [
        flags.applied_to(
            base.changed(servers=servers, blocks=blocks, offload_blocks=tier, routing=routing)
        )
        for servers, blocks, tier, routing, flags in combinations
    ]
    if any(setup.routing == RECORDED and setup.servers != base.servers for setup in setups):
        known = f"this recording has {base.servers}" if workload.today else "a trace names none"
        raise UserError(
            f"recorded routing needs the recorded servers, and {known}. For another number, "
            f"give --routing {ROUND_ROBIN},{CACHE_AWARE}"
        )
    return setups


def question_warnings(question: Question, workload: Workload) -> Iterator[str]:
    """Where the question may not mean what it seems to."""
    has_bytes = any(size.unit == "bytes" for size in question.offload_blocks)
    if has_bytes and tier_bytes_per_token(workload) is None:
        yield (
            "the engines do not say how many copies of a block their GPUs would keep in a CPU "
            "tier, so its bytes are read as those of one copy. Upgrade their plugin"
        )
    tried = " ".join(question.flags).replace("_", "-")
    sets_connector = "--kv-offloading-size" in tried or "--kv-transfer-config" in tried
    if sets_connector and (names := other_connectors(workload.engines)):
        yield (
            "--kv-offloading-size and --kv-transfer-config replace the servers' "
            f"{' and '.join(names)}, and vLLM gives no error. Two connectors need a MultiConnector"
        )


def described_engines(workload: Workload) -> list[EngineDescription]:
    """The workload's engines. One that does not give a block's bytes gets the workload's."""
    block_bytes = round((workload.bytes_per_token or 0) * workload.block_size)
    return [
        msgspec.structs.replace(engine, block_bytes=engine.block_bytes or block_bytes)
        for engine in workload.engines
    ]


def tier_bytes_per_token(workload: Workload) -> float | None:
    """The memory that a token takes in one engine's CPU tier. None if that cannot be known."""
    sizes = [tier_block_bytes(engine) or 0 for engine in described_engines(workload)]
    return max(sizes) / workload.block_size if sizes and all(sizes) else None


def _or_todays(values: Sequence[T]) -> Sequence[T | None]:
    return values or [None]


def _in_blocks(sizes: Sequence[Size], workload: Workload, *, is_tier: bool) -> list[int]:
    token_bytes = (tier_bytes_per_token(workload) if is_tier else None) or workload.bytes_per_token
    found = []
    for size in sizes:
        blocks = size.in_blocks(workload.block_size, token_bytes)
        if blocks < _LEAST_BLOCKS and not (is_tier and size.amount == 0):
            raise UserError(
                f"{size.text} is less than {_LEAST_BLOCKS} blocks of {workload.block_size} tokens. "
                "A comma separates sizes, so write 1200 and not 1,200"
            )
        found.append(blocks)
    return found


class Option(NamedTuple):
    """Something that could be done about today's setup."""

    name: str
    cost: str
    setup: Setup


def _cost_of_memory(engines: Sequence[EngineDescription]) -> str:
    if doubles_in_8_bits(engines):
        return "GPU memory: larger GPUs, or a cache in 8 bits"
    return "GPU memory: larger GPUs"


def likely_changes(
    today: Setup, engines: Sequence[EngineDescription], *, knows_tier: bool
) -> Iterator[Option]:
    """Single changes of routing or hardware. A tier with unknown rules keeps its size."""
    is_sized = UNLIMITED not in today.blocks
    if today.servers > 1:
        yield Option("cache-aware routing", _ROUTER, today.changed(routing=CACHE_AWARE))
    if is_sized:
        doubled = today._replace(blocks=scaled(today.blocks, 2))
        yield Option("twice the memory", _cost_of_memory(engines), doubled)
    if is_sized and not any(today.offload_blocks):
        tier = today._replace(offload_blocks=scaled(today.blocks, _NEW_TIER_FACTOR))
        yield Option(f"a CPU tier of {_NEW_TIER_FACTOR} times the GPU cache", _TIER, tier)
    elif is_sized:
        if UNLIMITED not in today.offload_blocks and knows_tier:
            larger = today._replace(offload_blocks=scaled(today.offload_blocks, 2))
            yield Option("twice the offload tier", _TIER, larger)
        yield Option("no offload tier", "none", today.changed(offload_blocks=0))
    more_servers = today.changed(servers=2 * today.servers, routing=ROUND_ROBIN)
    yield Option("twice the servers, round-robin", _SERVERS, more_servers)


def likely_pairs(today: Setup, engines: Sequence[EngineDescription]) -> Iterator[Option]:
    """Cache-aware routing together with more hardware."""
    routed = today.changed(routing=CACHE_AWARE)
    if today.servers > 1 and UNLIMITED not in today.blocks:
        larger = routed._replace(blocks=scaled(today.blocks, 2))
        cost = f"a router, and {_cost_of_memory(engines)}"
        yield Option("cache-aware routing and twice the memory", cost, larger)
    more = routed.changed(servers=2 * today.servers)
    yield Option("cache-aware routing and twice the servers", f"a router, and {_SERVERS}", more)
