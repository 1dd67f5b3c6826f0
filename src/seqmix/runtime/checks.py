"""Argument checks. Each error names the argument, what it got and what it needs."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from numbers import Integral, Real

import torch
from torch import Tensor

FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
# Kernels count tokens and programs in 32 bits, and need room for sums of a few lengths.
MAX_TOKENS, MAX_SEQUENCES, MAX_PROGRAMS = 2**28, 2**24, 2**31 - 1
# The bounds of float32, with room for a change of base.
SMALLEST, LARGEST = 1e-37, 1e38


def check_tensor(name: str, x: object, device: torch.device | None = None) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, got {type(x).__name__}")
    if device is not None and x.device != device:
        raise ValueError(f"{name} must be on {device} like the other tensors, got {x.device}")


def check_float(name: str, x: Tensor, device: torch.device | None = None) -> None:
    if not (isinstance(x, Tensor) and x.dtype in FLOATS and (device is None or x.device == device)):
        check_tensor(name, x, device)
        raise TypeError(f"{name} must be bfloat16, float16, float32 or float64, got {x.dtype}")


def check_shape(name: str, x: Tensor, meaning: str, *allowed: Sequence[int]) -> None:
    given = x.shape
    for shape in allowed:
        if len(given) == len(shape) and given == tuple(shape):
            return
    needed = " or ".join([str(list(shape)) for shape in allowed])
    raise ValueError(f"{name} must have shape {meaning} = {needed}, got {list(x.shape)}")


def check_optional(name: str, x: Tensor | None, device: torch.device, meaning: str, *allowed: Sequence[int]) -> None:
    """Check a floating-point tensor that may be absent."""
    if x is not None:
        check_float(name, x, device)
        check_shape(name, x, meaning, *allowed)


def check_integers(name: str, x: Tensor | None, device: torch.device, meaning: str, shape: Sequence[int]) -> None:
    """Check a tensor of indices that may be absent."""
    if x is not None:
        check_tensor(name, x, device)
        if x.dtype not in (torch.int32, torch.int64):
            raise TypeError(f"{name} must be int32 or int64, got {x.dtype}")
        check_shape(name, x, meaning, shape)


def check_booleans(name: str, x: Tensor | None, device: torch.device, meaning: str, shape: Sequence[int]) -> None:
    """Check a mask that may be absent."""
    if x is not None:
        check_tensor(name, x, device)
        if x.dtype != torch.bool:
            raise TypeError(f"{name} must be torch.bool, got {x.dtype}")
        check_shape(name, x, meaning, shape)


def check_writable(name: str, x: Tensor) -> None:
    """Check a tensor that is updated in place."""
    if x.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"{name} is updated in place and must not require a gradient, got one that does")
    for size, stride in zip(x.shape, x.stride()):
        if stride == 0 and size > 1:
            raise ValueError(f"{name} is updated in place and must not be expanded, got strides {x.stride()}")


def check_out(out: Tensor | None, like: Tensor, shape: Sequence[int]) -> None:
    """Check a step's `out`, which may be absent."""
    if out is not None:
        check_tensor("out", out, like.device)
        if out.dtype != like.dtype:
            raise TypeError(f"out must have the result's dtype, {like.dtype}, got {out.dtype}")
        check_shape("out", out, "like the result", shape)
        check_writable("out", out)


def writing(*tensors: Tensor) -> AbstractContextManager[object]:
    """The mode in which to update these: one made under `inference_mode` can be updated only under it."""
    if not torch.compiler.is_compiling() and any(x.is_inference() for x in tensors):
        return torch.inference_mode()
    return torch.no_grad()


def check_number(name: str, x: float, like: Tensor | None = None) -> float:
    """A number that kernels hold in float32, or in float64 where `like` has that dtype."""
    if type(x) is not float and (isinstance(x, bool) or not isinstance(x, (float, int, Real))):
        raise TypeError(f"{name} must be a number, got {type(x).__name__}")
    if not isinstance(x, (float, int)):  # NumPy would compare in its own narrow dtype
        x = float(x)
    if not -LARGEST <= x <= LARGEST:
        if not -math.inf < x < math.inf:
            raise ValueError(f"{name} must be finite, got {x}")
        if like is None or like.dtype != torch.float64:
            raise ValueError(f"{name} must be from {-LARGEST} to {LARGEST}, to fit float32, got {x}")
    return float(x)


def is_integer(x: object) -> bool:
    """NumPy's integers count."""
    return isinstance(x, (int, torch.SymInt, Integral))


