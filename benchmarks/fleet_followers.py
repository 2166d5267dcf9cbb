"""The programs that `benchmarks.fleet` measures. Each reads its servers as JSON from a file.

For each line on its input, a follower prints how many servers or prompts it has taken in.
"""

import asyncio
import json
import sys
import threading
from collections.abc import Callable
from pathlib import Path

from tests.plain.servers import BLOCK_SIZE, Addresses, prompt_tokens
from vllm_kvevents import AsyncSubscriber, CacheMirror, Health, Subscriber
from vllm_kvevents.updates import Batch, Update


class _Tally:
    def __init__(self) -> None:
        self._mirror = CacheMirror()
        self._batches = 0
        threading.Thread(target=_answer, args=(self._count,), daemon=True).start()

    def take(self, update: Update) -> None:
        self._mirror.apply(update)
        self._batches += isinstance(update, Batch)

    def _count(self, question: str, number: int) -> int:
        if question == "servers":
            return [self._mirror.health(each) for each in self._mirror.streams()].count(
                Health.EXACT
            )
        return self._batches


def _answer(count: Callable[[str, int], int]) -> None:
    for line in sys.stdin:
        question, number = line.split()
        print(count(question, int(number)), flush=True)


def blocking(servers: list[Addresses]) -> None:
    tally = _Tally()
    for update in Subscriber([each.url for each in servers], tokens=False):
        tally.take(update)


async def with_asyncio(servers: list[Addresses]) -> None:
    tally = _Tally()
    async for update in AsyncSubscriber([each.url for each in servers], tokens=False):
        tally.take(update)


def dynamo(servers: list[Addresses]) -> None:
    from tests.peers.dynamo import SelectionService

    service = SelectionService(indexer_threads=1)
    runner = asyncio.Runner()

    async def add_workers() -> None:
        for number, server in enumerate(servers, 1):
            worker = dict(worker_id=number, endpoint=server.url, max_num_batched_tokens=8192)
            events = dict(block_size=BLOCK_SIZE, kv_events_endpoint=server.live)
            await service.upsert_worker({**worker, **events})

    async def count(question: str, number: int) -> int:
        if question == "servers":
            return len(servers)
        # It has no count of batches, but can say whether it holds the last prompt.
        scores = await service.overlap_scores({"token_ids": prompt_tokens(number - 1)})
        return number if any(each["device_blocks"] for each in scores["workers"]) else 0

    runner.run(add_workers())
    _answer(lambda question, number: runner.run(count(question, number)))


if __name__ == "__main__":
    name, path = sys.argv[1:]
    addresses = [Addresses(*each) for each in json.loads(Path(path).read_text())]
    if name == "AsyncSubscriber":
        asyncio.run(with_asyncio(addresses))
    else:
        {"Subscriber": blocking, "Dynamo": dynamo}[name](addresses)
