"""vLLM's whole engine core for a real model, for `fleet.serve_on`. It needs `real_engines`."""

import itertools

import msgspec
from vllm.sampling_params import SamplingParams
from vllm.v1.request import Request

from vllm_kvevents._engine.plugin import register
from vllm_kvevents._sandbox.real_model.engine import describe, start_engine


class CoreEngine:
    """Has what a fleet needs of the harness's `Engine`. vLLM's own loop makes each step."""

    def __init__(self, model, flags):
        register()
        self._core = start_engine(str(model), flags)
        self._names = map(str, itertools.count())
        self._payloads = []
        self.description = describe(self._core)
        self.scheduler = self._core.scheduler
        self.hash_size = self.scheduler.hash_block_size
        self.scheduled = None
        self.scheduler.kv_event_publisher.publish = self._keep
        schedule = self.scheduler.schedule

        def schedule_and_note(*args, **kwargs):
            self.scheduled = schedule(*args, **kwargs)
            return self.scheduled

        self.scheduler.schedule = schedule_and_note

    def request(self, tokens, *, outputs):
        params = SamplingParams(max_tokens=outputs, ignore_eos=True)
        hasher = self._core.request_block_hasher
        return Request(next(self._names), tokens, params, None, block_hasher=hasher)

    @property
    def busy(self):
        return self.scheduler.has_requests() or bool(self._core.batch_queue)

    def advance(self):
        self._core.step_fn()

    def receive(self):
        payloads, self._payloads = self._payloads, []
        return payloads

    def _keep(self, batch):
        self._payloads.append(msgspec.msgpack.encode(batch))
