"""flash-attn's private forwards and backwards, with which ring attention and diffusers take keys in blocks.

Callers read these signatures with `inspect.getfullargspec`, so each names all its arguments.
"""

from typing import Any

import torch
from torch import Tensor

from seqmix.compat.flash_attn.calls import attend
from seqmix.compat.flash_attn.functions import marked, score_options

_NAMES = [f"_flash_attn_{kind}{direction}" for kind in ("", "varlen_") for direction in ("forward", "backward")]
__all__ = [*_NAMES, *(f"_wrapped{name}" for name in _NAMES)]


def _flash_attn_forward(
    q: Tensor, k: Tensor, v: Tensor, dropout_p: float, softmax_scale: float, causal: bool, window_size_left: int,
    window_size_right: int, softcap: float, alibi_slopes: Tensor | None, return_softmax: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """(output, log-sum-exp, nothing, a seed that is not used)."""
    options = _options(dropout_p, softmax_scale, causal, (window_size_left, window_size_right), softcap, alibi_slopes)
    with torch.no_grad():
        return _results(*attend(q, k, v, options))


def _flash_attn_varlen_forward(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int, max_seqlen_k: int,
    dropout_p: float, softmax_scale: float, causal: bool, window_size_left: int = -1, window_size_right: int = -1,
    softcap: float = 0.0, alibi_slopes: Tensor | None = None, return_softmax: bool = False,
    block_table: Tensor | None = None, leftpad_k: Tensor | None = None, seqused_k: Tensor | None = None,
    zero_tensors: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    if leftpad_k is not None:
        raise ValueError("leftpad_k must be None in flash-attn's private functions, got a tensor")
    options = _options(dropout_p, softmax_scale, causal, (window_size_left, window_size_right), softcap, alibi_slopes)
    with torch.no_grad():
        places: dict[str, Any] = {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k, "seqused_k": seqused_k}
        return _results(*attend(q, k, v, options, **places, pages=block_table))


def _flash_attn_backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, softmax_lse: Tensor, dq: Tensor | None,
    dk: Tensor | None, dv: Tensor | None, dropout_p: float, softmax_scale: float, causal: bool, window_size_left: int,
    window_size_right: int, softcap: float, alibi_slopes: Tensor | None, deterministic: bool,
    rng_state: Tensor | None = None,
) -> Tensor:  # fmt: skip
    options = _options(dropout_p, softmax_scale, causal, (window_size_left, window_size_right), softcap, alibi_slopes)
    return block_backward(dout, (q, k, v), out, softmax_lse, (dq, dk, dv), options | {"deterministic": deterministic})


def _flash_attn_varlen_backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, softmax_lse: Tensor, dq: Tensor | None,
    dk: Tensor | None, dv: Tensor | None, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int,
    max_seqlen_k: int, dropout_p: float, softmax_scale: float, causal: bool, window_size_left: int,
    window_size_right: int, softcap: float, alibi_slopes: Tensor | None, deterministic: bool,
    rng_state: Tensor | None = None, zero_tensors: bool = False,
) -> Tensor:  # fmt: skip
    options = _options(dropout_p, softmax_scale, causal, (window_size_left, window_size_right), softcap, alibi_slopes)
    places = {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k}
    return block_backward(
        dout, (q, k, v), out, softmax_lse, (dq, dk, dv), options | {"deterministic": deterministic}, **places
    )


def varlen_bwd(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, softmax_lse: Tensor, dq: Tensor | None,
    dk: Tensor | None, dv: Tensor | None, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, alibi_slopes: Tensor | None,
    max_seqlen_q: int, max_seqlen_k: int, dropout_p: float, softmax_scale: float, zero_tensors: bool, causal: bool,
    window_size_left: int, window_size_right: int, softcap: float, deterministic: bool, generator: Any, rng_state: Any,
) -> list[Tensor]:  # fmt: skip
    """The compiled module's form, without which Transformer Engine leaves flash-attn unused."""
    dq, dk, dv = (torch.empty_like(x) if given is None else given for x, given in ((q, dq), (k, dk), (v, dv)))
    row_sums = _flash_attn_varlen_backward(
        dout, q, k, v, out, softmax_lse, dq, dk, dv, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p,
        softmax_scale, causal, window_size_left, window_size_right, softcap, alibi_slopes, deterministic,
    )  # fmt: skip
    return [dq, dk, dv, row_sums]


def _results(out: Tensor, lse: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return out, marked(lse), out.new_empty(0), out.new_zeros(2, dtype=torch.int64)


def block_backward(
    d_out: Tensor, inputs: tuple[Tensor, ...], out: Tensor, whole_lse: Tensor, targets: tuple[Tensor | None, ...],
    options: dict[str, Any], **places: Any,
) -> Tensor:  # fmt: skip
    """Fills the `targets` that are given. `out` and `whole_lse` may be those of more keys than these."""
    q, k, v = (x.detach().requires_grad_() for x in inputs)
    with torch.enable_grad():
        own, lse = attend(q, k, v, options, **places)
    with torch.no_grad():
        d_own = d_out * (lse - whole_lse).exp().masked_fill(lse == -torch.inf, 0).mT[..., None]
        d_lse = (d_own * (own.to(lse.dtype) - out)).sum(-1).mT
        row_sums = (d_out.to(lse.dtype) * out).sum(-1).mT  # first, as a target may be the memory of d_out
        for target, found in zip(targets, torch.autograd.grad((own, lse), (q, k, v), (d_own.to(own.dtype), d_lse))):
            if target is not None:
                target.copy_(found)
        return row_sums


def _options(dropout: float, scale: float, causal: bool, window: Any, softcap: float, slopes: Any) -> dict[str, Any]:
    if dropout:
        raise ValueError(f"dropout_p must be 0 in flash-attn's private functions, got {dropout}")
    return score_options(scale, window, softcap) | {"causal": causal, "alibi_slopes": slopes}


_wrapped_flash_attn_forward, _wrapped_flash_attn_backward = _flash_attn_forward, _flash_attn_backward
_wrapped_flash_attn_varlen_forward = _flash_attn_varlen_forward
_wrapped_flash_attn_varlen_backward = _flash_attn_varlen_backward
