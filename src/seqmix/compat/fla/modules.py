"""The parts of `fla.modules` that mixing layers are built from. Their state dicts are fla's."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import seqmix
from seqmix.compat.fla import ranks
from seqmix.compat.fla.calls import check_hints
from seqmix.compat.norms import Norm, normalized
from seqmix.compat.rotary import apply_rotary_emb, check_plain, positions_of, rates_of, rotated, unless_invalid
from seqmix.runtime.precision import wide


def _activation(name: str | None) -> Any:
    return "silu" if name == "swish" else name


def causal_conv1d(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, residual: Tensor | None = None,
    initial_state: Tensor | None = None, output_final_state: bool = False, activation: str | None = None,
    backend: str | None = None, cu_seqlens: Tensor | None = None, cu_seqlens_cpu: Tensor | None = None,
    chunk_indices: Tensor | None = None, cp_context: Any = None, seq_idx: Tensor | None = None, **hints: Any,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    """x is [batch, time, channels], and a state [sequences, channels, width]. `backend` is a hint."""
    check_hints(hints)
    options: dict[str, Any] = {"activation": _activation(activation), "cu_seqlens": cu_seqlens}
    options |= {"seq_idx": seq_idx} if cu_seqlens is None else {}
    if initial_state is not None or output_final_state:
        weight = F.pad(weight, (1, 0))  # for the token that fla's states hold beyond those that are read
        options |= {
            "initial_state": None if initial_state is None else initial_state.mT,
            "return_state": output_final_state,
        }
    if cp_context is None:
        results = seqmix.causal_conv(x, weight, bias, **options)
    elif "return_state" in options:
        raise ValueError("cp_context cannot go with initial or final states, got one of those")
    else:
        results = seqmix.distributed.causal_conv(x, weight, bias, **options | ranks.layout(cp_context))
    out, state = (results[0], results[1].mT.contiguous()) if output_final_state else (results, None)
    return out if residual is None else out + residual, state


def causal_conv1d_update(
    x: Tensor, cache: Tensor, residual: Tensor | None = None, weight: Any = None, bias: Tensor | None = None,
    activation: str | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """One token of each sequence. `cache` is updated in place, unseen by autograd."""
    tokens = x.reshape(-1, 1, x.shape[-1])
    out = seqmix.causal_conv_step(
        tokens, weight, bias, state=cache.detach().mT, activation=_activation(activation)
    ).view(x.shape)
    return out if residual is None else out + residual, cache


def _has_one_token_each(x: Tensor, cu_seqlens: Tensor | None) -> bool:
    if cu_seqlens is None:
        return x.shape[1] == 1
    return len(cu_seqlens) == x.shape[1] + 1 and cu_seqlens.tolist() == list(range(len(cu_seqlens)))


class ShortConvolution(nn.Conv1d):
    def __init__(
        self, hidden_size: int, kernel_size: int, bias: bool = False, activation: str | None = "silu",
        backend: str | None = None, device: Any = None, dtype: Any = None, use_fast_conv1d: bool = True,
    ) -> None:  # fmt: skip
        options: dict[str, Any] = {"groups": hidden_size, "bias": bias, "device": device, "dtype": dtype}
        super().__init__(hidden_size, hidden_size, kernel_size, padding=kernel_size - 1, **options)
        self.hidden_size, self.state_size = hidden_size, hidden_size * kernel_size
        self.activation, self.backend = activation, backend

    def forward(  # type: ignore[override]
        self, x: Tensor, residual: Tensor | None = None, mask: Tensor | None = None, cache: Tensor | None = None,
        output_final_state: bool = False, cu_seqlens: Tensor | None = None, chunk_indices: Tensor | None = None,
        **more: Any,
    ) -> tuple[Tensor, Tensor | None]:  # fmt: skip
        x = x if mask is None else x * mask[..., None].to(x.dtype)
        if cache is not None and not torch.is_grad_enabled() and _has_one_token_each(x, cu_seqlens):
            return self.step(x, residual, cache, output_final_state)
        states = cache, output_final_state
        return causal_conv1d(
            x, self.weight[:, 0], self.bias, residual, *states, self.activation, None, cu_seqlens, **more
        )

    def step(
        self, x: Tensor, residual: Tensor | None, cache: Tensor | None, output_final_state: bool = False,
        cu_seqlens: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None]:  # fmt: skip
        cache = x.new_zeros(x.shape[:-1].numel(), *self.weight[:, 0].shape) if cache is None else cache
        out, _ = causal_conv1d_update(x, cache, residual, self.weight[:, 0], self.bias, self.activation)
        return out, cache if output_final_state else None


def rms_norm_gated(
    x: Tensor, g: Tensor | None, weight: Tensor | None, bias: Tensor | None, activation: str = "swish",
    residual: Tensor | None = None, prenorm: bool = False, residual_in_fp32: bool = False, eps: float = 1e-6,
) -> Any:  # fmt: skip
    """The norm of `x + residual`. With `prenorm`, that sum is returned too."""
    total = x if residual is None else x.to(wide(x)) + residual
    gate = None if g is None else g.reshape(x.shape)
    out = normalized(total, weight, bias, gate, eps=eps, activation=_activation(activation)).to(x.dtype)
    kept = residual.dtype if residual is not None else wide(x) if residual_in_fp32 else x.dtype
    return (out, total.to(kept)) if prenorm else out


def rms_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, residual: Tensor | None = None, eps: float = 1e-5,
    prenorm: bool = False, residual_in_fp32: bool = False,
) -> Any:  # fmt: skip
    return rms_norm_gated(x, None, weight, bias, "swish", residual, prenorm, residual_in_fp32, eps)


class RMSNorm(Norm):
    def __init__(
        self, hidden_size: int, elementwise_affine: bool = True, bias: bool = False, eps: float = 1e-5,
        device: Any = None, dtype: Any = None, *, zero_centered_weight: bool = False,
    ) -> None:  # fmt: skip
        super().__init__(hidden_size, eps, device, dtype, weight=elementwise_affine, bias=elementwise_affine and bias)
        self.zero_centered_weight = zero_centered_weight
        self.reset_parameters()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        if self.zero_centered_weight and self.weight is not None:
            nn.init.zeros_(self.weight)

    def forward(
        self, x: Tensor, residual: Tensor | None = None, prenorm: bool = False, residual_in_fp32: bool = False
    ) -> Any:
        weight: Tensor | None = self.weight
        if self.zero_centered_weight and weight is not None:
            weight = weight.to(wide(weight)) + 1
        return rms_norm(x, weight, self.bias, residual, self.eps, prenorm, residual_in_fp32)


class FusedRMSNormGated(Norm):
    def __init__(
        self, hidden_size: int, elementwise_affine: bool = True, eps: float = 1e-5, activation: str = "swish",
        device: Any = None, dtype: Any = None,
    ) -> None:  # fmt: skip
        super().__init__(hidden_size, eps, device, dtype, weight=elementwise_affine)
        self.activation = activation

    def forward(
        self,
        x: Tensor,
        g: Tensor,
        residual: Tensor | None = None,
        prenorm: bool = False,
        residual_in_fp32: bool = False,
    ) -> Any:
        return rms_norm_gated(x, g, self.weight, None, self.activation, residual, prenorm, residual_in_fp32, self.eps)


class FusedRMSNormSwishGate(FusedRMSNormGated):
    def __init__(
        self, hidden_size: int, elementwise_affine: bool = True, eps: float = 1e-5, device: Any = None,
        dtype: Any = None,
    ) -> None:  # fmt: skip
        super().__init__(hidden_size, elementwise_affine, eps, "swish", device, dtype)


def l2norm(x: Tensor, eps: float = 1e-6, output_dtype: torch.dtype | None = None) -> Tensor:
    exact = x.to(wide(x))
    return (exact * (exact.square().sum(-1, keepdim=True) + eps).rsqrt()).to(output_dtype or x.dtype)


def rotary_embedding(
    x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False, inplace: bool = False,
    seqlen_offsets: int | Tensor = 0, cu_seqlens: Tensor | None = None, chunk_indices: Tensor | None = None,
) -> Tensor:  # fmt: skip
    return apply_rotary_emb(x, cos, sin, interleaved, inplace, seqlen_offsets, cu_seqlens)


class RotaryEmbedding(nn.Module):
    """It keeps no table, so `max_seqlen` is a hint."""

    def __init__(
        self, dim: int, base: float = 10000.0, scale_base: None = None, interleaved: bool = False,
        pos_idx_in_fp32: bool = True, device: Any = None,
    ) -> None:  # fmt: skip
        super().__init__()
        check_plain(scale_base, pos_idx_in_fp32)
        self.dim, self.base, self.interleaved = dim, float(base), interleaved

    def forward(
        self, q: Tensor, k: Tensor, seqlen_offset: int | Tensor = 0, cu_seqlens: Tensor | None = None,
        max_seqlen: int | None = None, chunk_indices: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        rates = rates_of(self.dim, self.base, q.device)

        def turned(x: Tensor) -> Tensor:
            angles = positions_of(x, seqlen_offset, cu_seqlens)[..., None] * rates
            return unless_invalid(rotated(x, angles.cos(), angles.sin(), self.interleaved), cu_seqlens)

        return turned(q), turned(k)
