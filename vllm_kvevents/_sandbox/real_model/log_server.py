"""Serves a log's requests on a real model's scheduler, and keeps the events that it publishes."""

from typing import Any

import msgspec
from vllm.sampling_params import SamplingParams
from vllm.v1.request import Request

from ..._cache.layout import EngineDescription
from ..._engine.plugin import register
from ..._errors import UserError
from ..._requests.modelled import Exchange
from ..._requests.token_text import as_token_ids
from ..replay.stepping import NEVER, SteppedScheduler
from .engine import describe, start_engine


class LogServer:
    """What a `VllmProcess` calls: `start` once, and then `serve`."""

    def start(self, model: str, flags: list[str]) -> EngineDescription:
        """Build the model's engine, with the plugin."""
        register()
        self._engine = start_engine(model, flags)
        config = self._engine.vllm_config
        if not config.cache_config.enable_prefix_caching:
            raise UserError(f"vLLM runs {model} with these flags without a prefix cache")
        if (ranks := config.parallel_config.data_parallel_size) > 1:
            raise UserError(
                f"a log is served by one engine, and these flags start {ranks}. Leave "
                f"--data-parallel-size out, and compare fleets with `plan --servers {ranks}`"
            )
        self._payloads: list[bytes] = []
        self._reply: list[int] = []
        scheduler = self._engine.scheduler
        scheduler.kv_event_publisher.publish = self._keep
        self._server = SteppedScheduler(scheduler, say=self._say)
        self._steps = 0
        return describe(self._engine)

    def serve(self, exchanges: list[Exchange]) -> list[list[bytes]]:
        """Serve the requests in turn. Returns the payloads that the engine published for each."""
        return list(map(self._serve, exchanges))

    def _serve(self, exchange: Exchange) -> list[bytes]:
        self._payloads = []
        self._reply = [*as_token_ids(exchange.reply), 0]
        room = self._engine.vllm_config.model_config.max_model_len - len(exchange.prompt)
        params = SamplingParams(
            max_tokens=min(len(self._reply), room),
            ignore_eos=True,
            skip_reading_prefix_cache=not exchange.reads_cache,
        )
        request = Request(
            exchange.request_id,
            as_token_ids(exchange.prompt),
            params,
            None,
            cache_salt=exchange.salt,
            block_hasher=self._engine.request_block_hasher,
        )
        server = self._server
        server.add(request, self._steps)
        while server.next_step != NEVER:
            self._steps = server.next_step
            server.step()
        if server.refused:
            raise UserError(f"the cache is too small for the request {exchange.request_id!r}")
        server.started.clear()
        server.ended.clear()
        return self._payloads

    def _say(self, request: Any, count: int) -> list[int]:
        return self._reply[request.num_output_tokens : request.num_output_tokens + count]

    def _keep(self, batch: Any) -> None:
        self._payloads.append(msgspec.msgpack.encode(batch))
