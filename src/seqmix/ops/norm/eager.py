"""The gated RMS norm in PyTorch."""

from collections.abc import Sequence

from torch import Tensor

from seqmix.ops.norm.problem import Problem
from seqmix.runtime import precision
from seqmix.runtime.precision import wide
from seqmix.runtime.protocols import Gradients


def unsupported(p: Problem) -> str | None:
    return None


def forward(p: Problem) -> list[Tensor]:
    normed, _, activated, _ = _parts(p)
    return [p.new_results()[0].copy_(normed.mul_(p.weight) if p.gate_first else normed.mul_(p.weight).mul_(activated))]


def backward(p: Problem, kept: Sequence[Tensor], grads: Gradients[Tensor]) -> dict[str, Tensor]:
    normed, inverse_rms, activated, sigmoid = _parts(p)
    gate = p.gate.to(normed.dtype)
    slope = sigmoid * (-gate).sigmoid()
    slope = sigmoid + gate * slope if p.silu else slope
    d_weighted = grads[0].to(normed.dtype) if p.gate_first else grads[0] * activated
    d_normed = d_weighted * p.weight
    d_input = (d_normed - normed * _means(p, d_normed * normed)) * inverse_rms
    found = {
        "x": d_input * activated if p.gate_first else d_input,
        "gate": (d_input * p.x if p.gate_first else grads[0] * normed * p.weight) * slope,
        "weight": (d_weighted * normed).sum_to_size(p.weight.shape),
    }
    return {name: p.new_gradient(name).copy_(gradient) for name, gradient in found.items()}


def _means(p: Problem, x: Tensor) -> Tensor:
    """Each group's, in a shape that broadcasts to that of `x`."""
    means = x.unflatten(-1, (x.shape[-1] // p.size, p.size)).mean(-1)
    return means.repeat_interleave(p.size, -1) if means.shape[-1] > 1 else means


def _parts(p: Problem) -> tuple[Tensor, ...]:
    x, gate = p.x.to(wide(p.x)), p.gate.to(wide(p.x))
    sigmoid = precision.sigmoid(gate)
    activated = gate * sigmoid if p.silu else sigmoid
    x = x * activated if p.gate_first else x
    inverse_rms = (_means(p, x.square()) + p.eps).rsqrt()
    return x * inverse_rms, inverse_rms, activated, sigmoid
