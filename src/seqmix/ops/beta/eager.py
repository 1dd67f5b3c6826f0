"""`beta_sigmoid` in PyTorch."""

from collections.abc import Sequence

from torch import Tensor

from seqmix.ops.beta.problem import Problem
from seqmix.runtime.precision import wide
from seqmix.runtime.protocols import Gradients


def unsupported(p: Problem) -> str | None:
    return None


def forward(p: Problem) -> list[Tensor]:
    return [p.new_results()[0].copy_(p.x).sigmoid_().mul_(p.scale)]


def backward(p: Problem, kept: Sequence[Tensor], grads: Gradients[Tensor]) -> dict[str, Tensor]:
    x = p.x.to(wide(p.x))
    return {"x": p.new_gradient("x").copy_(grads[0] * p.scale * x.sigmoid() * (-x).sigmoid())}
