"""The run of a log on a real model: its requests, served one at a time by that model's engine.

The engine is vLLM's own, with no GPU. It sends the events of a real server, so the analysis reads
this run as it reads a recording.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

from msgspec.structs import replace

from .._cache.layout import EngineDescription
from .._errors import UserError
from .._recording.excerpt import Item
from ..schema import BlockRemoved, BlockStored, KVEventBatch, decode
from ..updates import Batch, StreamId, Synced
from .logs.log import Log
from .request import Request
from .run import Counters
from .streams import StreamRun
from .unlimited import missing_share

_TOKENS_IN_ONE_CALL = 200_000


class Exchange(NamedTuple):
    """A request for the engine, and what the model says to it.

    Attributes:
        request_id: the request's id.
        prompt: the prompt's tokens, as from `as_text`.
        reply: the reply's tokens but for the last, which is never computed.
        salt: the cache salt.
        reads_cache: False if the request never hits.
    """

    request_id: str
    prompt: str
    reply: str
    salt: str | None
    reads_cache: bool


class RunningEngine(Protocol):
    """A real model's engine, whose cache is empty at first."""

    description: EngineDescription

    def serve(self, exchanges: list[Exchange]) -> list[list[bytes]]:
        """Serve the requests in turn. Returns the payloads that the engine published for each."""


class Deployment(Protocol):
    """A model on a kind of GPU, with flags of `vllm serve`."""

    model: str
    gpu: str

    def default_tokenizer(self) -> str:
        """The tokenizer that renders text as this deployment does, or else a `UserError`."""

    def start(self) -> AbstractContextManager[RunningEngine]:
        """Start the engine, or raise a `UserError` that says why the model cannot be built."""


def describe_cache(engine: EngineDescription, gpu: str) -> str:
    """The size of the engine's pool and of its hits, as a clause."""
    gpus = engine.settings["world_size"]
    is_given = any(map(engine.settings.get, ("num_gpu_blocks_override", "kv_cache_memory_bytes")))
    size = f"{engine.blocks:,} blocks ({engine.blocks * engine.block_bytes / 2**30:,.1f} GiB a GPU)"
    pool = f"{size}, as the flags say" if is_given else f"an estimated {size}"
    assert engine.layout is not None
    return (
        f"on {gpus} x {gpu}, the KV cache has {pool}, "
        f"and a hit is a multiple of {engine.layout.hit_unit:,} tokens"
    )


class ModelledRun(StreamRun):
    """Each reading starts an engine. Its events get the log's times and names."""

    has_tokens = True

    def __init__(
        self, log: Log, deployment: Deployment, history: int, progress: Callable[[float], None]
    ) -> None:
        super().__init__(history)
        self.name = log.name
        self.modelled_as = deployment.model
        self._log = log
        self._deployment = deployment
        self._progress = progress
        self._too_long = 0

    def _items(self) -> Iterator[Item]:
        stream = StreamId(self._deployment.model)
        seq = 0
        served = 0
        with self._deployment.start() as engine:
            self._engine = engine.description
            requests = self._requests_that_fit()
            yield Item(Synced(stream))
            for some in _in_chunks(requests):
                all_payloads = engine.serve(list(map(_exchange_of, some)))
                for request, payloads in zip(some, all_payloads, strict=True):
                    for payload in payloads:
                        yield Item(Batch(stream, seq, _as_in_the_log(decode(payload), request)))
                        seq += 1
                served += len(some)
                self._progress(served / len(requests))

    def _requests_that_fit(self) -> list[Request]:
        """vLLM refuses a prompt that leaves no room for a reply."""
        limit = self._engine.settings["max_model_len"]
        fitting = [request for request in self._log.requests if request.prompt_tokens < limit]
        if not fitting:
            raise UserError(f"no prompt of {self.name} fits the model's {limit:,} tokens")
        self._too_long = len(self._log.requests) - len(fitting)
        return fitting

    def _conclude(self) -> None:
        log = self._log
        self.read_as = [
            f"a log, served one request at a time by {self._deployment.model}",
            describe_cache(self._engine, self._deployment.gpu),
            *log.omissions(),
        ]
        if len(log.models) > 1:
            self.read_as.append(f"the log's {len(log.models):,} models are all taken for this one")
        if unknown := sum(map(_has_reply_of_unknown_text, log.requests)):
            self.read_as.append(
                f"the log has only the length of {unknown:,} replies, which take no room here"
            )
        self.flaws = list(log.flaws)
        if self._too_long:
            self.flaws.append(
                f"{self._too_long:,} of {len(log.requests):,} prompts are left out, which are too "
                f"long for the model's {self._engine.settings['max_model_len']:,} tokens"
            )
        served_share = 1 - self._too_long / len(log.requests)
        self.losses.missing_share = 1 - served_share * (1 - missing_share(log))
        reported = Counters()
        for request in log.requests:
            reported = reported.with_report_of(request)
        self.reported = reported if reported.requests else None


def _has_reply_of_unknown_text(request: Request) -> bool:
    return not request.later_text and (request.output_tokens or 0) > 1


def _in_chunks(requests: list[Request]) -> Iterator[list[Request]]:
    chunk: list[Request] = []
    tokens = 0
    for request in requests:
        chunk.append(request)
        tokens += request.prompt_tokens
        if tokens >= _TOKENS_IN_ONE_CALL:
            yield chunk
            chunk, tokens = [], 0
    if chunk:
        yield chunk


def _exchange_of(request: Request) -> Exchange:
    content = request.content()  # so that a hit ends where images differ
    prompt, reply = content[: request.prompt_tokens], content[request.prompt_tokens :]
    return Exchange(request.request_id, prompt, reply, request.salt, request.reads_cache)


def _as_in_the_log(batch: KVEventBatch, request: Request) -> KVEventBatch:
    """Put the log's facts in place of those of the engine, whose clock has no meaning."""
    batch.ts = request.arrived_at or 0.0
    for event in batch.events:
        if isinstance(event, BlockStored | BlockRemoved) and event.admission:
            event.admission = replace(
                event.admission,
                arrived_at=None,
                queue_seconds=None,
                call=request.call,
                session_id=request.session,
                tag=request.tag,
            )
        if isinstance(event, BlockRemoved) and event.ending:
            event.ending = replace(event.ending, ended_at=batch.ts, first_token_at=None)
    return batch
