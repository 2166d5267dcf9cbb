"""What a replay asks of vLLM's own scheduler."""

import json
import shlex
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from msgspec.structs import replace

from ..._cache.layout import EngineDescription, GroupManager
from ..._errors import UserError
from ..._requests.workload import Flags, Setup, Workload

FULL = "FullAttentionManager"
WINDOW = "SlidingWindowManager"
MAMBA = "MambaManager"
SANDBOX_LAYOUTS = {
    "full": (FULL,),
    "sliding": (FULL, WINDOW),
    "mamba": (FULL, MAMBA),
    "sliding-first": (WINDOW, FULL),  # as in gpt-oss and Gemma 3
}
SANDBOX_WINDOW_BLOCKS = 4
_CHECKPOINT_GRID = "prefill_checkpoint_alignment"


class ReplayError(UserError):
    """The processes that run vLLM's scheduler failed. The message says how."""


class ParsedFlags(NamedTuple):
    """Flags that vLLM has accepted, and the sizes that the flags set."""

    flags: Flags = ()
    blocks: int | None = None
    offload_blocks: int | None = None

    def applied_to(self, setup: Setup) -> Setup:
        """The setup with these flags."""
        resized = setup.changed(blocks=self.blocks, offload_blocks=self.offload_blocks)
        return resized._replace(flags=self.flags)


class Served(NamedTuple):
    """What vLLM's schedulers did with a workload.

    Attributes:
        hit_tokens: the hit of each request that counts, by the request's index.
        fills: by index, how full a request's server was, if that server began warm.
        imbalance: the busiest server's requests, over the mean.
        filled: some GPU cache came to evict.
        refused: how many requests were too long for their cache.
        error: why the setup could not be replayed, if it could not.
    """

    hit_tokens: Mapping[int, int] = {}
    fills: Mapping[int, float] = {}
    imbalance: float = 1.0
    filled: bool = True
    refused: int = 0
    error: str | None = None


class Schedulers(Protocol):
    """vLLM with no model. The methods raise a `UserError` if vLLM cannot be run."""

    def release(self) -> str:
        """The version that is installed."""

    def read_flags(self, text: str, engine: EngineDescription, block_size: int) -> ParsedFlags:
        """Parse flags for this engine, or raise a `UserError` that names a flag."""

    def replay(
        self, workload: Workload, setups: Sequence[Setup], progress: Callable[[float], None]
    ) -> list[Served]:
        """Serve the workload under each setup."""


def as_words(flags: Flags) -> list[str]:
    """The flags as they go on the command line of `vllm serve`."""
    switches = {"true": "--", "false": "--no-"}
    words = []
    for name, value in flags:
        words += [switches[value] + name] if value in switches else [f"--{name}", value]
    return words


def as_flags(flags: Flags) -> str:
    """The flags to paste into a shell."""
    return shlex.join(as_words(flags))


def as_json(config: dict[str, Any]) -> str:
    """A flag's JSON value, as one word."""
    return json.dumps(config, separators=(",", ":"))


def with_match_unit(engine: EngineDescription, unit: int) -> EngineDescription:
    """The engine as vLLM would build it with `--prefix-match-unit`.

    Some Mamba kernels keep their checkpoints on the grid of the hits. The flag makes that grid
    finer, so a tail's state takes no further step, and no further block.
    """
    managers = []
    for manager in engine.managers:
        if manager.params.get(_CHECKPOINT_GRID) == manager.block_size:
            manager = replace(manager, params=manager.params | {_CHECKPOINT_GRID: unit})
        managers.append(manager)
    return replace(engine, managers=tuple(managers))


def sandbox_engine(layout: str, block_size: int, block_bytes: int) -> EngineDescription:
    """An engine with one of `SANDBOX_LAYOUTS`, and vLLM's defaults for a large GPU."""
    window = {"sliding_window": SANDBOX_WINDOW_BLOCKS * block_size}
    managers = tuple(
        GroupManager(name, block_size, window if name == WINDOW else {})
        for name in SANDBOX_LAYOUTS[layout]
    )
    settings = {"max_num_batched_tokens": 8192, "max_num_seqs": 1024, "async_scheduling": True}
    return EngineDescription("", "", 0, None, settings, managers, block_bytes, block_bytes)
