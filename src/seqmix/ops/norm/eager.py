"""The gated RMS norm in PyTorch."""

from torch import Tensor

from seqmix.ops.norm.problem import Problem
from seqmix.runtime.precision import wide


def unsupported(p: Problem) -> str | None:
    return None


def forward(p: Problem) -> list[Tensor]:
    normed, _, gate, sigmoid = _parts(p)
    return [p.new_results()[0].copy_(normed.mul_(p.weight).mul_(gate * sigmoid if p.silu else sigmoid))]


def backward(p: Problem, kept: list[Tensor], grads: list[Tensor]) -> dict[str, Tensor]:
    normed, inverse_rms, gate, sigmoid = _parts(p)
    slope = sigmoid * (-gate).sigmoid()
    activated, slope = (gate * sigmoid, sigmoid + gate * slope) if p.silu else (sigmoid, slope)
    d_normed, by_normed = grads[0] * activated * p.weight, grads[0] * normed
    found = {
        "x": (d_normed - normed * (d_normed * normed).mean(-1, keepdim=True)) * inverse_rms,
        "gate": by_normed * p.weight * slope,
        "weight": (by_normed * activated).sum_to_size(p.weight.shape),
    }
    return {name: p.new_gradient(name).copy_(gradient) for name, gradient in found.items()}


def _parts(p: Problem) -> tuple[Tensor, ...]:
    x, gate = p.x.to(wide(p.x)), p.gate.to(wide(p.x))
    inverse_rms = (x.square().mean(-1, keepdim=True) + p.eps).rsqrt()
    return x * inverse_rms, inverse_rms, gate, gate.sigmoid()
