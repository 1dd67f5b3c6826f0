"""Every private API of PyTorch and Triton that seqmix leans on.

Those that only save time have the public route beside them, which serves if a release drops them.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.utils._device
from torch import Tensor
from torch.autograd import forward_ad, profiler

_C: Any = torch._C
_PLAIN = (Tensor, torch.nn.Parameter)
_LAST_KNOWN_TRITON = (3, 9)

# ---- Launching

current_device: Callable[[], int] = getattr(_C, "_cuda_getDevice", torch.cuda.current_device)
raw_stream: Callable[[int], int] = getattr(
    _C, "_cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream
)


@functools.cache
def allocator(device: torch.device) -> Callable[[Any, Any, torch.dtype], Tensor]:
    """From sizes, strides and a dtype to a new tensor. `device` must be the current one."""
    if device.type == "cuda" and hasattr(_C._dynamo.guards, "_empty_strided_cuda"):
        return _C._dynamo.guards._empty_strided_cuda
    return lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device=device)


def version_of(release: str) -> tuple[int, ...]:
    """Its major and minor number."""
    return tuple(map(int, release.split(".")[:2]))


def can_launch_binaries(triton_version: str) -> bool:
    """Whether `binary_launcher` serves. If not, each launch goes through Triton's own `kernel[grid](...)`."""
    return torch.version.hip is None and version_of(triton_version) <= _LAST_KNOWN_TRITON


def binary_launcher(binary: Any) -> tuple[Callable[..., None], tuple[Any, ...]]:
    """A function of (grid x, y, z, stream, *setting, *arguments), and that setting. It loads on the current device."""
    run = binary.run
    return run, (binary.function, binary.packed_metadata, None, None, None)  # no description, and no hooks


# ---- Skipping the dispatcher


def _is_watched(tensors: Sequence[Tensor | None]) -> bool:
    """Whether anything would notice a call that skips PyTorch's dispatcher. docs/architecture.md lists what can."""
    for x in tensors:
        if x is not None and (type(x) not in _PLAIN or x.is_meta or x.is_neg() or x._is_zerotensor()):
            return True
    return bool(
        _C._len_torch_dispatch_stack()
        or _C._is_torch_function_mode_enabled()
        or _C._are_functorch_transforms_active()
        or _C._is_tracing()
        or profiler._is_profiler_enabled
    )


def _can_tell() -> bool:
    names = "_len_torch_dispatch_stack", "_is_torch_function_mode_enabled", "_is_tracing"
    return all(hasattr(_C, name) for name in names) and hasattr(profiler, "_is_profiler_enabled")


is_watched: Callable[[Sequence[Tensor | None]], bool] = _is_watched if _can_tell() else lambda tensors: True


def unchecked_apply(function: Any) -> Callable[..., Any]:
    """`function.apply` without its checks for functorch, which `is_watched` has made."""
    return getattr(super(torch.autograd.Function, function), "apply", function.apply)


def materialized(x: Tensor) -> Tensor:
    """`x` with its values in its memory. The dispatcher does this for a tensor, but not for a list of optional ones."""
    return x.clone() if x.is_neg() or x._is_zerotensor() else x


# ---- What PyTorch offers no other way to ask


def in_transform() -> bool:
    """Whether `torch.func.vmap`, `grad` or one of their like is under way."""
    return _C._are_functorch_transforms_active()


def has_hooks(module: torch.nn.Module) -> bool:
    """Whether calling a module does more than its class's `forward`."""
    hooks = module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks
    return any(len(kind) > 0 for kind in hooks) or "forward" in module.__dict__


scaled_dot_product_attention = _C._nn.scaled_dot_product_attention  # before any library has patched it


def has_foreign_function_mode() -> bool:
    """Whether a `TorchFunctionMode` is active, other than that of a default device."""
    modes = [_C._get_function_stack_at(i) for i in range(_C._len_torch_function_stack())]
    return any([not isinstance(mode, torch.utils._device.DeviceContext) for mode in modes])  # noqa: C419


def is_exporting() -> bool:
    """In torch 2.11, the public function says yes under `torch.compile` too."""
    return torch.compiler.is_exporting() and getattr(torch.compiler, "_is_exporting_flag", True)


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def backward_pass() -> int:
    """The number of the backward pass that this thread is running, or -1."""
    return _C._current_graph_task_id()


def current_trace() -> Any:
    """An object that lasts as long as the graph which AOTAutograd is now recording, or None."""
    return _C._get_dispatch_mode(_C._TorchDispatchModeKey.FUNCTIONAL)


def process_group(name: Any) -> Any:
    return dist.distributed_c10d._resolve_process_group(name)
