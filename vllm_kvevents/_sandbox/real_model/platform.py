"""vLLM's CUDA platform, for the GPU that the environment names. The import installs stand-ins."""

import os
from typing import Any

from vllm.platforms.interface import DeviceCapability, Platform

from . import stand_ins
from .gpus import GPU_VARIABLE, GPUS

GPU_NAME = os.environ[GPU_VARIABLE]
GPU = GPUS[GPU_NAME]
_GPUS_OF_THE_MACHINE = 1024  # so that any deployment fits

stand_ins.replace_kernels()
stand_ins.replace_device(GPU_NAME, GPU)

from vllm.platforms.cuda import CudaPlatformBase  # noqa: E402 (it imports the kernels)


class PretendGpuPlatform(CudaPlatformBase):
    """Chooses backends, block sizes and defaults as vLLM does on the real GPU."""

    @classmethod
    def pre_register_and_update(cls, parser: Any = None) -> None:
        """vLLM calls this before it reads the model's config."""
        stand_ins.inspect_models_here()

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        """Choose the worker that builds the model on the meta device."""
        from .worker import MetaExecutor  # it imports this module

        vllm_config.parallel_config.worker_cls = f"{__package__}.worker.MetaWorker"
        stand_ins.replace_executor(MetaExecutor)
        super().check_and_update_config(vllm_config)

    @classmethod
    def get_device_capability(cls, device_id: int = 0) -> DeviceCapability:
        """The GPU's compute capability."""
        return DeviceCapability(*GPU.capability)

    @classmethod
    def get_device_name(cls, device_id: int = 0) -> str:
        """The name from which vLLM picks its default batch sizes."""
        return f"NVIDIA {GPU_NAME}"

    @classmethod
    def get_device_total_memory(cls, device_id: int = 0) -> int:
        """The GPU's memory in bytes."""
        return GPU.memory_bytes

    @classmethod
    def num_compute_units(cls, device_id: int = 0) -> int:
        """The GPU's multiprocessors."""
        return GPU.multiprocessors

    @classmethod
    def device_count(cls) -> int:
        """The machine is as large as the flags need."""
        return _GPUS_OF_THE_MACHINE

    @classmethod
    def is_fully_connected(cls, device_ids: list[int]) -> bool:
        """These GPUs have NVLink."""
        return True

    @classmethod
    def is_integrated_gpu(cls, device_id: int | None = 0) -> bool:
        """These GPUs have their own memory."""
        return False

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        """Pinning needs the driver."""
        return False

    @classmethod
    def get_device_communicator_cls(cls) -> str:
        """vLLM's base communicator, which needs no NCCL."""
        return Platform.get_device_communicator_cls()
