"""The facts about a GPU from which tile sizes are chosen."""

import functools
from typing import Any, NamedTuple

import torch


class Gpu(NamedTuple):
    vendor: str  # "cuda" or "hip"
    arch: int  # compute capability times ten; 0 on AMD
    processors: int
    shared_bytes: int  # the most that one program may use

    @property
    def hopper(self) -> bool:
        return self.arch == 90

    @property
    def has_tensor_memory(self) -> bool:
        """Whether its products are tcgen05's, as on data-centre Blackwell."""
        return 100 <= self.arch < 120

    @property
    def roomy(self) -> bool:
        """Whether it has a data-centre GPU's shared memory, in which kernels can hold several stages of large tiles."""
        return self.shared_bytes >= 160 * 1024

    @property
    def lanes(self) -> int:
        """An upper bound on the threads in a warp."""
        return 32 if self.vendor == "cuda" else 64


H100 = Gpu("cuda", 90, 132, 232448)


def describe(device: torch.device) -> Gpu:
    return _describe(device)


@functools.cache
def _describe(device: torch.device) -> Gpu:
    if device.type != "cuda":
        return H100  # the interpreter walks the same tiles as the chip that they were tuned on
    gpu: Any = torch.cuda.get_device_properties(device)
    if torch.version.hip is not None:
        return Gpu("hip", 0, gpu.multi_processor_count, gpu.shared_memory_per_block)
    return Gpu("cuda", gpu.major * 10 + gpu.minor, gpu.multi_processor_count, gpu.shared_memory_per_block_optin)


def fp32_products(gpu: Gpu) -> str:
    """The `input_precision` of a product of float32 inputs: full accuracy unless the user has allowed TF32."""
    if gpu.vendor != "cuda":
        return "ieee"
    return "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "tf32x3"
