"""The GPUs that a model can be built for. Imports nothing from vLLM."""

from typing import NamedTuple

GPU_VARIABLE = "KVEVENTS_SANDBOX_GPU"
DEFAULT_GPU = "H100"
# For activations, CUDA graphs and NCCL's buffers. Only a real GPU can measure these.
RESERVED_BYTES = 5 << 30


class Gpu(NamedTuple):
    """What vLLM asks of a GPU while it builds a model."""

    capability: tuple[int, int]
    memory_bytes: int
    multiprocessors: int


GPUS = {
    "A100": Gpu((8, 0), int(79.2 * 2**30), 108),
    "H100": Gpu((9, 0), int(79.2 * 2**30), 132),
    "H200": Gpu((9, 0), int(139.8 * 2**30), 132),
    "B200": Gpu((10, 0), int(178.4 * 2**30), 148),
}
