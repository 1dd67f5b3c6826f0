"""Rotary position embeddings, in plain PyTorch."""

from typing import Any

import torch
from torch import Tensor, nn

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


def rates_of(size: int, base: float, device: Any) -> Tensor:
    """Each pair's angle for one position."""
    return base ** -(torch.arange(0, size, 2, device=device, dtype=torch.float32) / size)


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
    return _overwritten(x, out) if inplace else out


def apply_rotary(
    x: Tensor, cos: Tensor, sin: Tensor, seqlen_offsets: int | Tensor = 0, cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None, interleaved: bool = False, inplace: bool = False, conjugate: bool = False,
) -> Tensor:  # fmt: skip
    return apply_rotary_emb(x, cos, -sin if conjugate else sin, interleaved, inplace, seqlen_offsets, cu_seqlens)


def apply_rotary_emb_torch(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    return rotated(x, cos, sin, interleaved)


def rotate_half(x: Tensor, interleaved: bool = False) -> Tensor:
    """Each pair of channels, turned by a right angle."""
    axis = -1 if interleaved else -2
    left, right = x.unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(axis)
    return torch.stack([-right, left], axis).flatten(-2)


def apply_rotary_emb_qkv_(
    qkv: Tensor, cos: Tensor, sin: Tensor, cos_k: Tensor | None = None, sin_k: Tensor | None = None,
    interleaved: bool = False, seqlen_offsets: int | Tensor = 0, num_heads_q: int | None = None,
) -> Tensor:  # fmt: skip
    """In place. qkv is [batch, time, 3, heads, dim], or with `num_heads_q` it has all heads on one axis."""
    if qkv.dim() == 4 and num_heads_q is None:
        raise ValueError("num_heads_q is needed when qkv has four axes, got None")
    heads = qkv.flatten(2, -2)
    queries = qkv.shape[3] if num_heads_q is None or qkv.dim() == 5 else num_heads_q
    q, k, v = heads.split([queries, *[(heads.shape[2] - queries) // 2] * 2], 2)
    q = apply_rotary_emb(q, cos, sin, interleaved, False, seqlen_offsets)
    tables = cos if cos_k is None else cos_k, sin if sin_k is None else sin_k
    k = apply_rotary_emb(k, *tables, interleaved, False, seqlen_offsets)
    return _overwritten(qkv, torch.cat([q, k, v], 2).view(qkv.shape))


def apply_rotary_emb_kv_(
    kv: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False, seqlen_offsets: int | Tensor = 0
) -> Tensor:
    """In place. kv is [batch, time, 2, heads, dim]."""
    k = apply_rotary_emb(kv[:, :, 0], cos, sin, interleaved, False, seqlen_offsets)
    return _overwritten(kv, torch.stack([k, kv[:, :, 1]], 2))


class RotaryEmbedding(nn.Module):
    """flash-attn's, which turns its inputs in place. Its tables have the inputs' dtype."""

    def __init__(
        self, dim: int, base: float = 10000.0, interleaved: bool = False, scale_base: None = None,
        device: Any = None, *, pos_idx_in_fp32: bool = True,
    ) -> None:  # fmt: skip
        super().__init__()
        check_plain(scale_base, pos_idx_in_fp32)
        self.dim, self.base, self.interleaved, self.scale_base, self.scale = dim, float(base), interleaved, None, None
        self._cos_cached = self._sin_cached = torch.empty(0, device="cpu")
        self._seq_len_cached = 0
        self.inv_freq: Tensor
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)

    def _compute_inv_freq(self, device: Any = None) -> Tensor:
        """Subclasses override this and the next method, and other code reads the tables."""
        return rates_of(self.dim, self.base, device)

    def _update_cos_sin_cache(self, seqlen: int, device: Any = None, dtype: Any = None) -> None:
        table = self._cos_cached
        if len(table) < seqlen or (table.device, table.dtype) != (device, dtype):
            with torch.inference_mode(False):
                rates = self.inv_freq if self.inv_freq.dtype == torch.float32 else self._compute_inv_freq(device)
                angles = torch.arange(seqlen, device=device)[:, None] * rates.to(device)
                self._cos_cached, self._sin_cached = angles.cos().to(dtype), angles.sin().to(dtype)
            self._seq_len_cached = seqlen

    def forward(
        self, qkv: Tensor, kv: Tensor | None = None, seqlen_offset: int | Tensor = 0, max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Any:  # fmt: skip
        """With `kv`, the first argument is q alone. Without `max_seqlen`, offsets are read on the host."""
        if max_seqlen is None:
            max_seqlen = qkv.shape[1] + int(seqlen_offset.max() if isinstance(seqlen_offset, Tensor) else seqlen_offset)
        self._update_cos_sin_cache(max_seqlen, qkv.device, qkv.dtype)
        tables = self._cos_cached, self._sin_cached
        if kv is None:
            return apply_rotary_emb_qkv_(qkv, *tables, None, None, self.interleaved, seqlen_offset, num_heads_q)
        q = apply_rotary_emb(qkv, *tables, self.interleaved, True, seqlen_offset)
        return q, apply_rotary_emb_kv_(kv, *tables, self.interleaved, seqlen_offset)


def check_plain(scale_base: float | None, pos_idx_in_fp32: bool) -> None:
    if scale_base is not None or not pos_idx_in_fp32:
        raise ValueError(f"scale_base must be None and pos_idx_in_fp32 True, got {scale_base} and {pos_idx_in_fp32}")


def _overwritten(x: Tensor, values: Tensor) -> Tensor:
    try:
        return x.copy_(values)
    except RuntimeError:  # autograd forbids changing a leaf or a part of `unbind`, which flash-attn does unseen
        return _Overwrite.apply(values, x.data)


class _Overwrite(torch.autograd.Function):
    """`values` in the memory of `target`, with the history of `values`."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, target: Tensor) -> Tensor:
        return target.copy_(values).detach()

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, None]:
        return d_out, None
