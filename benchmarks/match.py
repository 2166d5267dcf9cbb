"""`CacheMirror.match` beside Dynamo's `overlap_scores`, on the same streams and prompts.

python -m benchmarks.match
"""

import asyncio
import statistics
import time
from collections.abc import Awaitable, Callable

import numpy as np
import zmq
from msgspec import msgpack

from tests.peers.dynamo import BLOCK_SIZE, SelectionService
from vllm_kvevents import CacheMirror, HashScheme, block_hashes
from vllm_kvevents.schema import decode
from vllm_kvevents.updates import Batch, StreamId, Synced

PROMPT_BLOCKS = 500
OTHER_PROMPTS = 4  # on each stream
ROUNDS = 200


def prompt(seed: int) -> list[int]:
    return (
        np.random.default_rng(seed).integers(150_000, size=PROMPT_BLOCKS * BLOCK_SIZE + 1).tolist()
    )


PROMPTS = {"held whole by all": prompt(0), "held in part by all": prompt(1), "new": prompt(2)}


def payload(number: int, streams: int) -> bytes:
    """All that one stream holds. Each has a different share of the second prompt."""
    share = PROMPT_BLOCKS * (number + 1) // streams * BLOCK_SIZE
    others = [prompt(10 + OTHER_PROMPTS * number + each) for each in range(OTHER_PROMPTS)]
    events = []
    for tokens in (prompt(0), prompt(1)[:share], *others):
        hashes = block_hashes(tokens, HashScheme(BLOCK_SIZE))
        fields = dict(type="BlockStored", block_hashes=hashes, parent_block_hash=None)
        fields.update(token_ids=tokens[: len(hashes) * BLOCK_SIZE], block_size=BLOCK_SIZE)
        events.append({**fields, "lora_id": None, "medium": "GPU", "lora_name": None})
    return msgpack.encode([0.0, events, 0])


async def fill(streams: int, dynamo: SelectionService) -> CacheMirror:
    mirror = CacheMirror()
    for number in range(streams):
        sent = payload(number, streams)
        stream = StreamId(str(number))
        mirror.apply(Synced(stream))
        mirror.apply(Batch(stream, 0, decode(sent)))
        with zmq.Context.instance().socket(zmq.XPUB) as engine:
            port = engine.bind_to_random_port("tcp://127.0.0.1")
            worker = dict(worker_id=number, endpoint="http://127.0.0.1:1", block_size=BLOCK_SIZE)
            worker.update(max_num_batched_tokens=8192, kv_events_endpoint=f"tcp://127.0.0.1:{port}")
            await dynamo.upsert_worker(worker)
            await asyncio.to_thread(engine.recv)
            engine.send_multipart([b"", bytes(8), sent])
    return mirror


async def medians(*calls: Callable[[], Awaitable[object]]) -> list[float]:
    """Milliseconds of wall time, since Dynamo works on threads of its own. The calls alternate."""
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(ROUNDS):
        for call, its_times in zip(calls, times, strict=True):
            started = time.perf_counter()
            await call()
            its_times.append(1000 * (time.perf_counter() - started))
    return list(map(statistics.median, times))


async def compare(streams: int) -> None:
    dynamo = SelectionService(indexer_threads=1)
    mirror = await fill(streams, dynamo)
    await asyncio.sleep(2)
    for name, tokens in PROMPTS.items():

        async def ours(tokens: list[int] = tokens) -> list[int | None]:
            return [match.tokens for match in mirror.match(tokens).values()]

        async def theirs(tokens: list[int] = tokens) -> list[int]:
            workers = (await dynamo.overlap_scores({"token_ids": tokens}))["workers"]
            return [worker["device_blocks"] * BLOCK_SIZE for worker in workers]

        if sorted(filter(None, await ours())) != sorted(filter(None, await theirs())):
            raise SystemExit(f"the two disagree on the prompt that is {name}")
        mine, peer = await medians(ours, theirs)
        print(f"{streams:7} {name:<22} {mine:7.2f} {peer:7.2f} {mine / peer:6.2f}", flush=True)
    hashes = block_hashes(PROMPTS["held whole by all"], HashScheme(BLOCK_SIZE))

    async def leading_blocks() -> object:
        return mirror.longest_prefix(hashes)

    print(f"{streams:7} longest_prefix, whole  {(await medians(leading_blocks))[0]:7.3f}")
    dynamo.shutdown()


def main() -> None:
    print("\nstreams prompt of 8,000 tokens  ms: ours  Dynamo  ratio")
    for streams in (4, 64, 256):
        asyncio.run(compare(streams))


if __name__ == "__main__":
    main()
