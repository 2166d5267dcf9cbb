"""A worker that builds the model on the meta device, and an executor with one such worker."""

from concurrent.futures import Future
from typing import Any

import torch
from vllm.config import set_current_vllm_config
from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.executor.uniproc_executor import UniProcExecutor
from vllm.v1.worker.gpu.attn_utils import get_kv_cache_layer_configs
from vllm.v1.worker.workspace import init_workspace_manager

from ..._cache.layout import OFFLOADING, SIMPLE_OFFLOAD
from ..._errors import UserError
from ..replay.stepping import finish_transfers
from ..replies import Replies
from ..worker import WorkerWithoutForwardPass
from . import stand_ins
from .gpus import RESERVED_BYTES
from .platform import GPU, GPU_NAME


class MetaWorker(WorkerWithoutForwardPass):
    """The first rank of an engine. The other ranks of tensor parallelism have the same shapes."""

    def init_device(self) -> None:
        """Set vLLM's groups of ranks up, with no other process."""
        parallel = self.parallel_config
        _check_can_run(self.vllm_config)
        rank = parallel.data_parallel_rank * parallel.world_size
        stand_ins.replace_other_ranks(rank, parallel.world_size_across_dp)
        init_distributed_environment(parallel.world_size, 0, local_rank=0, backend="fake")
        ensure_model_parallel_initialized(
            parallel.tensor_parallel_size,
            parallel.pipeline_parallel_size,
            parallel.prefill_context_parallel_size,
            parallel.decode_context_parallel_size,
        )
        init_workspace_manager(torch.device("meta"))
        # The extensible cache, which is the default on a GPU, may use all of the memory.
        self._memory_share = self.cache_config.resolved_gpu_memory_utilization
        self.replies = Replies(self.model_config)

    def load_model(self, **kwargs: Any) -> None:
        """Build the model and any draft model. Each layer registers its cache with the config."""
        config = self.vllm_config
        layers = config.compilation_config.static_forward_context
        with (
            set_current_vllm_config(config),
            set_default_torch_dtype(self.model_config.dtype),
            torch.device("meta"),
            stand_ins.CudaAsMeta(),
        ):
            models = [initialize_model(config)]
            target_layers = set(layers)
            speculation = self.speculative_config
            draft = speculation and speculation.draft_model_config
            if draft and draft is not self.model_config:
                draft_config = speculation.apply_draft_overrides(config)
                models.append(initialize_model(draft_config, model_config=draft))
        for name in layers.keys() - target_layers:
            layers[name].is_draft_layer = True
        self._weight_bytes = sum(part.nbytes for model in models for part in model.parameters())

    def get_kv_cache_layer_configs(self) -> dict[str, Any]:
        """What each layer caches, as vLLM's GPU worker reports it."""
        return get_kv_cache_layer_configs(self.vllm_config)

    def determine_available_memory(self) -> int:
        """An estimate: the GPU's memory, less the weights and a fixed reserve."""
        if self.cache_config.kv_cache_memory_bytes:
            return self.cache_config.kv_cache_memory_bytes
        usable_bytes = int(self._memory_share * GPU.memory_bytes) - RESERVED_BYTES
        if self._weight_bytes >= usable_bytes:
            raise UserError(
                f"the weights take {self._weight_bytes / 2**30:,.0f} GiB on each GPU, and one "
                f"{GPU_NAME} has about {usable_bytes / 2**30:,.0f} GiB for weights and cache. "
                "Give a larger --tensor-parallel-size, or another --gpu"
            )
        return usable_bytes - self._weight_bytes

    def initialize_from_config(self, kv_cache_config: Any) -> None:
        """No cache is allocated."""

    def get_kv_connector_handshake_metadata(self) -> None:
        """A CPU tier has no peer to shake hands with."""

    def transfer(self, step: Any) -> Any:
        """Answer for the CPU tier's workers, which would need CUDA."""
        asked = step.kv_connector_metadata
        return None if asked is None else finish_transfers(asked, self.parallel_config.world_size)


def _check_can_run(config: Any) -> None:
    if config.parallel_config.pipeline_parallel_size > 1:
        raise UserError("pipeline parallelism cannot be built. Use --tensor-parallel-size")
    if config.model_config.runner_type != "generate":
        raise UserError("it is no model that generates text")
    transfer = config.kv_transfer_config
    if transfer and transfer.kv_connector not in (OFFLOADING, SIMPLE_OFFLOAD):
        raise UserError(
            f"{transfer.kv_connector} needs a cache in memory. Only {OFFLOADING} and "
            f"{SIMPLE_OFFLOAD} run without one"
        )


class MetaExecutor(UniProcExecutor):
    """Runs one `MetaWorker` in the engine's process, and gives its answers for every rank."""

    def collective_rpc(self, *args: Any, single_value: bool = False, **kwargs: Any) -> Any:
        """The worker's answer, once for each rank unless one value is wanted."""
        with set_current_vllm_config(self.vllm_config):
            answer = super().collective_rpc(*args, single_value=single_value, **kwargs)
        if single_value or isinstance(answer, Future):
            return answer
        return answer * self.parallel_config.world_size
