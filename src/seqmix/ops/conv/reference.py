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
    seq_idx: Tensor | None = None,
    dilation: int = 1,
) -> tuple[Tensor, Tensor]:
    """Return the output and the final state of a dense batch."""
    (batch, length, channels), reach = x.shape, (weight.shape[1] - 1) * dilation
    history = torch.cat([x.new_zeros(batch, reach, channels) if initial_state is None else initial_state, x], 1)
    numbers = x.new_zeros(batch, length, 1) if seq_idx is None else seq_idx[..., None]
    out = torch.zeros_like(x) if bias is None else bias.expand_as(x)
    for first, tap in zip(range(0, reach + 1, dilation), weight.T):
        read = torch.arange(first, first + length, device=x.device)
        shared = (numbers[:, (read - reach).clamp(min=0)] == numbers) & (numbers >= 0)
        out = out + torch.where(shared, history[:, read], 0) * tap
    return torch.where(numbers < 0, 0, F.silu(out) if activation == "silu" else out), history[:, length:]
