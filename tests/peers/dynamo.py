"""Dynamo's own indexer, in this process."""

import asyncio
import os

os.environ.setdefault("DYN_LOG", "error")

from dynamo._core import SelectionService

BLOCK_SIZE = 16


class Dynamo:
    def __init__(self, endpoint, replay=None, block_size=BLOCK_SIZE):
        self._service = SelectionService(indexer_threads=1)
        self._runner = asyncio.Runner()
        worker = dict(worker_id=1, endpoint="http://127.0.0.1:1", max_num_batched_tokens=8192)
        events = dict(block_size=block_size, kv_events_endpoint=endpoint, replay_endpoint=replay)
        self._call(self._service.upsert_worker, {**worker, **events})

    def _call(self, method, argument):
        async def call():
            return await method(argument)

        return self._runner.run(call())

    def overlap(self, prompt, blocks="device_blocks"):
        scores = self._call(self._service.overlap_scores, {"token_ids": list(prompt)})
        return sum(worker[blocks] for worker in scores["workers"])

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self._service.shutdown()
        self._runner.close()
