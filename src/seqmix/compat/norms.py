"""The RMS norm as other packages offer it: the gate, the weight and a bias are each optional."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import seqmix
from seqmix.runtime.precision import wide


def normalized(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, gate: Tensor | None, *, eps: float, activation: str = "silu",
    group_size: int | None = None, norm_before_gate: bool = True,
) -> Tensor:  # fmt: skip
    if activation not in ("silu", "sigmoid"):
        raise ValueError(f"activation must be 'swish', 'silu' or 'sigmoid', got {activation!r}")
    if gate is not None and bias is None:
        return seqmix.gated_rms_norm(
            x, gate, x.new_ones(x.shape[-1]) if weight is None else weight, activation=activation, eps=eps,
            group_size=group_size, norm_before_gate=norm_before_gate,
        )  # fmt: skip
    out, size = x.to(wide(x)), group_size or x.shape[-1]
    if x.shape[-1] % size:
        raise ValueError(f"group_size must divide the {x.shape[-1]} channels of x, got {group_size}")
    activated = None if gate is None else (F.silu if activation == "silu" else F.sigmoid)(gate.to(out.dtype))
    out = out if activated is None or norm_before_gate else out * activated
    out = F.rms_norm(out.unflatten(-1, (-1, size)), (size,), eps=eps).flatten(-2)
    out = out if weight is None else out * weight
    out = out if bias is None else out + bias
    return (out * activated if activated is not None and norm_before_gate else out).to(x.dtype)


class Norm(nn.Module):
    """The parameters of the packages' norm modules."""

    def __init__(
        self, size: int, eps: float, device: Any, dtype: Any, *, weight: bool = True, bias: bool = False
    ) -> None:
        super().__init__()
        self.hidden_size, self.eps = size, eps
        self.weight = nn.Parameter(torch.ones(size, device=device, dtype=dtype)) if weight else None
        self.bias = nn.Parameter(torch.zeros(size, device=device, dtype=dtype)) if bias else None

    def reset_parameters(self) -> None:
        for parameter, value in ((self.weight, 1), (self.bias, 0)):
            if parameter is not None:
                nn.init.constant_(parameter, value)
