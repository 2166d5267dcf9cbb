"""The settings that a workload is replayed under."""

from typing import NamedTuple

RECORDED = "recorded"
ROUND_ROBIN = "round-robin"
CACHE_AWARE = "cache-aware"
ROUTINGS = (RECORDED, ROUND_ROBIN, CACHE_AWARE)

UNLIMITED = 1 << 60  # blocks


# Flags of `vllm serve`, each as its name without the dashes and its value as text.
Flags = tuple[tuple[str, str], ...]


class Setup(NamedTuple):
    """A fleet. Each size is there once for each server, also for one that was replaced.

    Attributes:
        servers: how many it has at a time.
        blocks: vLLM's `num_gpu_blocks`.
        offload_blocks: the size of the CPU tier, or 0 for none.
        routing: one of `ROUTINGS`.
        flags: those that differ from today's.
    """

    servers: int
    blocks: tuple[int, ...]
    offload_blocks: tuple[int, ...]
    routing: str
    flags: Flags = ()

    def changed(
        self,
        *,
        servers: int | None = None,
        blocks: int | None = None,
        offload_blocks: int | None = None,
        routing: str | None = None,
    ) -> "Setup":
        """This setup with the given changes. Another number of servers get today's mean size."""
        count = servers or self.servers

        def sizes(given: int | None, present: tuple[int, ...]) -> tuple[int, ...]:
            if count == self.servers:
                return present if given is None else (given,) * len(present)
            return (mean_size(present) if given is None else given,) * count

        if routing is None:
            is_lost = self.routing == RECORDED and count != self.servers
            routing = ROUND_ROBIN if is_lost else self.routing
        tiers = sizes(offload_blocks, self.offload_blocks)
        return Setup(count, sizes(blocks, self.blocks), tiers, routing, self.flags)


def mean_size(sizes: tuple[int, ...]) -> int:
    """One size that stands for those of all servers."""
    return UNLIMITED if UNLIMITED in sizes else round(sum(sizes) / len(sizes))


def scaled(sizes: tuple[int, ...], factor: int) -> tuple[int, ...]:
    """Each size times `factor`."""
    return tuple(min(UNLIMITED, size * factor) for size in sizes)
