"""flash-attn's private forward and backward, with which ring attention and diffusers take keys in blocks."""

from typing import Any

import torch
from torch import Tensor

import seqmix
from seqmix.compat.flash_attn.functions import marked, score_options

__all__ = ["_flash_attn_backward", "_flash_attn_forward", "_wrapped_flash_attn_backward", "_wrapped_flash_attn_forward"]


@torch.no_grad()
def _flash_attn_forward(
    q: Tensor, k: Tensor, v: Tensor, dropout_p: float, softmax_scale: float, causal: bool, window_size_left: int,
    window_size_right: int, softcap: float, alibi_slopes: Tensor | None, return_softmax: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """(output, log-sum-exp, nothing, a seed that is not used)."""
    options = _options(dropout_p, softmax_scale, causal, (window_size_left, window_size_right), softcap, alibi_slopes)
    out, lse = seqmix.attention(q, k, v, **options)
    return out, marked(lse), q.new_empty(0), q.new_zeros(2, dtype=torch.int64)


def _flash_attn_backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, softmax_lse: Tensor, dq: Tensor | None,
    dk: Tensor | None, dv: Tensor | None, dropout_p: float, softmax_scale: float, causal: bool, window_size_left: int,
    window_size_right: int, softcap: float, alibi_slopes: Tensor | None, deterministic: bool,
    rng_state: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """Fills dq, dk and dv, where given. `out` and `softmax_lse` may be those of more keys than these."""
    options = _options(dropout_p, softmax_scale, causal, (window_size_left, window_size_right), softcap, alibi_slopes)
    leaves = [x.detach().requires_grad_() for x in (q, k, v)]
    with torch.enable_grad():
        own, lse = seqmix.attention(leaves[0], leaves[1], leaves[2], deterministic=deterministic, **options)
    with torch.no_grad():
        d_own = dout * (lse - softmax_lse).exp().nan_to_num(0).mT[..., None]
        d_lse = (d_own * (own.to(lse.dtype) - out)).sum(-1).mT
        row_sums = (dout.to(lse.dtype) * out).sum(-1).mT  # first, as a target may be the memory of dout
        for target, found in zip((dq, dk, dv), torch.autograd.grad((own, lse), leaves, (d_own.to(own.dtype), d_lse))):
            if target is not None:
                target.copy_(found)
        return row_sums


def _options(dropout: float, scale: float, causal: bool, window: Any, softcap: float, slopes: Any) -> dict[str, Any]:
    if dropout:
        raise ValueError(f"dropout_p must be 0 in flash-attn's private functions, got {dropout}")
    return score_options(scale, window, softcap) | {"causal": causal, "alibi_slopes": slopes, "return_lse": True}


_wrapped_flash_attn_forward, _wrapped_flash_attn_backward = _flash_attn_forward, _flash_attn_backward
