"""A vLLM platform with no accelerator and no kernels."""

from typing import Any

from vllm.platforms.interface import Platform, PlatformEnum


class SandboxPlatform(Platform):
    _enum = PlatformEnum.OOT
    # vLLM hands both of these to torch.device().
    device_name = "cpu"
    device_type = "cpu"
    dispatch_key = "CPU"
    dist_backend = "gloo"

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        parallel = vllm_config.parallel_config
        parallel.worker_cls = "vllm_kvevents._sandbox.worker.SandboxWorker"
        parallel.disable_custom_all_reduce = True

    @classmethod
    def get_device_name(cls, device_id: int = 0) -> str:
        return "kvevents sandbox"

    @classmethod
    def get_device_total_memory(cls, device_id: int = 0) -> int:
        return 8 << 30  # only picks vLLM's default batch sizes

    @classmethod
    def get_device_communicator_cls(cls) -> str:
        module = "vllm.distributed.device_communicators.base_device_communicator"
        return f"{module}.DeviceCommunicatorBase"

    @classmethod
    def get_attn_backend_cls(cls, *args: Any, **kwargs: Any) -> str:
        """No attention runs, but connectors ask the backend for the cache's layout."""
        return "vllm.v1.attention.backends.cpu_attn.CPUAttentionBackend"

    @classmethod
    def support_hybrid_kv_cache(cls) -> bool:
        return True

    @classmethod
    def discover_numa_topology(cls) -> list[list[int]]:
        return []

    @classmethod
    def import_kernels(cls) -> None:
        """The wheel's kernels are CUDA's, and none is needed."""

    @classmethod
    def set_device(cls, device: Any) -> None:
        """There is only the CPU."""

    @classmethod
    def manual_seed_all(cls, seed: int) -> None:
        """Nothing is sampled at random."""

    @classmethod
    def update_block_size_for_backend(cls, vllm_config: Any) -> None:
        """With no attention kernel, any block size will do."""
