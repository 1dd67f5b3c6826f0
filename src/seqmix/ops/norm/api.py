"""`seqmix.gated_rms_norm`."""

from torch import Tensor

from seqmix.ops.norm.ops import OPERATOR
from seqmix.ops.norm.problem import Problem
from seqmix.runtime import backends, checks


def gated_rms_norm(
    x: Tensor,
    gate: Tensor,
    weight: Tensor,
    *,
    activation: str = "silu",
    eps: float = 1e-6,
    group_size: int | None = None,
    norm_before_gate: bool = True,
    backend: str | None = None,
) -> Tensor:
    """`x / sqrt(mean(x ** 2) + eps) * weight * activation(gate)` over the last dimension, computed in float32.

    Args:
        x, gate: of one shape, [..., dim]. The result has the dtype of `x`.
        weight: [dim].
        activation: "silu" or "sigmoid".
        eps: at least 0.
        group_size: take the mean over each run of so many channels. It divides `dim`, and is `dim` by default.
        norm_before_gate: if false, normalise `x * activation(gate)` instead, as Mamba-2 does.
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
    size = 0 if group_size is None else checks.checked_integer("group_size", group_size, 1, None)
    if size and x.shape[-1] % size:
        raise ValueError(f"group_size must divide the {x.shape[-1]} channels of x, got {group_size}")
    problem = Problem(
        x=x, gate=gate, weight=weight, silu=activation == "silu", eps=float(eps), group_size=size,
        gate_first=not norm_before_gate, backend=backends.requested(backend),
    )  # fmt: skip
    return OPERATOR(problem)[0]
