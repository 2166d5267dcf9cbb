"""Cache sizes as people give them: in blocks, tokens or bytes."""

import re
from typing import Literal, NamedTuple

from ..._errors import UserError
from .setups import UNLIMITED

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
