"""Stand-ins for what a model's constructor expects of a machine with GPUs.

Every patch of torch and of vLLM that a real model needs is here. The only private names are those
of vLLM's compiled extensions. The patches last for the life of the process.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from .gpus import Gpu

# These link against the GPU's driver.
_EXTENSIONS = (
    "vllm._C_stable_libtorch",
    "vllm._moe_C_stable_libtorch",
    "vllm._flashkda_C",
    "vllm._flashmla_C",
    "vllm._flashmla_extension_C",
    "vllm.vllm_flash_attn._vllm_fa2_C",
    "vllm.vllm_flash_attn._vllm_fa3_C",
)
_KERNEL_NAMESPACES = ("_C", "_moe_C", "_flashkda_C")  # of `torch.ops`, which the extensions fill


class _Kernels:
    """A namespace of kernels, a kernel, or one of a kernel's overloads."""

    def __getattr__(self, name: str) -> "_Kernels":
        if name.startswith("_"):
            raise AttributeError(name)
        return vars(self).setdefault(name, _Kernels())

    def __call__(self, *args: Any, **kwargs: Any) -> int:
        """A constructor only asks whether the GPU supports something, or for a buffer's size."""
        return 1


class _Inert:
    """A CUDA stream or event. Layers make these, and use them only in a forward pass."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass


def replace_kernels() -> None:
    """Let vLLM import its compiled extensions, and look their kernels up."""
    for name in _EXTENSIONS:
        sys.modules[name] = ModuleType(name)
    for name in _KERNEL_NAMESPACES:
        setattr(torch.ops, name, _Kernels())
    register_fake = torch.library.register_fake

    def register_unless_replaced(operator: Any, *args: Any, **kwargs: Any) -> Any:
        if str(operator).partition("::")[0] in _KERNEL_NAMESPACES:
            return lambda function: function
        return register_fake(operator, *args, **kwargs)

    torch.library.register_fake = register_unless_replaced


def replace_device(name: str, gpu: Gpu) -> None:
    """Let torch answer for this GPU."""
    major, minor = gpu.capability
    properties = SimpleNamespace(
        name=name,
        major=major,
        minor=minor,
        total_memory=gpu.memory_bytes,
        multi_processor_count=gpu.multiprocessors,
    )
    torch.cuda.get_device_properties = lambda device=None: properties
    torch.cuda.get_device_capability = lambda device=None: gpu.capability
    torch.cuda.current_device = torch.accelerator.current_device_index = lambda: 0
    torch.cuda.Stream = torch.cuda.Event = torch.Event = _Inert


def replace_other_ranks(rank: int, world_size: int) -> None:
    """Give torch a world in which every collective returns at once."""
    from vllm.distributed import parallel_state
    from vllm.distributed.device_communicators.shm_broadcast import MessageQueue

    if torch.distributed.is_initialized():  # by an earlier engine
        return
    torch.distributed.init_process_group("fake", rank=rank, world_size=world_size)
    new_group = torch.distributed.new_group
    torch.distributed.new_group = lambda ranks, **options: new_group(ranks, backend="fake")
    # These two read what the other ranks have sent.
    MessageQueue.create_from_process_group = lambda *args, **kwargs: None
    parallel_state.in_the_same_node_as = lambda group, source_rank=0: [True] * group.size()


def replace_executor(executor_class: type) -> None:
    """Use this class, but keep the executor's name, which decides how ranks share a CPU tier."""
    from vllm.v1.executor.abstract import Executor

    Executor.get_class = staticmethod(lambda vllm_config: executor_class)


@dataclass(frozen=True)
class _InspectedHere:
    """An entry of vLLM's model registry, whose class is inspected in this process."""

    architecture: str
    load_model_cls: Callable[[], type]

    def inspect_model_cls(self) -> Any:
        from vllm import ModelRegistry

        ModelRegistry.register_model(self.architecture, self.load_model_cls())
        return ModelRegistry.models[self.architecture].inspect_model_cls()


def inspect_models_here() -> None:
    """To spare CUDA, vLLM inspects a model in another process, which doubles the start's time."""
    from vllm import ModelRegistry

    for architecture, entry in ModelRegistry.models.items():
        ModelRegistry.models[architecture] = _InspectedHere(architecture, entry.load_model_cls)


class CudaAsMeta(torch.overrides.TorchFunctionMode):
    """Within this context, a tensor that is meant for a GPU goes to the meta device."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if function is torch.Tensor.item and args[0].is_meta:
            return 1  # a constant of the forward pass, as in Gemma 3n's activation
        options = {key: _on_meta(value) for key, value in (kwargs or {}).items()}
        options.pop("pin_memory", None)
        if isinstance(options.get("device"), int):
            options["device"] = "meta"
        if function is not torch.device:
            args = [_on_meta(value) for value in args]
        return function(*args, **options)


def _on_meta(value: Any) -> Any:
    names_a_gpu = isinstance(value, str | torch.device) and str(value).partition(":")[0] == "cuda"
    return torch.device("meta") if names_a_gpu else value
