"""Adding up the shares that many programs have found of a parameter's gradient, always in one order."""

from dataclasses import dataclass

import triton.language as tl

from seqmix.runtime.plans.buffers import Array
from seqmix.runtime.plans.plan import Plan
from seqmix.runtime.triton.launch import ceil_div, kernel

_TILE = 4096  # elements


@dataclass(frozen=True)
class _Config:
    rows: int
    columns: int
    parts: int  # that go to `weight`
    warps: int = 8
    stages: int = 3


@kernel("seqmix_sum_shares", "rows")
def _sum_shares(
    shares: tl.tensor, shares_strides: tl.tuple, weight: tl.tensor, bias: tl.tensor, rows: tl.tensor,
    columns: tl.tensor, cfg: tl.constexpr,
) -> None:  # fmt: skip
    blocks = tl.cdiv(columns, cfg.columns)
    part, column = tl.program_id(0) // blocks, tl.program_id(0) % blocks * cfg.columns + tl.arange(0, cfg.columns)
    first = shares + part.to(tl.int64) * shares_strides[1] + column[None, :] * shares_strides[2]
    sums = tl.zeros([cfg.rows, cfg.columns], tl.float32)
    for start in range(0, rows, cfg.rows):
        row = (start + tl.arange(0, cfg.rows)).to(tl.int64)[:, None]
        sums += tl.load(first + row * shares_strides[0], (row < rows) & (column[None, :] < columns), other=0.0)
    total = tl.sum(sums, 0)
    if part < cfg.parts:
        tl.store(weight + column.to(tl.int64) * cfg.parts + part, total, column < columns)
    if bias is not None:
        if part == cfg.parts:
            tl.store(bias + column, total, column < columns)


def sum_shares(plan: Plan, shares: Array, weight: Array, bias: Array | None = None) -> None:
    """From `shares` [rows, parts or parts + 1, columns] to `weight` [columns, parts], and the last part to `bias`."""
    rows, _, columns = shares.shape
    parts = 1 if weight.dim() == 1 else int(weight.shape[1])
    width = 32 if parts * columns >= 32 * plan.gpu.processors else 8  # narrower, so that few columns fill the GPU too
    programs = (parts + (bias is not None)) * ceil_div(columns, width)
    cfg = _Config(_TILE // width, width, parts)
    plan.launch(_sum_shares, programs, cfg, shares=shares, weight=weight, bias=bias, rows=rows, columns=columns)
