"""The Mamba-1 functions of mamba-ssm, on [batch, channels, time]."""

import math
from typing import Any

import torch.nn.functional as F
from torch import Tensor

import seqmix
from seqmix.compat.norms import normalized
from seqmix.runtime import checks


def selective_scan_fn(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
) -> Any:
    """B and C are each [batch, N, time], [batch, groups, N, time], or a constant [channels, N]. A must be real."""
    checks.check_float("u", u)
    if u.dim() != 3:
        raise ValueError(f"u must have shape [batch, channels, time], got {list(u.shape)}")
    checks.check_float("delta", delta, u.device)
    checks.check_shape("delta", delta, "like u", u.shape)
    checks.check_optional("z", z, u.device, "like u", u.shape)
    B, C = _by_token("B", B, u), _by_token("C", C, u)
    if B.shape[2] != C.shape[2]:
        groups = math.lcm(B.shape[2], C.shape[2])
        B, C = (y[:, :, :, None].expand(-1, -1, -1, groups // y.shape[2], -1).flatten(2, 3) for y in (B, C))
    results = seqmix.selective_scan(
        u.mT, delta.mT, A, B, C, D, None if z is None else z.mT, dt_bias=delta_bias, dt_softplus=delta_softplus,
        return_state=return_last_state,
    )  # fmt: skip
    return (results[0].mT, results[1]) if return_last_state else results.mT


def _by_token(name: str, x: Tensor, u: Tensor) -> Tensor:
    """A view [batch, time, groups, N]. A constant has a group for each channel."""
    checks.check_float(name, x, u.device)
    if x.dim() not in (2, 3, 4):
        raise ValueError(f"{name} must have shape [batch, groups, N, time], or fewer axes, got {list(x.shape)}")
    if x.dim() == 2:
        checks.check_shape(name, x, "[channels, N]", (u.shape[1], x.shape[1]))
        return x.expand(len(u), u.shape[2], -1, -1)
    return (x[:, None] if x.dim() == 3 else x).permute(0, 3, 1, 2)


def mamba_inner_fn(
    xz: Tensor,
    conv1d_weight: Tensor,
    conv1d_bias: Tensor | None,
    x_proj_weight: Tensor,
    delta_proj_weight: Tensor,
    out_proj_weight: Tensor,
    out_proj_bias: Tensor | None,
    A: Tensor,
    B: Tensor | None = None,
    C: Tensor | None = None,
    D: Tensor | None = None,
    delta_bias: Tensor | None = None,
    B_proj_bias: Tensor | None = None,
    C_proj_bias: Tensor | None = None,
    delta_softplus: bool = True,
    checkpoint_lvl: int = 1,
    b_rms_weight: Tensor | None = None,
    c_rms_weight: Tensor | None = None,
    dt_rms_weight: Tensor | None = None,
    b_c_dt_rms_eps: float = 1e-6,
) -> Tensor:
    """A Mamba layer after its first projection, from [batch, 2 * channels, time] to [batch, time, width].

    B and C are projections of the convolution's output unless they are given.
    """
    checks.check_float("A", A)
    checks.check_float("xz", xz, A.device)
    checks.check_shape("xz", xz, "[batch, 2 * channels, time]", (len(xz), 2 * len(A), xz.shape[-1]))
    x, z = xz.mT.chunk(2, -1)
    x = seqmix.causal_conv(x, conv1d_weight.flatten(1), conv1d_bias, activation="silu")
    selected, rank, size = F.linear(x, x_proj_weight), delta_proj_weight.shape[1], A.shape[-1]

    def finished(y: Tensor, bias: Tensor | None, weight: Tensor | None) -> Tensor:
        y = y if bias is None else y + bias.to(y.dtype)
        return (y if weight is None else normalized(y, weight, None, None, eps=b_c_dt_rms_eps)).mT

    dt = finished(F.linear(selected[..., :rank], delta_proj_weight), None, dt_rms_weight)
    B = finished(selected[..., rank : rank + size], B_proj_bias, b_rms_weight) if B is None else B
    C = finished(selected[..., -size:], C_proj_bias, c_rms_weight) if C is None else C
    out = selective_scan_fn(x.mT, dt, A, B, C, D, z.mT, delta_bias, delta_softplus).mT
    return F.linear(out, out_proj_weight, None if out_proj_bias is None else out_proj_bias.to(out_proj_weight.dtype))
