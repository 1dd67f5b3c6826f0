"""FlashAttention-3's interface, which it installs as `flash_attn_interface`.

Maximum lengths, `num_splits`, `pack_gqa`, `sm_margin` and `scheduler_metadata` are hints. Queries in FP8 are refused.
"""

from typing import Any

import torch
from torch import Tensor

import seqmix
from seqmix.compat.flash_attn.blocks import block_backward
from seqmix.compat.flash_attn.calls import attend, refuse, with_latent
from seqmix.compat.flash_attn.functions import cached_lengths, score_options, unpacked, with_rotary
from seqmix.runtime import checks, sequences

__all__ = [
    "_flash_attn_backward",
    "_flash_attn_forward",
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
]
Window = tuple[int, int]


def flash_attn_func(
    q: Tensor, k: Tensor, v: Tensor, softmax_scale: float | None = None, causal: bool = False, qv: Tensor | None = None,
    q_descale: None = None, k_descale: None = None, v_descale: None = None, window_size: Window = (-1, -1),
    attention_chunk: int = 0, softcap: float = 0.0, num_splits: int = 1, pack_gqa: bool | None = None,
    deterministic: bool = False, sm_margin: int = 0, return_attn_probs: bool = False,
) -> Any:  # fmt: skip
    """The output, or with `return_attn_probs` that and the log-sum-exp."""
    return flash_attn_varlen_func(
        q, k, v, None, None, 0, 0, None, None, softmax_scale, causal, qv, q_descale, k_descale, v_descale, window_size,
        attention_chunk, softcap, deterministic=deterministic, return_attn_probs=return_attn_probs,
    )  # fmt: skip


