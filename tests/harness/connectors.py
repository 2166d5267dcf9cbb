"""Connectors for tests, and the answers that a connector's workers would give."""

import copy
import mmap
from dataclasses import dataclass, field

from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorMetadata,
    SupportsHMA,
)
from vllm.v1.outputs import KVConnectorOutput


@dataclass
class Load:
    """An offer of a request's first `tokens`. With `steps`, the load is asynchronous."""

    tokens: int
    steps: int | None = None
    fails_at: int | None = None  # the first token that does not arrive


@dataclass
class ScriptedStep(KVConnectorMetadata):
    finished: set = field(default_factory=set)
    failed: set = field(default_factory=set)
    invalid_blocks: set = field(default_factory=set)


class ScriptedConnector(KVConnectorBase_V1, SupportsHMA):
    """Loads what `kv_transfer_params["loads"]` offers: one `Load` for each admission."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self._loads = []

    @property
    def supports_divergent_local_hybrid_hits(self):
        return self._kv_transfer_config.get_from_extra_config("divergent", False)

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        offers = (request.kv_transfer_params or {}).get("loads")
        if not offers:
            return 0, False
        tokens = max(0, offers[0].tokens - num_computed_tokens)
        request.kv_transfer_params["local"] = num_computed_tokens
        return tokens, tokens > 0 and offers[0].steps is not None

    def update_state_after_alloc(self, request, blocks, num_external_tokens):
        if not num_external_tokens:
            return
        load = request.kv_transfer_params["loads"].pop(0)
        outcome = ScriptedStep(finished=set() if load.steps is None else {request.request_id})
        if load.fails_at is not None and len(blocks.blocks) > 1:
            outcome.failed = outcome.finished  # hybrid models fail whole requests only
        elif load.fails_at is not None:
            size = self._vllm_config.cache_config.block_size
            first = max(load.fails_at, request.kv_transfer_params["local"]) // size
            outcome.invalid_blocks = set(blocks.get_block_ids()[0][first : -(-load.tokens // size)])
        self._loads.append((load.steps or 0, outcome))

    def build_connector_meta(self, scheduler_output):
        step = ScriptedStep()
        for steps, outcome in self._loads:
            if steps == 0:
                step.finished |= outcome.finished
                step.failed |= outcome.failed
                step.invalid_blocks |= outcome.invalid_blocks
        self._loads = [(steps - 1, outcome) for steps, outcome in self._loads if steps]
        return step

    def request_finished_all_groups(self, request, block_ids):
        return False, None

    def _moves_nothing(self, *args, **kwargs):
        pass

    start_load_kv = wait_for_layer_load = save_kv_layer = wait_for_save = _moves_nothing


def connector(name, policy="recompute", **extra):
    return dict(
        kv_connector=name,
        kv_connector_module_path=__name__ if name == "ScriptedConnector" else None,
        kv_role="kv_both",
        kv_connector_extra_config=extra,
        kv_load_failure_policy=policy,
    )


def scripted(**options):
    return connector("ScriptedConnector", **options)


# OffloadingConnector pads each block to a page of memory.
_BLOCK_BYTES = {"OffloadingConnector": mmap.PAGESIZE, "SimpleCPUOffloadConnector": 64}
OFFLOAD_CONNECTORS = {
    name: connector(name, cpu_bytes_to_use=200 * size) for name, size in _BLOCK_BYTES.items()
}


def transfer_config(options):
    return options and KVTransferConfig(**copy.deepcopy(options))


def worker_answer(meta):
    """Finish at once every transfer that the scheduler's half of a connector asked for."""
    answer = KVConnectorOutput(finished_recving=set())
    match type(meta).__name__:
        case "ScriptedStep":
            answer.finished_recving = meta.finished
            answer.failed_recving = meta.failed
            answer.invalid_block_ids = meta.invalid_blocks
        case "OffloadingConnectorMetadata":
            from vllm.distributed.kv_transfer.kv_connector.v1.offloading import common

            done = common.OffloadingWorkerMetadata(
                completed_jobs=dict.fromkeys([*meta.load_jobs, *meta.store_jobs], 1)
            )
            done.ready_ranks = {0}
            answer.kv_connector_worker_meta = done
            answer.finished_recving = {
                job.req_id for job in meta.load_jobs.values() if not getattr(job, "sync", False)
            }
        case "SimpleCPUOffloadMetadata":
            from vllm.v1.simple_kv_offload.metadata import SimpleCPUOffloadWorkerMetadata

            answer.finished_recving = set(meta.load_event_to_reqs.get(meta.load_event, ()))
            if meta.store_event >= 0:
                stored = SimpleCPUOffloadWorkerMetadata({meta.store_event: 1})
                answer.kv_connector_worker_meta = stored
        case "HiSparseConnectorMetadata":
            from vllm.distributed.kv_transfer.kv_connector.v1.hisparse import connector as hisparse

            done = {transfer.transfer_id: 1 for transfer in meta.command.page_transfers}
            name = "host_cow_copies" if hasattr(meta, "host_cow_copies") else "host_block_copies"
            copies = tuple(copy.dst_block_id for copy in getattr(meta, name))
            answer.kv_connector_worker_meta = hisparse.HiSparseConnectorWorkerMetadata(
                done, done, copies
            )
        case "MultiKVConnectorMetadata":
            from vllm.distributed.kv_transfer.kv_connector.v1 import multi_connector

            parts = [worker_answer(part) for part in meta.metadata]
            answer = parts[-1]  # the connector that loads comes last
            answer.kv_connector_worker_meta = multi_connector.MultiKVConnectorWorkerMetadata(
                tuple(part.kv_connector_worker_meta for part in parts)
            )
        case other:
            raise NotImplementedError(other)
    return answer
