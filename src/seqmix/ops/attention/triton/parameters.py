"""The gradients of attention's parameters, from what its kernels leave for each query in [batch, heads, queries]."""

from dataclasses import dataclass
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from seqmix.ops.attention.problem import Problem
from seqmix.runtime.plans.buffers import Array
from seqmix.runtime.plans.plan import Plan
from seqmix.runtime.triton.launch import kernel
from seqmix.runtime.triton.sequences import layout_arguments


@dataclass(frozen=True)
class _Config:
    queries: int = 4096
    warps: int = 8
    stages: int = 1


@kernel("seqmix_attention_sink_gradients", "sequences", "total")
def _sum_sinks(
    sinks: tl.tensor, lse: tl.tensor, delta: tl.tensor, d_sinks: tl.tensor, cu_seqlens: tl.tensor,
    sequences: tl.tensor, total: tl.tensor, cfg: tl.constexpr,
) -> None:  # fmt: skip
    """A sink is a score whose value is zero, so its gradient is the sum of -weight x delta. A program takes a head."""
    head, heads = tl.program_id(0), tl.num_programs(0)
    if cu_seqlens is None:
        first, end = tl.zeros([], tl.int64), sequences.to(tl.int64) * total
    else:
        first, end = tl.load(cu_seqlens).to(tl.int64), tl.load(cu_seqlens + sequences).to(tl.int64)
    sink, sums = tl.load(sinks + head).to(tl.float32), tl.zeros([cfg.queries], tl.float32)
    for start in range(first, end, cfg.queries):
        query = start + tl.arange(0, cfg.queries)
        at = (query // total * heads + head) * total + query % total
        logs = tl.load(lse + at, query < end, other=float("-inf"))
        weights = tl.where(logs == float("-inf"), 0.0, tl.exp(tl.where(sink > logs, 0.0, sink - logs)))
        sums -= weights * tl.load(delta + at, query < end, other=0.0)
    tl.store(d_sinks + head, tl.sum(sums))


def sink_gradient(plan: Plan, p: Problem, lse: Array, delta: Array) -> Array:
    d_sinks, layout = p.new_gradient("sinks"), layout_arguments(p.q.shape[0], p.q.shape[1], p.cu_seqlens)
    sinks = plan.dense(p.scores.sinks)
    plan.launch(_sum_sinks, p.q.shape[2], _Config(), sinks=sinks, lse=lse, delta=delta, d_sinks=d_sinks, **layout)
    return d_sinks


def slope_gradient(plan: Plan, p: Problem, partials: Any) -> Array:
    plan.call(sum_slopes, d_slopes := p.new_gradient("alibi_slopes"), partials, p.cu_seqlens)
    return d_slopes


def sum_slopes(d_slopes: Tensor, partials: Tensor, cu_seqlens: Tensor | None) -> None:
    """Over everything if the sequences share their slopes, and otherwise over each sequence."""
    count, heads = d_slopes.shape
    if count == 1:
        d_slopes.copy_(partials.sum((0, 2)))
    elif cu_seqlens is None or count == 0:
        d_slopes.copy_(partials.sum(2)[:count])
    else:
        tokens = torch.arange(partials.shape[2], device=partials.device)
        owner = torch.bucketize(tokens, cu_seqlens[1:-1].long().contiguous(), right=True)
        d_slopes.copy_(partials.new_zeros(count, heads).index_put_((owner,), partials[0].T, accumulate=True))
