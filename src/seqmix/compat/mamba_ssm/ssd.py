"""The Mamba-2 functions of mamba-ssm. States are [sequences, heads, P, N], and `chunk_size` is a hint."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import seqmix
from seqmix.chunked.gates import mamba_dt
from seqmix.compat.norms import Norm, normalized
from seqmix.nn.projection import convolve_parts
from seqmix.runtime import checks, sequences
from seqmix.runtime.precision import wide


def mamba_chunk_scan_combined(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    seq_idx: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: Sequence[float] = (0.0, math.inf),
    return_final_states: bool = False,
    return_varlen_states: bool = False,
    state_dtype: torch.dtype | None = None,
) -> Any:
    """x and z are [batch, time, heads, P], and B and C [batch, time, groups, N].

    `seq_idx` separates sequences, and a row's initial state is that of its first. `cu_seqlens` only says where
    `return_varlen_states` takes the states.
    """
    checks.check_float("x", x)
    checks.check_optional("z", z, x.device, "like x", x.shape)
    if return_varlen_states and cu_seqlens is None:
        raise ValueError("return_varlen_states needs cu_seqlens, got None")
    tensors = _operands(C, B, x, z)
    options: dict[str, Any] = {
        "scale": 1.0,
        "D": D,
        "initial_state": None if initial_states is None else initial_states.mT,
    }
    options |= _gates(dt, A, dt_bias, dt_softplus, dt_limit, seq_idx)
    with torch.autocast(x.device.type, enabled=False):
        results = seqmix.linear_attention(*tensors, **options, return_state=return_final_states)
    out, states = (results[0], [results[1]]) if return_final_states else (results, [])
    if return_varlen_states and cu_seqlens is not None:
        states.append(_states_at(cu_seqlens, tensors, options).to(state_dtype or C.dtype))
    out = _gated(out, z, x)
    return (out, *(state.mT.to(state_dtype or state.dtype).contiguous() for state in states)) if states else out


def _operands(C: Tensor, B: Tensor, x: Tensor, z: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """q, k and v in one dtype. A gate may bring a result back into float16's range, so it comes before rounding."""
    dtype = _result_dtype(x)
    dtype = torch.float32 if z is not None and dtype == torch.float16 else dtype
    return C.to(dtype), B.to(dtype), x.to(dtype)


def _result_dtype(x: Tensor) -> torch.dtype:
    narrowed = x.dtype != torch.float64 and not x.is_meta and torch.is_autocast_enabled(x.device.type)
    return torch.get_autocast_dtype(x.device.type) if narrowed else x.dtype


def _gated(out: Tensor, z: Tensor | None, x: Tensor) -> Tensor:
    return out if z is None else (out * F.silu(z.to(torch.promote_types(z.dtype, out.dtype)))).to(_result_dtype(x))


def _gates(
    dt: Tensor, A: Tensor, bias: Tensor | None, softplus: bool, limit: Sequence[float], seq_idx: Tensor | None
) -> dict[str, Any]:
    """A decay of zero ends a sequence, and needs no count of them."""
    if seq_idx is None:
        return {"beta": dt, "A": A, "dt_bias": bias, "dt_softplus": softplus, "dt_limit": tuple(limit)}
    checks.check_integers("seq_idx", seq_idx, dt.device, "[batch, time]", dt.shape[:2])
    steps = mamba_dt(dt.to(wide(dt)), bias, softplus, limit)
    starts = F.pad(seq_idx.diff() != 0, (1, 0))[:, : dt.shape[1], None]
    return {"beta": steps, "log_decay": (A * steps).masked_fill(starts, -math.inf)}


@torch.no_grad()
def _states_at(cu_seqlens: Tensor, tensors: tuple[Tensor, Tensor, Tensor], options: dict[str, Any]) -> Tensor:
    """After each packed sequence, with no gradient. They are snapshots of the one row."""
    (q, _, v), initial = tensors, options["initial_state"]
    checks.check_cu_seqlens("cu_seqlens", cu_seqlens, v.device, v.shape[0])
    count = len(cu_seqlens) - 1
    pool = v.new_zeros(count + 1, v.shape[2], q.shape[3], v.shape[3], dtype=wide(v))
    if initial is not None:
        pool[:1] = initial
    bounds = sequences.checked("cu_seqlens", cu_seqlens, v.shape[1])  # as counts, INVALID ones give NaN
    slots = torch.where((bounds.diff() > 0) | (bounds[1:] < 0), torch.arange(1, count + 1, device=v.device), -1)
    rest = {name: x for name, x in options.items() if name != "initial_state"}
    seqmix.linear_attention_step(
        *tensors, **rest, state=pool, snapshot_counts=bounds[None, 1:], snapshot_slots=slots[None]
    )
    return pool[1:]