def checked_integer(name: str, x: int, least: int, most: int | None) -> int:
    if isinstance(x, bool) or not is_integer(x):
        raise TypeError(f"{name} must be an integer, got {type(x).__name__}")
    if x < least or (most is not None and x > most):
        raise ValueError(
            f"{name} must be {f'at least {least}' if most is None else f'from {least} to {most}'}, got {x}"
        )
    return x if isinstance(x, (int, torch.SymInt)) else int(x)


def check_extent(name: str, batch: int, length: int) -> None:
    """Compiled code checks this when it runs. Before that, it would bound the lengths that the compiler may assume."""
    if torch.compiler.is_compiling():
        return
    if batch > MAX_SEQUENCES or length > MAX_TOKENS:
        limits = f"{MAX_SEQUENCES} sequences and {MAX_TOKENS} tokens along time"
        raise ValueError(f"{name} must have at most {limits}, got {batch} and {length}")


def check_programs(programs: int) -> None:
    if programs > MAX_PROGRAMS:
        raise ValueError(f"sequences x heads x tiles must be at most {MAX_PROGRAMS} in one call, got {programs}")


def deterministic(asked: bool) -> bool:
    return bool(asked) or torch.are_deterministic_algorithms_enabled()


def autocast(*tensors: Tensor) -> Sequence[Tensor]:
    """In the dtype of autocast, if that is on for their device."""
    kind = "cuda" if tensors[0].is_cuda else tensors[0].device.type
    if kind == "meta" or not torch.is_autocast_enabled(kind):
        return tensors
    return [x if x.dtype == torch.float64 else x.to(torch.get_autocast_dtype(kind)) for x in tensors]


def checked_qkv(
    q: Tensor, k: Tensor, v: Tensor, max_key_size: int, max_value_size: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Check what attention and the recurrences all ask of q, k and v, and apply autocast to them."""
    check_float("q", q)
    device = q.device
    check_float("k", k, device)
    check_float("v", v, device)
    q, k, v = autocast(q, k, v)
    needed, running = q.dtype, not torch.compiler.is_compiling()
    for name, x, max_size in (("q", q, max_key_size), ("k", k, max_key_size), ("v", v, max_value_size)):
        if x.dtype is not needed:
            raise TypeError(f"{name} must have the dtype of q, {q.dtype}, got {x.dtype}")
        shape = x.shape
        if len(shape) != 4 or shape[2] == 0:
            raise ValueError(f"{name} must have shape [batch, time, heads, dim] with heads > 0, got {list(shape)}")
        batch, length, _, size = shape
        if not 0 < size <= max_size:
            raise ValueError(f"{name} must have a head size from 1 to {max_size}, got {size}")
        if running and (batch > MAX_SEQUENCES or length > MAX_TOKENS):
            check_extent(name, batch, length)
    return q, k, v


def check_cu_seqlens(name: str, cu_seqlens: Tensor, device: torch.device, batch: int) -> None:
    """Check all but the values, which `sequences.check_boundaries` reads where that is free."""
    check_tensor(name, cu_seqlens, device)
    if cu_seqlens.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"{name} must be int32 or int64, got {cu_seqlens.dtype}")
    shape = cu_seqlens.shape
    if len(shape) != 1 or shape[0] < 1:
        raise ValueError(f"{name} must have shape [sequences + 1], got {list(shape)}")
    check_extent(name, shape[0] - 1, 0)
    if batch != 1:
        raise ValueError(f"{name} describes a packed batch, which needs a batch size of 1, got {batch}")


def checked_packing(q: Tensor, k: Tensor, cu_seqlens: Tensor | None, cu_seqlens_k: Tensor | None) -> Tensor | None:
    """The keys' boundaries."""
    if cu_seqlens is None:
        if cu_seqlens_k is not None:
            raise ValueError("cu_seqlens_k needs the queries' boundaries too, got cu_seqlens=None")
        return None
    check_cu_seqlens("cu_seqlens", cu_seqlens, q.device, q.shape[0])
    if cu_seqlens_k is None:
        if k.shape[1] != q.shape[1]:
            raise ValueError(f"cu_seqlens_k is needed for {q.shape[1]} queries and {k.shape[1]} keys, got None")
        return cu_seqlens
    check_cu_seqlens("cu_seqlens_k", cu_seqlens_k, q.device, q.shape[0])
    check_shape("cu_seqlens_k", cu_seqlens_k, "like cu_seqlens", cu_seqlens.shape)
    return cu_seqlens_k
