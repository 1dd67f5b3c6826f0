"""Every private API of Python, PyTorch and Triton that seqmix uses. tests/test_api.py fails on one that is elsewhere.

Those that only save time have the public route beside them, which serves if a release drops them.
"""

import functools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.utils._device
import torch.utils._pytree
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


def may_be_set(variable: str) -> Callable[[], bool]:
    """A quick test for an environment variable. `os.environ` takes a microsecond to find that one is not set."""
    encoded = getattr(os.environ, "_data", None)
    if encoded is None:
        return lambda: True
    key = os.environ.encodekey(variable)
    return lambda: torch.compiler.is_compiling() or key in encoded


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


def compile_triton(jit: Any, examples: Sequence[Any], options: dict[str, Any]) -> Any:
    """The binary for arguments like `examples`. Inside `compiling_in`, this only starts the work."""
    return jit.warmup(*examples, grid=(1,), **options)


def compiling_in(pool: Executor) -> AbstractContextManager[object]:
    """Triton compiles on the pool's threads, and leaving the context waits for them."""
    import triton

    return triton.AsyncCompileMode(pool)


class TritonBinary(NamedTuple):
    """What the search for miscompiles reads of a binary."""

    ir: str  # TritonGPU IR, or "" if Triton kept none
    cubin: bytes
    arch: int | str
    stages: int
    key: str  # in Triton's cache

    @classmethod
    def of(cls, binary: Any) -> "TritonBinary":
        code, metadata = binary.asm, binary.metadata
        return cls(
            code.get("ttgir", ""), code.get("cubin", b""), metadata.target.arch, metadata.num_stages, binary.hash
        )


def cached_beside(binary: TritonBinary, name: str, find: Callable[[], str]) -> str:
    """A text that is found once, and kept in Triton's cache on disk with the binary."""
    from triton.runtime.cache import get_cache_manager

    cache = get_cache_manager(binary.key)
    return Path(cache.get_file(name) or cache.put(find(), name, binary=False)).read_text()


def cuobjdump() -> str:
    """The path of the one that Triton brings."""
    import triton

    return triton.knobs.nvidia.cuobjdump.path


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

assume = torch._check  # tells the compiler a fact about sizes, and checks it at run time
assert_on_device = torch._assert_async
tree_map_only = torch.utils._pytree.tree_map_only
# The kernel behind `scaled_dot_product_attention`, which also returns the log-sum-exp.
cpu_attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
cpu_attention_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward


def write_count(x: Tensor) -> int:
    """It rises whenever `x` is changed in place."""
    return x._version


def members(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """A module's own submodules and parameters by name, with those that are None."""
    return module._modules, module._parameters


def set_members(module: torch.nn.Module, modules: dict[str, Any], parameters: dict[str, Any]) -> None:
    """Give a shallow copy of a module other members, of any type, without touching the original's."""
    module._modules, module._parameters = modules, parameters


def in_transform() -> bool:
    """Whether `torch.func.vmap`, `grad` or one of their like is under way."""
    return _C._are_functorch_transforms_active()


def has_hooks(module: torch.nn.Module, but_for_accelerate: bool = False) -> bool:
    """Whether calling a module does more than its class's `forward`."""
    hooks = module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks
    is_wrapped = "forward" in module.__dict__
    if is_wrapped and but_for_accelerate:
        is_wrapped = type(module.__dict__.get("_hf_hook")).__name__ != "AlignDevicesHook"
    return any(len(kind) > 0 for kind in hooks) or is_wrapped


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


_VIEW_NODES = ("Alias", "AsStrided", "Permute", "Select", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze", "View")


def is_first_channels(part: Tensor, whole: Tensor) -> bool:
    """Whether `part` is `whole[..., :n]`, also to autograd, so that its gradient may go to `whole` instead.

    Dynamo cannot trace this.
    """
    if part is whole:
        return True
    root = whole if whole._base is None else whole._base
    if part._base is not root or part.shape[:-1] != whole.shape[:-1] or part.shape[-1] > whole.shape[-1]:
        return False
    if any(size > 1 and a != b for size, a, b in zip(part.shape, part.stride(), whole.stride())):
        return False
    if part.storage_offset() != whole.storage_offset() or part.requires_grad != whole.requires_grad:
        return False
    if not (part.requires_grad and torch.is_grad_enabled()):
        return True
    is_watched = part.retains_grad or bool(part._backward_hooks)
    return not is_watched and _is_plain_view(part, root) and _is_plain_view(whole, root)


def _is_plain_view(x: Tensor, root: Tensor) -> bool:
    """A custom function may also return a view, and do anything with its gradient."""
    node: Any = x.grad_fn
    while x is not root and node is not None and node is not root.grad_fn and not hasattr(node, "variable"):
        if isinstance(node, torch.autograd.function.BackwardCFunction) or not node.name().startswith(_VIEW_NODES):
            return False
        node = node.next_functions[0][0]
    return x is root or (node is not None and (node is root.grad_fn or node.variable is root))