def mamba_split_conv1d_scan_combined(
    zxbcdt: Tensor,
    conv1d_weight: Tensor,
    conv1d_bias: Tensor | None,
    dt_bias: Tensor,
    A: Tensor,
    D: Tensor,
    chunk_size: int,
    initial_states: Tensor | None = None,
    seq_idx: Tensor | None = None,
    dt_limit: Sequence[float] = (0.0, math.inf),
    return_final_states: bool = False,
    activation: str | None = "silu",
    rmsnorm_weight: Tensor | None = None,
    rmsnorm_eps: float = 1e-6,
    outproj_weight: Tensor | None = None,
    outproj_bias: Tensor | None = None,
    headdim: int | None = None,
    ngroups: int = 1,
    norm_before_gate: bool = True,
    state_dtype: torch.dtype | None = None,
) -> Any:
    """The columns are z, x, B, C and dt. Any before those are the two halves of a gated MLP, which joins the output."""
    if D.dim() == 1 and headdim is None:
        raise ValueError("headdim is needed when D has one number for each head, got None")
    heads, size = len(D), D.shape[1] if headdim is None else headdim
    inner, channels = heads * size, len(conv1d_weight)
    state_size, extra = (channels - inner) // (2 * ngroups), zxbcdt.shape[-1] - inner - channels - heads
    if state_size < 1 or channels != inner + 2 * ngroups * state_size or extra < 0 or extra % 2:
        needed = f"{inner} columns of z, the convolution's {channels} of x, B and C, and {heads} of dt"
        raise ValueError(f"zxbcdt must have {needed}, got {zxbcdt.shape[-1]}")
    if activation not in (None, "silu", "swish"):
        raise ValueError(f"activation must be None, 'silu' or 'swish', got {activation!r}")
    sizes = [extra, inner, inner, ngroups * state_size, ngroups * state_size, heads]
    mlp, z, *parts, dt = zxbcdt.split(sizes, -1)
    convolved = convolve_parts(parts, conv1d_weight, conv1d_bias, activation=activation and "silu", seq_idx=seq_idx)
    x, B, C = (part.unflatten(-1, (count, -1)) for part, count in zip(convolved, (heads, ngroups, ngroups)))
    gate = z.unflatten(-1, (heads, size)) if rmsnorm_weight is None else None
    results = mamba_chunk_scan_combined(
        x, dt, A, B, C, chunk_size, D, gate, dt_bias, initial_states, seq_idx, None, True, dt_limit,
        return_final_states, state_dtype=state_dtype,
    )  # fmt: skip
    out = (results[0] if return_final_states else results).flatten(2)
    if rmsnorm_weight is not None:
        out = rmsnorm_fn(out, rmsnorm_weight, None, z, rmsnorm_eps, inner // ngroups, norm_before_gate)
    if extra:
        value, gate = mlp.chunk(2, -1)
        out = torch.cat([F.silu(value) * gate, out], -1)
    if outproj_weight is not None:
        out = F.linear(out, outproj_weight, outproj_bias)
    elif outproj_bias is not None:
        raise ValueError("outproj_bias needs outproj_weight, got None")
    return (out, results[1]) if return_final_states else out


def selective_state_update(
    state: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    state_batch_indices: Tensor | None = None,
) -> Tensor:
    """One token, in place. x and dt are [batch, heads, P], and A is [heads, P, N]; or all lack the heads.

    Mamba-2's dt, A and bias are expansions of one number for each head. Any other call is Mamba-1's.
    """
    state = state.detach()  # it may have come from a prefill with gradients on
    B, C = ((y if y.dim() == 3 else y[:, None])[:, None] for y in (B, C))
    options: dict[str, Any] = {"slots": state_batch_indices, "dt_softplus": dt_softplus}
    if state.dim() == 3 or any([dt.stride(2), *A.stride()[1:], 0 if dt_bias is None else dt_bias.stride(1)]):
        own_x, dt, z = x.flatten(1)[:, None], dt.flatten(1)[:, None], z if z is None else z.flatten(1)[:, None]
        D, dt_bias = (y if y is None else y.flatten() for y in (D, dt_bias))
        pool, A = state.view(len(state), -1, state.shape[-1]), A.flatten(0, -2)
        out = seqmix.selective_scan_step(own_x, dt, A, B, C, D, z, state=pool, dt_bias=dt_bias, **options)
        return out.view(x.shape).to(_result_dtype(x))
    options |= {"beta": dt[:, None, :, 0], "A": A[:, 0, 0], "dt_bias": None if dt_bias is None else dt_bias[:, 0]}
    q, k, v = _operands(C, B, x[:, None], z)
    with torch.autocast(x.device.type, enabled=False):
        out = seqmix.linear_attention_step(q, k, v, state=state.mT, D=D, scale=1.0, **options)
    return _gated(out.view(x.shape), z, x)


def rmsnorm_fn(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    z: Tensor | None = None,
    eps: float = 1e-6,
    group_size: int | None = None,
    norm_before_gate: bool = True,
) -> Tensor:
    """`norm(x) * silu(z)`, or without `norm_before_gate` `norm(x * silu(z))`."""
    return normalized(x, weight, bias, z, eps=eps, group_size=group_size, norm_before_gate=norm_before_gate)


class RMSNorm(Norm):
    def __init__(
        self, hidden_size: int, eps: float = 1e-5, group_size: int | None = None, norm_before_gate: bool = True,
        device: Any = None, dtype: Any = None,
    ) -> None:  # fmt: skip
        super().__init__(hidden_size, eps, device, dtype)
        self.group_size, self.norm_before_gate = group_size, norm_before_gate

    def forward(self, x: Tensor, z: Tensor | None = None) -> Tensor:
        return rmsnorm_fn(x, self.weight, None, z, self.eps, self.group_size, self.norm_before_gate)
