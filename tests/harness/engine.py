import contextlib
import dataclasses
import functools
import itertools
import os
import time
from collections import Counter, deque
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import zmq
from vllm import config as configs
from vllm import envs
from vllm.plugins import load_general_plugins
from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import get_hash_fn_by_name
from vllm.v1 import kv_cache_interface
from vllm.v1.core import kv_cache_utils
from vllm.v1.core.encoder_cache_manager import EncoderCacheManager
from vllm.v1.core.sched import scheduler as scheduler_module
from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheTensor
from vllm.v1.outputs import DraftTokenIds, ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

from vllm_kvevents import CacheMirror
from vllm_kvevents._sandbox.launch import MODEL_DIR
from vllm_kvevents.schema import decode
from vllm_kvevents.updates import Batch, StreamId, Synced

from .connectors import transfer_config, worker_answer
from .events import is_about_blocks
from .groups import block_size_of

load_general_plugins()
envs.enable_envs_cache()  # as the engine does

# True of a vLLM with the patches of upstream/.
SERIES = hasattr(configs.KVEventsConfig, "report_origin")
SAMPLED_TOKEN = 7
STREAM = StreamId("engine")
_NEEDS_INDEX = "req_id_to_index" in {field.name for field in dataclasses.fields(ModelRunnerOutput)}
_shutdowns = ThreadPoolExecutor(8)
_endpoints = (f"inproc://engine{number}" for number in itertools.count())


@functools.cache
def _model(max_len, name):
    options = dict(skip_tokenizer_init=True, max_model_len=max_len, served_model_name=name)
    return configs.ModelConfig(str(MODEL_DIR), **options)


@functools.cache
def _root_hash(algorithm, seed):
    """Drawn once, since it may be random, and twins have to share it."""
    kv_cache_utils.init_none_hash(get_hash_fn_by_name(algorithm))
    return kv_cache_utils.NONE_HASH


@contextlib.contextmanager
def _without_labels():
    """Build a scheduler as if neither the plugin nor the patch were there."""
    if hasattr(scheduler_module, "attach_kvevents"):
        owner, name, stock = scheduler_module, "attach_kvevents", lambda scheduler: None
    else:
        owner, name = scheduler_module.Scheduler, "__init__"
        stock = getattr(owner.__init__, "__wrapped__", owner.__init__)  # plugins may be off
    with mock.patch.object(owner, name, stock):
        yield


def make_config(
    *,
    block_size=4,
    budget=4096,
    max_len=4096,
    model_name="sandbox",
    seqs=8,
    async_scheduling=False,
    draft_tokens=0,
    connector=None,
    settings=None,
    events=True,
    publisher=None,
    stock=False,
    scheduler_flags=(),
):
    """With the series in vLLM, `report_origin` is on unless `stock`, and takes `report_reuse`."""
    events_options = {"endpoint": next(_endpoints), **(publisher or {})}
    if SERIES and not stock:
        settings = dict(settings or {})
        events_options["report_origin"] = True
        events_options["report_reuse"] = settings.pop("report_reuse", "requested")
        settings = settings or None
    model, parallel = _model(max_len, model_name), configs.ParallelConfig()
    speculative = None
    if draft_tokens:
        speculative = configs.SpeculativeConfig(
            method="eagle",
            model=str(MODEL_DIR),
            num_speculative_tokens=draft_tokens,
            target_model_config=model,
            target_parallel_config=parallel,
        )
    return configs.VllmConfig(
        model_config=model,
        parallel_config=parallel,
        device_config=configs.DeviceConfig("cpu"),
        cache_config=configs.CacheConfig(block_size=block_size, enable_prefix_caching=True),
        scheduler_config=configs.SchedulerConfig(
            max_num_seqs=seqs,
            max_num_batched_tokens=budget,
            max_model_len=max_len,
            enable_chunked_prefill=True,
            is_encoder_decoder=False,
            async_scheduling=async_scheduling,
            **dict(scheduler_flags),
        ),
        speculative_config=speculative,
        kv_events_config=configs.KVEventsConfig(enable_kv_cache_events=events, **events_options),
        kv_transfer_config=transfer_config(connector),
        additional_config={} if settings is None else {"kvevents": settings},
    )


