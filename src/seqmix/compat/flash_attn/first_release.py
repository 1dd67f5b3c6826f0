"""FlashAttention 1's functions. Its causal mask lines up the first query with the first key."""

from typing import Any

import torch
from torch import Tensor

import seqmix
from seqmix.compat.flash_attn.functions import attend_packed, unpacked
from seqmix.runtime import checks, sequences

_FLAGS = 4  # a converted mask's entry is so many times a row, plus 1 in the row's first block and 2 in its last


def flash_attn_unpadded_func(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int | None,
    max_seqlen_k: int | None, dropout_p: float, softmax_scale: float | None = None, causal: bool = False,
    return_attn_probs: bool = False, deterministic: bool = False,
) -> Any:  # fmt: skip
    """q, k and v are [total, heads, dim]."""
    layout = {"cu_seqlens": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k}
    if causal and cu_seqlens_q is not cu_seqlens_k:
        checks.check_cu_seqlens("cu_seqlens_q", cu_seqlens_q, q.device, 1)
        checks.check_integers("cu_seqlens_k", cu_seqlens_k, q.device, "[sequences + 1]", cu_seqlens_q.shape)
        queries = torch.arange(len(q), device=q.device)
        own = sequences.owners(cu_seqlens_q, len(q))
        first = cu_seqlens_k[own].long()
        layout["key_ranges"], causal = torch.stack([first, first + queries - cu_seqlens_q[own] + 1], 1)[None], False
    rest = dropout_p, softmax_scale, causal, (-1, -1), 0.0, None, deterministic, return_attn_probs
    return attend_packed(q, k, v, *rest, **layout)


def flash_attn_unpadded_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int | None, *args: Any, **kwargs: Any
) -> Any:
    q, k, v = unpacked("qkv", qkv, 4, 3)
    return flash_attn_unpadded_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *args, **kwargs)


def flash_attn_unpadded_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Any:
    k, v = unpacked("kv", kv, 4, 2)
    return flash_attn_unpadded_func(q, k, v, *args, **kwargs)


def flash_blocksparse_attn_func(
    qkv: Tensor, cu_seqlens: Tensor, blockmask: Tensor, dropout_p: float, max_s: int | None,
    softmax_scale: float | None = None, causal: bool = False, return_attn_probs: bool = False,
    convert_mask: bool = True,
) -> Any:  # fmt: skip
    """qkv is [total, 3, heads, dim]. `blockmask` holds 0 or 1 for each block of 16 queries and 256 keys.

    Without `convert_mask`, it comes from `convert_blockmask`.
    """
    q, k, v = unpacked("qkv", qkv, 4, 3)
    blocks = blockmask.to(qkv.device)
    if not convert_mask:
        rows = torch.where(blocks < 0, blocks.shape[1], blocks // _FLAGS).long()
        blocks = blocks.new_zeros(len(blocks), blocks.shape[1] + 1).scatter(1, rows, 1)[:, :-1].T
    rest = dropout_p, softmax_scale, causal, (-1, -1), 0.0, None, False, return_attn_probs
    return attend_packed(q, k, v, *rest, cu_seqlens=cu_seqlens, block_mask=seqmix.BlockMask(blocks != 0, (16, 256)))


def convert_blockmask(blockmask: Tensor, causal: bool = False) -> Tensor:
    """[columns, rows] integers: for each block of keys its blocks of queries, and then -1."""
    chosen = blockmask != 0
    so_far = chosen.cumsum(1)
    entries = (
        _FLAGS * torch.arange(len(chosen), device=chosen.device)[:, None]
        + (so_far == 1)
        + 2 * (so_far == so_far[:, -1:])
    )
    order = (~chosen).to(torch.uint8).argsort(dim=0, stable=True)
    return entries.where(chosen, -1).gather(0, order).T.int().contiguous()
