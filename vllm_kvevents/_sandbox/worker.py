"""Workers with no forward pass. The plain sandbox's has tiny KV caches and real connector hooks."""

import os
from typing import Any

import torch
from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
from vllm.distributed.kv_transfer import ensure_kv_transfer_initialized, ensure_kv_transfer_shutdown
from vllm.v1.core.single_type_kv_cache_manager import (
    FullAttentionManager,
    MambaManager,
    SlidingWindowManager,
)
from vllm.v1.kv_cache_interface import AttentionSpec, MambaSpec
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.worker.cpu.attn_utils import allocate_kv_cache
from vllm.v1.worker.cpu.kv_connector import get_kv_connector
from vllm.v1.worker.gpu_worker import Worker
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

from .._analysis.replay.schedulers import (
    FULL,
    MAMBA,
    SANDBOX_LAYOUTS,
    SANDBOX_WINDOW_BLOCKS,
    WINDOW,
)
from .launch import LAYOUT_VARIABLE
from .replies import Replies

_CACHE_BYTES = 64 << 20


class WorkerWithoutForwardPass(WorkerBase):
    """Answers vLLM's calls to a worker. A subclass sets `replies`, and describes the KV cache."""

    replies: Replies

    def transfer(self, step: Any) -> Any:
        """Do the KV connector's work of one step. Returns the connector's output, or None."""
        raise NotImplementedError

    def execute_model(self, step: Any) -> ModelRunnerOutput | None:
        """Begin a step. If the step has any token, vLLM ends it with `sample_tokens`."""
        self.replies.note_requests(step)
        self._step = step
        self._transfers = self.transfer(step)
        return None if step.total_num_scheduled_tokens else self.sample_tokens(None)

    def sample_tokens(self, grammar_output: Any) -> ModelRunnerOutput:
        """The output of the step that `execute_model` began."""
        sampled = self.replies.sample(self._step, grammar_output)
        return ModelRunnerOutput(
            req_ids=list(sampled),
            sampled_token_ids=list(sampled.values()),
            kv_connector_output=self._transfers,
        )

    def get_supported_tasks(self) -> tuple[str, ...]:
        """Only text generation is supported."""
        return ("generate",)

    def compile_or_warm_up_model(self) -> CompilationTimes:
        """There is nothing to compile."""
        return CompilationTimes(0.0, 0.0)

    def update_max_model_len(self, max_model_len: int) -> None:
        """Take the length that vLLM has fitted to the cache."""
        self.model_config.max_model_len = max_model_len

    def take_draft_token_ids(self) -> None:
        """No draft is proposed."""

    def reset_encoder_cache(self) -> None:
        """There is no encoder."""

    def sleep(self, level: int = 1) -> None:
        """There is no device memory to give back."""

    def wake_up(self, tags: list[str] | None = None) -> None:
        """There is no device memory to take again."""

    def execute_dummy_batch(self) -> None:
        """Data-parallel ranks have no collective to keep in step."""


class SandboxWorker(WorkerWithoutForwardPass):
    """The worker of the plain sandbox, with the cache groups that `--layout` asks for."""

    get_kv_connector_handshake_metadata = Worker.get_kv_connector_handshake_metadata

    def init_device(self) -> None:
        """Join the other workers over gloo, which needs no GPU."""
        parallel = self.parallel_config
        init_distributed_environment(
            parallel.world_size, self.rank, self.distributed_init_method, self.local_rank, "gloo"
        )
        ensure_model_parallel_initialized(
            parallel.tensor_parallel_size, parallel.pipeline_parallel_size
        )
        self.replies = Replies(self.model_config)

    def get_supported_kv_cache_layouts(self) -> list[str]:
        """The one memory layout of the cache tensors. It is unrelated to `--layout`."""
        return ["LBHNC"]

    def get_kv_cache_layer_configs(self) -> dict[str, Any]:
        """One tiny layer for each cache group that `--layout` asks for."""
        block_size = self.cache_config.block_size
        attention = AttentionSpec(
            block_size=block_size, num_kv_heads=1, head_size=8, dtype=torch.float16
        )
        state = MambaSpec(
            block_size=block_size,
            shapes=((attention.page_size_bytes // 2,),),
            dtypes=(torch.float16,),
        )
        layers = {
            FULL: FullAttentionManager.layer_config(attention),
            WINDOW: SlidingWindowManager.layer_config(
                attention, sliding_window=SANDBOX_WINDOW_BLOCKS * block_size
            ),
            MAMBA: MambaManager.layer_config(
                state, enable_prefix_caching=self.cache_config.enable_prefix_caching
            ),
        }
        return {
            f"model.layers.{index}.{'mixer' if kind == MAMBA else 'attn'}": layers[kind]
            for index, kind in enumerate(SANDBOX_LAYOUTS[os.environ[LAYOUT_VARIABLE]])
        }

    def determine_available_memory(self) -> int:
        """Enough memory for one request of the longest length, in every layout."""
        return self.cache_config.kv_cache_memory_bytes or _CACHE_BYTES

    def initialize_from_config(self, kv_cache_config: Any) -> None:
        """Allocate the caches and register them with the KV connector, if there is one."""
        self.cache_config.num_gpu_blocks = kv_cache_config.num_blocks
        ensure_kv_transfer_initialized(self.vllm_config, kv_cache_config)
        caches = allocate_kv_cache(
            kv_cache_config,
            torch.device("cpu"),
            self.cache_config.get_resolved_kv_cache_layout(),
            [group.block_size for group in kv_cache_config.kv_cache_groups],
        )
        self._connector = get_kv_connector(self.vllm_config, caches)

    def transfer(self, step: Any) -> Any:
        """Run the connector's hooks, as around a forward pass."""
        if not step.total_num_scheduled_tokens:
            return self._connector.no_forward(step).kv_connector_output
        self._connector.pre_forward(step)
        self._connector.finish_forward()
        return self._connector.post_forward(step.finished_req_ids)

    def shutdown(self) -> None:
        """Shut the KV connector down."""
        ensure_kv_transfer_shutdown()

    def load_model(self, **kwargs: Any) -> None:
        """There are no weights."""
