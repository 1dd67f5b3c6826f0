"""The sinks' gradient, from the row sums."""

import torch
from torch import Tensor


def gradient(sinks: Tensor, lse: Tensor, row_sums: Tensor) -> Tensor:
    """`row_sums` [batch, heads, queries] is sum(d_out * out) - d_lse. A sink is a score whose value is zero."""
    weights = torch.where(lse == -torch.inf, 0, (sinks[:, None].to(lse.dtype) - lse).clamp(max=0).exp())
    return -(weights * row_sums).sum((0, 2))
