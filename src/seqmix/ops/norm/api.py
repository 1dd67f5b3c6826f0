"""`seqmix.gated_rms_norm`."""

from torch import Tensor

from seqmix.ops.norm.ops import OPERATOR
from seqmix.ops.norm.problem import Problem
from seqmix.runtime import backends, checks


def gated_rms_norm(
    x: Tensor, gate: Tensor, weight: Tensor, *, activation: str = "silu", eps: float = 1e-6, backend: str | None = None
) -> Tensor:
    """`x / sqrt(mean(x ** 2) + eps) * weight * activation(gate)` over the last dimension, computed in float32.

    Args:
        x, gate: of one shape, [..., dim]. The result has the dtype of `x`.
        weight: [dim].
        activation: "silu" or "sigmoid".
        eps: at least 0.
        backend: "triton" or "eager", to force one.
    """
    checks.check_float("x", x)
    if x.dim() == 0 or x.shape[-1] == 0:
        raise ValueError(f"x must have shape [..., dim] with dim > 0, got {list(x.shape)}")
    for name, tensor, meaning, shape in (("gate", gate, "like x", x.shape), ("weight", weight, "[dim]", x.shape[-1:])):
        checks.check_float(name, tensor, x.device)
        checks.check_shape(name, tensor, meaning, shape)
    if activation not in ("silu", "sigmoid"):
        raise ValueError(f"activation must be 'silu' or 'sigmoid', got {activation!r}")
    if checks.check_number("eps", eps, x) < 0:
        raise ValueError(f"eps must be at least 0, got {eps}")
    return OPERATOR(Problem(x, gate, weight, activation == "silu", float(eps), backends.requested(backend)))[0]
