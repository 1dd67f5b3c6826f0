"""FlashAttention-4's interface, which it installs as `flash_attn.cute`.

Each function returns (output, log-sum-exp). The second is None unless it is asked for or there is a gradient. With `qv`
it has the heads last. Custom scores and masks, block sparsity and FP8 are refused, and what only tunes its kernels is
ignored.
"""

from typing import Any

from torch import Tensor

from seqmix.compat.flash_attn.calls import attend, needs_gradient, refuse, with_latent
from seqmix.compat.flash_attn.functions import score_options

__all__ = ["flash_attn_func", "flash_attn_varlen_func"]
_HINTS = frozenset(
    """scheduler_metadata seqlen_k_per_split disable_scheduler_metadata gather_bwd_recompute_p gather_bwd_token_chunk
    config""".split()
)
Window = tuple[int | None, int | None]


def flash_attn_func(
    q: Tensor, k: Tensor, v: Tensor, qv: Tensor | None = None, gather_kv_indices: Tensor | None = None,
    softmax_scale: float | None = None, causal: bool = False, window_size: Window = (None, None),
    learnable_sink: Tensor | None = None, softcap: float = 0.0, num_splits: int = 1, pack_gqa: bool | None = None,
    deterministic: bool = False, *, return_lse: bool = False, **more: Any,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    return flash_attn_varlen_func(
        q, k, v, qv, gather_kv_indices=gather_kv_indices, softmax_scale=softmax_scale, causal=causal,
        window_size=window_size, learnable_sink=learnable_sink, softcap=softcap, deterministic=deterministic,
        return_lse=return_lse, **more,
    )  # fmt: skip


def flash_attn_varlen_func(
    q: Tensor, k: Tensor, v: Tensor, qv: Tensor | None = None, cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None, max_seqlen_q: int | None = None, max_seqlen_k: int | None = None,
    min_seqlen_k: int | None = None, seqused_q: Tensor | None = None, seqused_k: Tensor | None = None,
    gather_kv_indices: Tensor | None = None, page_table: Tensor | None = None, softmax_scale: float | None = None,
    causal: bool = False, window_size: Window = (None, None), learnable_sink: Tensor | None = None,
    softcap: float = 0.0, num_splits: int = 1, pack_gqa: bool | None = None, deterministic: bool = False, *,
    return_lse: bool = False, **more: Any,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    refuse(**{name: x for name, x in more.items() if name not in _HINTS}, gather_kv_indices=gather_kv_indices)
    options = score_options(softmax_scale, window_size, softcap) | {"causal": causal, "sinks": learnable_sink}
    if qv is not None and q is None and k is None:  # a latent with no rotary part
        tensors = qv, v, v
    else:
        tensors = (q, k, v) if qv is None else with_latent(q, k, v, qv)
    out, lse = attend(
        *tensors, options | {"deterministic": deterministic}, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k,
        seqused_q=seqused_q, seqused_k=seqused_k, pages=page_table,
    )  # fmt: skip
    if not return_lse and not needs_gradient(*tensors, learnable_sink):
        return out, None
    return out, lse if qv is None else lse.mT
