"""`beta_sigmoid` in Triton: y = scale sigmoid(x) and dx = dy scale sigmoid(x) sigmoid(-x), in float32."""

from collections.abc import Sequence
from dataclasses import dataclass

import triton.language as tl

from seqmix.ops.beta.problem import Problem
from seqmix.runtime.plans.buffers import Array, Arrays
from seqmix.runtime.plans.plan import Plan
from seqmix.runtime.protocols import Gradients
from seqmix.runtime.triton.launch import ceil_div, kernel, unsupported_dtype


@dataclass(frozen=True)
class _Config:
    block: int = 1024
    warps: int = 4
    stages: int = 1


@kernel("seqmix_beta_sigmoid")
def _sigmoid(
    x: tl.tensor, d_y: tl.tensor, out: tl.tensor, size: tl.tensor, scale: tl.tensor, cfg: tl.constexpr
) -> None:
    """Write y, or dx when given dy."""
    at = tl.program_id(0).to(tl.int64) * cfg.block + tl.arange(0, cfg.block)
    logits = tl.load(x + at, at < size).to(tl.float32)
    y = scale * tl.sigmoid(logits)
    if d_y is not None:
        y *= tl.sigmoid(-logits) * tl.load(d_y + at, at < size)
    tl.store(out + at, y, at < size)


def unsupported(p: Problem) -> str | None:
    return unsupported_dtype(p.x)


def forward(plan: Plan, p: Problem, out: Array) -> None:
    _launch(plan, p, None, out)


def backward(plan: Plan, p: Problem, kept: Sequence[Array], grads: Gradients[Array]) -> Arrays:
    return {"x": _launch(plan, p, plan.dense(grads[0]), p.new_gradient("x"))}


def _launch(plan: Plan, p: Problem, d_y: Array | None, out: Array) -> Array:
    cfg, size = _Config(), out.numel()
    plan.launch(_sigmoid, ceil_div(size, cfg.block), cfg, x=plan.dense(p.x), d_y=d_y, out=out, size=size, scale=p.scale)
    return out