class Engine:
    """A scheduler with `groups`. Further options go to `make_config`.

    The series sends no `request_id`. With `name_sessions`, each request is a session of its own
    name, and `step` fills the id in from that.
    """

    def __init__(
        self,
        groups,
        *,
        blocks=64,
        hash_size=None,
        hash_algorithm="sha256",
        retention=0,
        shared_checkpoints=False,
        dcp=1,
        host_blocks=None,
        stock=False,
        listen=True,
        name_sessions=SERIES,
        **options,
    ):
        sizes = [block_size_of(group) for group in groups]
        # Only a CUDA platform accepts HiSparse in a config, though its scheduler half is Python.
        late_connector = options.pop("connector") if host_blocks else None
        config = make_config(block_size=min(sizes), stock=stock, **options)
        if late_connector:
            config.kv_transfer_config = transfer_config(late_connector)
        config.parallel_config.decode_context_parallel_size = dcp
        cache = config.cache_config
        cache.num_gpu_blocks = blocks
        cache.prefix_match_unit = hash_size
        cache.prefix_cache_retention_interval = retention
        cache.enable_mamba_shared_prefix_checkpoint = shared_checkpoints
        names = [name for group in groups for name in group.layer_names]
        layout = KVCacheConfig(
            num_blocks=blocks,
            kv_cache_tensors=[KVCacheTensor(blocks * 64, names, blocks * 64, 64)],
            kv_cache_groups=groups,
            prefix_cache_retention_interval=retention,
            hisparse_host_num_blocks=host_blocks,
        )
        if stage := getattr(kv_cache_interface, "KVCacheStage", None):
            layers = {"layers": frozenset(names)} if "layers" in stage.__annotations__ else {}
            layout.pipeline_stages = (stage(64, **layers),)
            layout.global_kv_cache_groups = groups
        if hasattr(cache, "mamba_cache_mode") and layout.has_mamba_layers:
            cache.mamba_cache_mode = "align"
        block_size, self.hash_size = kv_cache_utils.resolve_kv_cache_block_sizes(layout, config)
        layout.hash_block_size = self.hash_size  # as EngineCore does
        layout.cache_hit_alignment_tokens = kv_cache_utils.resolve_cache_hit_alignment_tokens(
            layout, config, block_size, self.hash_size
        )
        with _without_labels() if stock else contextlib.nullcontext():
            self.scheduler = config.scheduler_config.get_scheduler_cls()(
                vllm_config=config,
                kv_cache_config=layout,
                structured_output_manager=StructuredOutputManager(config),
                block_size=block_size,
                hash_block_size=self.hash_size,
            )
        # The model reads text only. Give the scheduler room for images all the same.
        self.scheduler.max_num_encoder_input_tokens = 4096
        self.scheduler.encoder_cache_manager = EncoderCacheManager(4096)

        self.lookahead = getattr(config, "num_hash_lookahead_tokens", 0)
        self._root_hash = _root_hash(hash_algorithm, os.environ.get("PYTHONHASHSEED"))
        self._hasher = kv_cache_utils.get_request_block_hasher(
            self.hash_size, get_hash_fn_by_name(hash_algorithm), *filter(None, [self.lookahead])
        )
        self._draft_tokens = options.get("draft_tokens", 0)
        self._depth = 2 if options.get("async_scheduling") else 1
        self._in_flight = deque()
        self._ids = itertools.count()
        self._name_sessions = name_sessions
        self.scheduled = None
        self.finished_a_step = False
        self.payloads = []
        self._unread = 0
        self._socket = None
        self._in_process = not options.get("publisher") and "snapshot" not in str(options)
        if listen and options.get("events", True):
            self._listen(config.kv_events_config.endpoint)

    def _listen(self, endpoint):
        self._socket = zmq.Context.instance().socket(zmq.SUB)
        self._socket.rcvtimeo, self._socket.rcvhwm, self._socket.linger = 20_000, 0, 0
        self._socket.subscribe(b"")
        self._socket.connect(endpoint)
        time.sleep(0.02)  # a PUB socket looks for new subscriptions at most once a millisecond
        queue = self.scheduler.kv_event_publisher._event_queue
        put = queue.put

        def count_and_put(batch, *args, **kwargs):
            self._unread += bool(batch and batch.events)  # neither the end nor a heartbeat
            put(batch, *args, **kwargs)

        queue.put = count_and_put

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        # vLLM's publisher sleeps as it shuts down, for about as long as a small test takes.
        if self._in_process:
            _shutdowns.submit(self.scheduler.shutdown)
        else:
            self.scheduler.shutdown()
        if self._socket is not None:
            self._socket.close()

    def request(
        self,
        tokens,
        *,
        outputs=1,
        name=None,
        full_report=False,
        loads=(),
        sampling=(),
        tag=None,
        **options,
    ):
        extra = {"kv_cache_report_mode": "full"} if full_report else {}
        if tag is not None:
            extra["kvevents_tag"] = tag
        if loads:
            extra["kv_transfer_params"] = {"loads": list(loads)}
        params = SamplingParams(
            max_tokens=outputs, ignore_eos=True, extra_args=extra or None, **dict(sampling)
        )
        name = name or f"r{next(self._ids)}"
        if self._name_sessions:
            options["session_id"] = name
        self._use_own_root_hash()
        return Request(name, list(tokens), params, None, block_hasher=self._hasher, **options)

    def add(self, tokens, **options):
        request = self.request(tokens, **options)
        self.scheduler.add_request(request)
        return request

    @property
    def busy(self):
        return self.scheduler.has_requests() or any(
            output.total_num_scheduled_tokens for output, _ in self._in_flight
        )

    def step(self):
        """Advance, and return the events that were published."""
        self.advance()
        return self.published()

    def published(self):
        """The events that were published since the last step or call, less the records."""
        payloads = self.receive()
        self.payloads += payloads
        events = [event for payload in payloads for event in decode(payload).events]
        events = list(filter(is_about_blocks, events))
        if self._name_sessions:
            for event in events:
                if getattr(event, "origin", None) and event.request_id is None:
                    event.request_id = event.session_id
        return events

    def advance(self):
        """Schedule once, and finish the oldest step in flight."""
        scheduler = self.scheduler
        self._use_own_root_hash()
        self.scheduled = scheduler.schedule()
        self._in_flight.append((self.scheduled, self._run_model(self.scheduled)))
        self.finished_a_step = len(self._in_flight) == self._depth
        if self.finished_a_step:
            scheduler.update_from_output(*self._in_flight.popleft())
        if self._draft_tokens and self._depth == 1:
            ids = list(self.scheduled.num_scheduled_tokens)
            drafts = [[SAMPLED_TOKEN] * self._draft_tokens for _ in ids]
            scheduler.update_draft_token_ids(DraftTokenIds(ids, drafts))

    def _use_own_root_hash(self):
        """vLLM has one for a whole process, and a test may have engines that hash differently."""
        kv_cache_utils.NONE_HASH = self._root_hash

    def _run_model(self, step):
        requests, drafts = self.scheduler.requests, step.scheduled_spec_decode_tokens
        ids = list(step.num_scheduled_tokens)
        sampled = [[] if requests[name].is_prefill_chunk else [SAMPLED_TOKEN] for name in ids]
        for name, tokens in drafts.items():  # accept none, some or all of them
            sampled[ids.index(name)] *= 1 + requests[name].num_tokens % (len(tokens) + 1)
        meta = step.kv_connector_metadata
        index = {"req_id_to_index": {n: i for i, n in enumerate(ids)}} if _NEEDS_INDEX else {}
        return ModelRunnerOutput(
            req_ids=ids,
            sampled_token_ids=sampled,
            kv_connector_output=None if meta is None else worker_answer(meta),
            **index,
        )

    def wait_for_publisher(self):
        """Block until the publisher thread has sent every batch."""
        if self._socket is not None:
            self.scheduler.kv_event_publisher._event_queue.join()

    def receive(self):
        """Wait for the payloads that were published since the last call."""
        payloads = []
        while self._unread:
            payload = self._socket.recv_multipart()[2]
            if payload[10] != 0x90:  # after the timestamp, a heartbeat has an empty array
                payloads.append(payload)
                self._unread -= 1
        return payloads

    def drain(self):
        events = []
        for _ in range(10_000):
            if not self.busy:
                return events
            events += self.step()
        raise AssertionError("the scheduler did not drain")

    def run(self, tokens, **options):
        """Serve one request to its end. Returns its events."""
        self.add(tokens, **options)
        return self.drain()

    @property
    def groups(self):
        return self.scheduler.kv_cache_manager.coordinator.single_type_managers

    @property
    def pools(self):
        return list(dict.fromkeys(group.block_pool for group in self.groups))

    def mirror(self, **options):
        """A mirror of all that has been published, as the stream `STREAM`."""
        self.published()
        mirror = CacheMirror(**options)
        mirror.apply(Synced(STREAM))
        for seq, payload in enumerate(self.payloads):
            mirror.apply(Batch(STREAM, seq, decode(payload)))
        return mirror

    def resident(self):
        """The truth: physical copies of each (medium, group, hash), read from the pools."""
        return Counter(
            entry(pool, key)
            for pool in self.pools
            for block in pool.blocks
            for key in keys_of(pool, block)
        )

    def hash_at(self, request, num_tokens):
        """The wire hash of the request's first `num_tokens`, or None for none."""
        if num_tokens:
            assert num_tokens % self.hash_size == 0
            block_hash = request.block_hashes[num_tokens // self.hash_size - 1]
            return kv_cache_utils.maybe_convert_block_hash(block_hash)


def keys_of(pool, block):
    primary = set() if block.block_hash is None else {block.block_hash}
    return primary | pool.cached_block_hashes_by_block.get(block.block_id, set())


def entry(pool, key):
    block_hash = kv_cache_utils.maybe_convert_block_hash(kv_cache_utils.get_block_hash(key))
    return pool.medium, kv_cache_utils.get_group_id(key), block_hash
