"""The definition of the gated RMS norm, in the dtype of its inputs."""

import torch.nn.functional as F
from torch import Tensor


def gated_rms_norm(
    x: Tensor, gate: Tensor, weight: Tensor, *, activation: str = "silu", eps: float = 1e-6,
    group_size: int | None = None, norm_before_gate: bool = True,
) -> Tensor:  # fmt: skip
    activated = F.silu(gate) if activation == "silu" else gate.sigmoid()
    groups = (x if norm_before_gate else x * activated).unflatten(-1, (-1, group_size or x.shape[-1]))
    normed = (groups * (groups.square().mean(-1, keepdim=True) + eps).rsqrt()).flatten(-2) * weight
    return normed * activated if norm_before_gate else normed
