"""Rotary position embeddings, in plain PyTorch."""

import torch
from torch import Tensor

from seqmix.runtime.precision import wide


def positions_of(x: Tensor, offsets: int | Tensor, cu_seqlens: Tensor | None) -> Tensor:
    """Of the tokens of x [..., time, heads, dim]. `offsets` is each sequence's first."""
    tokens = torch.arange(x.shape[-3], device=x.device)
    if cu_seqlens is None:
        return tokens + (offsets[:, None] if isinstance(offsets, Tensor) and offsets.dim() else offsets)
    own = torch.searchsorted(cu_seqlens[1:-1].long(), tokens, right=True)
    return tokens - cu_seqlens[own] + (offsets[own] if isinstance(offsets, Tensor) and offsets.dim() else offsets)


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
    out = rotated(x, cos[positions], sin[positions], interleaved)
    return x.copy_(out) if inplace else out
