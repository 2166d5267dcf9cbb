"""The mirror's speed and memory, and the time to build a snapshot, each beside a peer.

python -m benchmarks.subscriber TRACE.jsonl
"""

import argparse
import gc
import multiprocessing
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil
from msgspec import msgpack
from vllm.distributed import kv_events

from vllm_kvevents import CacheMirror, schema
from vllm_kvevents._fast_decoders import decode_without_tokens
from vllm_kvevents._publish.snapshot_worker import SnapshotKeeper
from vllm_kvevents.updates import Batch, StreamId

from .stream import payloads

STREAM = StreamId("engine")
SNAPSHOT_BLOCKS = 375_000
Consume = Callable[[bytes], None]


def counting_dict() -> Consume:
    """The peer: vLLM's typed decoder, and a dict of copies."""
    decode = msgpack.Decoder(kv_events.KVEventBatch).decode
    copies: dict[int, int] = {}

    def consume(payload: bytes) -> None:
        for event in decode(payload).events:
            if isinstance(event, kv_events.BlockStored):
                for block_hash in event.block_hashes:
                    copies[block_hash] = copies.get(block_hash, 0) + 1
            elif isinstance(event, kv_events.BlockRemoved):
                for block_hash in event.block_hashes:
                    if (count := copies.pop(block_hash)) > 1:
                        copies[block_hash] = count - 1

    return consume


def mirror(decode: Callable[[bytes], schema.KVEventBatch] = schema.decode) -> Consume:
    apply = CacheMirror().apply
    return lambda payload: apply(Batch(STREAM, 0, decode(payload)))


def best_seconds(runs: dict[str, Callable[[], object]], rounds: int = 7) -> dict[str, float]:
    best = dict.fromkeys(runs, float("inf"))
    for _ in range(rounds):
        for name, run in runs.items():
            started = time.process_time()
            run()
            best[name] = min(best[name], time.process_time() - started)
    return best


def speed(stream: list[bytes]) -> None:
    blocks = sum(len(e.block_hashes) for p in stream for e in schema.decode(p).events)
    best = best_seconds(
        {
            "vLLM's decoder, counting dict": lambda: list(map(counting_dict(), stream)),
            "mirror": lambda: list(map(mirror(), stream)),
            "mirror, tokens=False": lambda: list(map(mirror(decode_without_tokens), stream)),
        }
    )
    peer = next(iter(best.values()))
    print(f"\n{'decode and mirror':<32} {'blocks/CPU s':>13} {'/peer':>6}")
    for name, seconds in best.items():
        print(f"{name:<32} {blocks / seconds:13,.0f} {peer / seconds:6.2f}", flush=True)


def _churn(blocks: int, turnovers: int) -> Iterator[bytes | None]:
    """Fill a cache and replace it again and again. None marks the end of each round."""

    def hashes(start: int) -> list[int]:
        return [(n * 0x9E3779B97F4A7C15) % 2**64 for n in range(start, start + 1000)]

    for start in range(0, blocks * (turnovers + 1), 1000):
        events = [kv_events.BlockRemoved(hashes(start - blocks), "GPU")] if start >= blocks else []
        events.append(kv_events.BlockStored(hashes(start), None, [], 0, None, "GPU", None))
        yield msgpack.encode(kv_events.KVEventBatch(0.0, events))
        if (start + 1000) % blocks == 0:
            yield None


def _bytes_per_block(make: Callable[[], Consume], blocks: int) -> list[float]:
    process, consume, samples = psutil.Process(), make(), []
    before = process.memory_info().rss
    for payload in _churn(blocks, turnovers=3):
        if payload is None:
            samples.append((process.memory_info().rss - before) / blocks)
        else:
            consume(payload)
    return samples


def memory() -> None:
    print(f"\n{'resident bytes a block':<32} filled, then after 1, 2 and 3 turnovers")
    for blocks in (1_000_000, 10_000_000):
        with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as fresh:
            peer, ours = (
                fresh.apply(_bytes_per_block, (m, blocks)) for m in (counting_dict, mirror)
            )
        for name, row in (("counting dict", peer), ("mirror", ours)):
            print(f"{f'{blocks:,} {name}':<32}", *(f"{size:6.0f}" for size in row))
        print(f"{'mirror/peer':<32}", *(f"{a / b:6.2f}" for a, b in zip(ours, peer, strict=True)))


def snapshot(stream: list[bytes]) -> None:
    keeper = SnapshotKeeper()
    for payload in stream:
        keeper.apply(payload)

    def build() -> list[bytes]:
        batches = keeper.store.state().snapshot()
        return [msgpack.encode((0.0, events, 0, bytes(16))) for events in batches]

    decoded = [msgpack.decode(payload, type=kv_events.KVEventBatch) for payload in build()]
    best = best_seconds({"build": build, "encode": lambda: list(map(msgpack.encode, decoded))})
    print(
        f"\nsnapshot of {keeper.cache.num_blocks():,} blocks: {best['build'] * 1000:.0f} ms, "
        f"over {best['encode'] * 1000:.0f} ms to encode them: {best['build'] / best['encode']:.2f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path, help="a trace in Mooncake's format")
    parser.add_argument("--requests", type=int, default=1000, help="how many of its first rows")
    args = parser.parse_args()
    gc.freeze()
    memory()  # first, while the heap has no free room to hide growth in
    stream = payloads(args.trace, args.requests, SNAPSHOT_BLOCKS + 1)
    speed(stream)
    snapshot(stream)


if __name__ == "__main__":
    main()
