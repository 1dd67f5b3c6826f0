"""The definition of the gated RMS norm, in the dtype of its inputs."""

import torch.nn.functional as F
from torch import Tensor


def gated_rms_norm(x: Tensor, gate: Tensor, weight: Tensor, *, activation: str = "silu", eps: float = 1e-6) -> Tensor:
    normed = x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()
    return normed * weight * (F.silu(gate) if activation == "silu" else gate.sigmoid())