def flash_attn_qkvpacked_func(
    qkv: Tensor, softmax_scale: float | None = None, causal: bool = False, q_descale: None = None,
    k_descale: None = None, v_descale: None = None, window_size: Window = (-1, -1), attention_chunk: int = 0,
    softcap: float = 0.0, deterministic: bool = False, num_heads_q: int | None = None, sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:  # fmt: skip
    """qkv is [batch, time, 3, heads, dim], or with `num_heads_q` it has all heads on one axis."""
    if qkv.dim() == 4 and num_heads_q is not None:
        q, k, v = qkv.split([num_heads_q, *[(qkv.shape[2] - num_heads_q) // 2] * 2], 2)
    else:
        q, k, v = unpacked("qkv", qkv, 5, 3)
    return flash_attn_func(
        q, k, v, softmax_scale, causal, None, q_descale, k_descale, v_descale, window_size, attention_chunk, softcap,
        deterministic=deterministic, return_attn_probs=return_attn_probs,
    )  # fmt: skip


def flash_attn_varlen_func(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor | None, cu_seqlens_k: Tensor | None, max_seqlen_q: int,
    max_seqlen_k: int, seqused_q: Tensor | None = None, seqused_k: Tensor | None = None,
    softmax_scale: float | None = None, causal: bool = False, qv: Tensor | None = None, q_descale: None = None,
    k_descale: None = None, v_descale: None = None, window_size: Window = (-1, -1), attention_chunk: int = 0,
    softcap: float = 0.0, num_splits: int = 1, pack_gqa: bool | None = None, deterministic: bool = False,
    sm_margin: int = 0, return_attn_probs: bool = False,
) -> Any:  # fmt: skip
    refuse(q_descale=q_descale, k_descale=k_descale, v_descale=v_descale)
    options = score_options(softmax_scale, window_size, softcap) | {"causal": causal, "deterministic": deterministic}
    out, lse = attend(
        *((q, k, v) if qv is None else with_latent(q, k, v, qv)), options, cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k, seqused_q=seqused_q, seqused_k=seqused_k,
        chunk=checks.checked_integer("attention_chunk", attention_chunk, 0, None),
    )  # fmt: skip
    return (out, lse) if return_attn_probs else out


def flash_attn_with_kvcache(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, k: Tensor | None = None, v: Tensor | None = None,
    qv: Tensor | None = None, rotary_cos: Tensor | None = None, rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None, cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None, page_table: Tensor | None = None, cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None, max_seqlen_q: int | None = None, rotary_seqlens: Tensor | None = None,
    q_descale: None = None, k_descale: None = None, v_descale: None = None, softmax_scale: float | None = None,
    causal: bool = False, window_size: Window = (-1, -1), attention_chunk: int = 0, softcap: float = 0.0,
    rotary_interleaved: bool = True, scheduler_metadata: Any = None, num_splits: int = 0, pack_gqa: bool | None = None,
    sm_margin: int = 0, return_softmax_lse: bool = False,
) -> Any:  # fmt: skip
    """Append k and v to the caches in place, if given, and attend to them. Packed keys pair with the queries."""
    refuse(q_descale=q_descale, k_descale=k_descale, v_descale=v_descale, attention_chunk=attention_chunk or None)
    if k is not None and cu_seqlens_k_new is not cu_seqlens_q:
        if cu_seqlens_q is None or cu_seqlens_k_new is None or not torch.equal(cu_seqlens_k_new, cu_seqlens_q):
            raise ValueError("cu_seqlens_k_new must equal cu_seqlens_q, got other boundaries")
    if cu_seqlens_q is not None:
        q, k, v, qv = q[None], *(x if x is None else x[None] for x in (k, v, qv))
    if page_table is not None and cache_batch_idx is not None:
        page_table, cache_batch_idx = page_table[cache_batch_idx], None
    lengths = cached_lengths(cache_seqlens, sequences.count(len(q), cu_seqlens_q), k, k_cache, page_table)
    options: dict[str, Any] = score_options(softmax_scale, window_size, softcap) | {"causal": causal}
    if rotary_cos is not None or rotary_sin is not None:
        first = lengths if rotary_seqlens is None else rotary_seqlens
        q, k = with_rotary(q, k, (rotary_cos, rotary_sin, rotary_interleaved), first, cu_seqlens_q, options)
    k_cache, v_cache = k_cache.detach(), v_cache.detach()
    places: dict[str, Any] = {"lengths": lengths, "starts": cache_leftpad, "cu_seqlens": cu_seqlens_q}
    places |= {"slots": cache_batch_idx, "pages": page_table}
    if qv is not None:
        if k is not None:  # the two caches need not lie side by side, so a step of its own appends to them
            seqmix.attention_step(k, k, v, k_cache=k_cache, v_cache=v_cache, **places, window=1)
            added = k.shape[1] if cu_seqlens_q is None else sequences.canonical(cu_seqlens_q).diff()
            k, v, places["lengths"] = None, None, lengths + added
        q, k_cache, v_cache = with_latent(q, k_cache, v_cache, qv)
    out, lse = seqmix.attention_step(q, k, v, k_cache=k_cache, v_cache=v_cache, **places, **options, return_lse=True)
    out, lse = (out, lse) if cu_seqlens_q is None else (out[0], lse[0])
    return (out, lse) if return_softmax_lse else out


def get_scheduler_metadata(*args: Any, **kwargs: Any) -> None:
    """seqmix schedules on the device, within each call."""


def _flash_attn_forward(
    q: Tensor, k: Tensor, v: Tensor, k_new: Tensor | None = None, v_new: Tensor | None = None, qv: Tensor | None = None,
    out_: Tensor | None = None, cu_seqlens_q: Tensor | None = None, cu_seqlens_k: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None, seqused_q: Tensor | None = None, seqused_k: Tensor | None = None,
    max_seqlen_q: int | None = None, max_seqlen_k: int | None = None, page_table: Tensor | None = None,
    kv_batch_idx: Tensor | None = None, leftpad_k: Tensor | None = None, rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None, seqlens_rotary: Tensor | None = None, q_descale: None = None,
    k_descale: None = None, v_descale: None = None, softmax_scale: float | None = None, causal: bool = False,
    window_size_left: int = -1, window_size_right: int = -1, attention_chunk: int = 0, softcap: float = 0.0,
    rotary_interleaved: bool = True, scheduler_metadata: Any = None, num_splits: int = 1, pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """(output, log-sum-exp, nothing, nothing). What only `flash_attn_with_kvcache` passes is refused here."""
    refuse(k_new=k_new, v_new=v_new, kv_batch_idx=kv_batch_idx, leftpad_k=leftpad_k, rotary_cos=rotary_cos)
    refuse(q_descale=q_descale, k_descale=k_descale, v_descale=v_descale)
    options = score_options(softmax_scale, (window_size_left, window_size_right), softcap) | {"causal": causal}
    with torch.no_grad():
        out, lse = attend(
            *((q, k, v) if qv is None else with_latent(q, k, v, qv)), options, cu_seqlens_q=cu_seqlens_q,
            cu_seqlens_k=cu_seqlens_k, seqused_q=seqused_q, seqused_k=seqused_k, pages=page_table,
            chunk=attention_chunk,
        )  # fmt: skip
        return out if out_ is None else out_.copy_(out), lse, lse.new_empty(0), lse.new_empty(0)


def _flash_attn_backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, softmax_lse: Tensor, cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None, sequed_q: Tensor | None = None, sequed_k: Tensor | None = None,
    max_seqlen_q: int | None = None, max_seqlen_k: int | None = None, dq: Tensor | None = None,
    dk: Tensor | None = None, dv: Tensor | None = None, softmax_scale: float | None = None, is_causal: bool = False,
    window_size_left: int = -1, window_size_right: int = -1, softcap: float = 0.0, deterministic: bool = False,
    sm_margin: int = 0,
) -> Tensor:  # fmt: skip
    """Fills dq, dk and dv. `sequed` is FlashAttention's spelling."""
    options = score_options(softmax_scale, (window_size_left, window_size_right), softcap)
    return block_backward(
        dout, (q, k, v), out, softmax_lse, (dq, dk, dv), options | {"causal": is_causal,
        "deterministic": deterministic}, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k, seqused_q=sequed_q,
        seqused_k=sequed_k,
    )  # fmt: skip
