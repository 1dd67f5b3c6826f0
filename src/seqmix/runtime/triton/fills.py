"""Filling buffers."""

from dataclasses import dataclass

import torch
import triton.language as tl

from seqmix.runtime.plans.buffers import Array
from seqmix.runtime.plans.plan import Plan
from seqmix.runtime.triton.launch import ceil_div, kernel

_FILLED = tl.constexpr(4096)  # elements of each buffer that a program fills


@dataclass(frozen=True)
class _Config:
    warps: int = 4
    stages: int = 1


@kernel("seqmix_fill", "value")
def _fill(buffers: tl.tuple, size: tl.tensor, value: tl.tensor, cfg: tl.constexpr) -> None:
    at = tl.program_id(0).to(tl.int64) * _FILLED + tl.arange(0, _FILLED)
    for i in tl.static_range(len(buffers)):
        tl.store(buffers[i] + at, value, at < size)


def fill(plan: Plan, value: float, *buffers: Array) -> None:
    """Buffers with one number of elements, and no gaps."""
    size = buffers[0].numel()
    plan.launch(_fill, ceil_div(size, _FILLED.value), _Config(), buffers=buffers, size=size, value=value)


def zeroed_counter(plan: Plan) -> Array:
    """One int32. The launch that checks a packed batch's boundaries zeroes one in passing."""
    counter, plan.spare_counter = plan.spare_counter, None
    if counter is None:
        fill(plan, 0, counter := plan.new("counter", (1,), torch.int32))
    return counter
