"""The definition of the causal convolution, in the dtype of its inputs."""

import torch
import torch.nn.functional as F
from torch import Tensor


def causal_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    initial_state: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the output and the final state of a dense batch."""
    (batch, length, channels), width = x.shape, weight.shape[1]
    history = torch.cat([x.new_zeros(batch, width - 1, channels) if initial_state is None else initial_state, x], 1)
    out = torch.stack([history[:, i : i + length] * weight[:, i] for i in range(width)]).sum(0)
    out = out if bias is None else out + bias
    return F.silu(out) if activation == "silu" else out, history[:, length:]
