"""Filling buffers, and zeroing a packed batch's padding: the tokens that lie in no sequence.

A kernel that runs anyway can zero padding too. It takes the arguments of a `Padding`, and has its `programs` call
`clear_padding`.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from seqmix.runtime.plans.plan import Plan
from seqmix.runtime.triton.launch import ceil_div, kernel
from seqmix.runtime.triton.sequences import boundary

_TOKENS, _COLUMNS = tl.constexpr(32), tl.constexpr(32)  # of a program, and of one of its stores
_AXES = tl.constexpr(5)  # the numbers in `padded_axes` for each tensor
_FILLED = tl.constexpr(4096)  # elements of each buffer that a program fills


@dataclass(frozen=True)
class _Config:
    warps: int = 4
    stages: int = 1


class Padding(NamedTuple):
    """Tensors [outer, time, ...] whose later axes merge into one. A dense batch has no padding, and no programs."""

    programs: Any
    arguments: dict[str, Any]

    @classmethod
    def of(cls, cu_seqlens: Any, *tensors: Any) -> "Padding":
        padded = [x for x in tensors if x is not None and cu_seqlens is not None]
        if not padded:
            return cls(0, {"padded": None, "padded_axes": None})
        axes = [
            (x.shape[0], math.prod(x.shape[2:]), x.stride()[0] if x.shape[0] > 1 else 0, x.stride()[1], x.stride()[-1])
            for x in padded
        ]
        arguments = {"padded": tuple(padded), "padded_axes": tuple(n for numbers in axes for n in numbers)}
        return cls(ceil_div(padded[0].shape[1], _TOKENS.value), arguments)


@triton.jit
def clear_padding(padded: tl.tuple, axes: tl.tuple, layout: tl.tuple, program: tl.tensor) -> None:
    if padded is not None:
        cu_seqlens, sequences, total = layout
        first, last = boundary(cu_seqlens, 0, total), boundary(cu_seqlens, sequences, total)
        begin = program * _TOKENS
        if (begin < first) | (tl.minimum(begin + _TOKENS, total) > last):
            tokens = (begin + tl.arange(0, _TOKENS)).to(tl.int64)[:, None]
            outside = ((tokens < first) | (tokens >= last)) & (tokens < total)
            for i in tl.static_range(len(padded)):
                _clear_tokens(padded[i], axes, i * _AXES, tokens, outside)


@triton.jit
def _clear_tokens(x: tl.tensor, axes: tl.tuple, first: tl.constexpr, tokens: tl.tensor, outside: tl.tensor) -> None:
    outer, inner = axes[first], axes[first + 1]
    outer_stride, token_stride, inner_stride = axes[first + 2], axes[first + 3], axes[first + 4]
    for plane in range(outer):
        rows = x + tl.cast(plane, tl.int64) * outer_stride + tokens * token_stride
        for start in range(0, inner, _COLUMNS):
            columns = (start + tl.arange(0, _COLUMNS)).to(tl.int64)[None, :]
            tl.store(rows + columns * inner_stride, 0.0, mask=outside & (columns < inner))


@kernel("seqmix_clear_padding", "sequences", "total")
def _clear(
    padded: tl.tuple, padded_axes: tl.tuple, counter: tl.tensor, cu_seqlens: tl.tensor, sequences: tl.tensor,
    total: tl.tensor, cfg: tl.constexpr,
) -> None:  # fmt: skip
    clear_padding(padded, padded_axes, (cu_seqlens, sequences, total), tl.program_id(0))
    if counter is not None:
        if tl.program_id(0) == 0:
            tl.store(counter, 0)


def zero_padding(plan: Plan, layout: dict[str, Any], *tensors: Any, counter: Any = None) -> None:
    """In a launch of its own, which can also zero one `counter`. `layout` comes from `layout_arguments`."""
    padding = Padding.of(layout["cu_seqlens"], *tensors)
    programs = padding.programs + (counter is not None)
    plan.launch(_clear, programs, _Config(), **padding.arguments, counter=counter, **layout)


@kernel("seqmix_fill", "value")
def _fill(buffers: tl.tuple, size: tl.tensor, value: tl.tensor, cfg: tl.constexpr) -> None:
    at = tl.program_id(0).to(tl.int64) * _FILLED + tl.arange(0, _FILLED)
    for i in tl.static_range(len(buffers)):
        tl.store(buffers[i] + at, value, at < size)


def fill(plan: Plan, value: float, *buffers: Any) -> None:
    """Buffers with one number of elements, and no gaps."""
    size = buffers[0].numel()
    plan.launch(_fill, ceil_div(size, _FILLED.value), _Config(), buffers=buffers, size=size, value=value)
