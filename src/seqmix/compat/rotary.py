"""Rotary position embeddings, in plain PyTorch."""

from typing import Any

import torch
from torch import Tensor

from seqmix.runtime import sequences
from seqmix.runtime.precision import wide


def positions_of(x: Tensor, offsets: int | Tensor, cu_seqlens: Tensor | None) -> Tensor:
    """Of the tokens of x [..., time, heads, dim]. `offsets` is each sequence's first."""
    tokens = torch.arange(x.shape[-3], device=x.device)
    if cu_seqlens is None:
        return tokens + (offsets[:, None] if isinstance(offsets, Tensor) and offsets.dim() else offsets)
    bounds = sequences.checked("cu_seqlens", cu_seqlens, len(tokens))
    own = sequences.owners(bounds, len(tokens))
    first = offsets[own] if isinstance(offsets, Tensor) and offsets.dim() else offsets
    return torch.where((tokens >= bounds[0]) & (tokens < bounds[-1]), tokens - bounds[own] + first, 0)


def unless_invalid(x: Tensor, cu_seqlens: Tensor | None) -> Tensor:
    """`x`, or NaN for boundaries that a GPU could not refuse."""
    return x if cu_seqlens is None else x.where(sequences.is_valid(cu_seqlens, x.shape[-3]), torch.nan)


def rotated(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """Turn each token's leading channels by its angles, whose cosines and sines are [..., time, pairs]."""
    size, (cos, sin) = 2 * cos.shape[-1], (table[..., None, :].to(wide(x)) for table in (cos, sin))
    left, right = (slice(0, size, 2), slice(1, size, 2)) if interleaved else (slice(size // 2), slice(size // 2, size))
    out = x.clone()
    out[..., left], out[..., right] = x[..., left] * cos - x[..., right] * sin, x[..., right] * cos + x[..., left] * sin
    return out


def apply_rotary_emb(
    x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False, inplace: bool = False,
    seqlen_offsets: int | Tensor = 0, cu_seqlens: Tensor | None = None, max_seqlen: int | None = None,
) -> Tensor:  # fmt: skip
    """flash-attn's. x is [batch, time, heads, dim] or packed [total, heads, dim], and the tables [positions, pairs]."""
    if cos.dim() != 2 or 2 * cos.shape[1] > x.shape[-1]:
        raise ValueError(f"cos must have shape [positions, at most {x.shape[-1] // 2}], got {list(cos.shape)}")
    positions = positions_of(x, seqlen_offsets, cu_seqlens)
    source = x.clone() if inplace and (cos.requires_grad or sin.requires_grad) else x  # their gradients read it
    out = unless_invalid(rotated(source, cos[positions], sin[positions], interleaved), cu_seqlens)
    if not inplace:
        return out
    try:
        return x.copy_(out)
    except RuntimeError:  # autograd forbids changing a leaf or a part of `unbind`, which flash-attn does unseen
        return _Overwrite.apply(out, x.data)


class _Overwrite(torch.autograd.Function):
    """`values` in the memory of `target`, with the history of `values`."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, target: Tensor) -> Tensor:
        return target.copy_(values).detach()

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, None]:
        return d_out, None
