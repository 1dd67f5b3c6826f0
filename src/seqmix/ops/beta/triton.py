"""`beta_sigmoid` in Triton: y = scale sigmoid(x) and dx = dy scale sigmoid(x) sigmoid(-x), in float32."""

from typing import NamedTuple

import triton.language as tl
from torch import Tensor

from seqmix.ops.beta.problem import Problem
from seqmix.runtime.triton.launch import ceil_div, kernel, unsupported_dtype


class _Config(NamedTuple):
    block: int = 1024
    warps: int = 4
    stages: int = 1


@kernel()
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


def forward(p: Problem) -> list[Tensor]:
    return [_run(p, None, p.new_results()[0])]


def backward(p: Problem, kept: list[Tensor], grads: list[Tensor]) -> dict[str, Tensor]:
    return {"x": _run(p, grads[0].contiguous(), p.new_gradient("x"))}


def _run(p: Problem, d_y: Tensor | None, out: Tensor) -> Tensor:
    cfg, size = _Config(), out.numel()
    _sigmoid.launch(ceil_div(size, cfg.block), cfg, p.x.contiguous(), d_y, out, size, p.scale)
    return out
