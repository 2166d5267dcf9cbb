"""What a user asks of `plan`, and of the gate of `check`."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

from .._errors import UserError

MAX_SCENARIOS = 256


class Size(NamedTuple):
    """The size of a cache, and the text that the size was read from."""

    amount: float
    unit: Literal["blocks", "tokens", "bytes"]
    text: str


class Question(NamedTuple):
    """The lists of values to cross. An empty list stands for today's value."""

    servers: Sequence[int] = ()
    blocks: Sequence[Size] = ()
    offload_blocks: Sequence[Size] = ()
    routing: Sequence[str] = ()
    flags: Sequence[str] = ()

    def check(self) -> None:
        """Raise a `UserError` if the lists cross into too many scenarios."""
        count = math.prod(len(values) or 1 for values in self)
        if count > MAX_SCENARIOS:
            raise UserError(
                f"these lists make {count:,} scenarios, and the limit is {MAX_SCENARIOS}"
            )


class Limits(NamedTuple):
    """The least hit rate in percent, and the most points that it may be below a baseline's."""

    min_hit_rate: float | None = None
    max_drop: float | None = None
