"""A vLLM platform with no accelerator and no kernels."""

from typing import Any

from vllm.platforms.interface import Platform, PlatformEnum


class SandboxPlatform(Platform):
    """Runs on the CPU, and puts `SandboxWorker` in place of vLLM's worker."""

    _enum = PlatformEnum.OOT
    # vLLM hands both of these to torch.device().
    device_name = "cpu"
    device_type = "cpu"
    dispatch_key = "CPU"
    dist_backend = "gloo"

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        """Choose the sandbox's worker, and turn off the all-reduce that needs CUDA."""
        parallel = vllm_config.parallel_config
        parallel.worker_cls = "vllm_kvevents._sandbox.worker.SandboxWorker"
        parallel.disable_custom_all_reduce = True

    @classmethod
    def get_device_name(cls, device_id: int = 0) -> str:
        """A name that no real device has."""
        return "kvevents sandbox"

    @classmethod
    def get_device_total_memory(cls, device_id: int = 0) -> int:
        """A made-up size, from which vLLM only picks its default batch sizes."""
        return 8 << 30

    @classmethod
    def get_device_communicator_cls(cls) -> str:
        """vLLM's base communicator, which needs no accelerator."""
        module = "vllm.distributed.device_communicators.base_device_communicator"
        return f"{module}.DeviceCommunicatorBase"

    @classmethod
    def get_attn_backend_cls(cls, *args: Any, **kwargs: Any) -> str:
        """No attention runs, but connectors ask the backend for the cache's layout."""
        return "vllm.v1.attention.backends.cpu_attn.CPUAttentionBackend"

    @classmethod
    def support_hybrid_kv_cache(cls) -> bool:
        """The sliding and Mamba layouts need several cache groups."""
        return True

    @classmethod
    def discover_numa_topology(cls) -> list[list[int]]:
        """There are no NUMA nodes to bind to."""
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
