"""`seqmix.attention_step`."""

from typing import Any

import torch
from torch import Tensor

from seqmix.ops.attention.api import checked_qkv
from seqmix.ops.attention.masks import Window, WindowSize
from seqmix.ops.attention.ops import STEP
from seqmix.ops.attention.problem import MAX_KEY_SIZE, MAX_VALUE_SIZE, Step
from seqmix.runtime import backends, checks, sequences
from seqmix.softmax.kv_cache import KVCache
from seqmix.softmax.scores import Scores


def attention_step(
    q: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    *,
    k_cache: Tensor,
    v_cache: Tensor,
    lengths: Tensor,
    starts: Tensor | None = None,
    slots: Tensor | None = None,
    pages: Tensor | None = None,
    key_mask: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
    out: Tensor | None = None,
    causal: bool = True,
    scale: float | None = None,
    window: WindowSize = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    deterministic: bool = False,
    backend: str | None = None,
) -> Any:
    """`attention` on a cache, to decode or to prefill: append `k` and `v` in place, then attend. It has no gradient.

    If the new keys do not fit, nothing is stored: the CPU raises, and a GPU gives NaN for that sequence.

    Args:
        q: [batch, queries, H, D].
        k, v: [batch, new keys, HK, dim], or both None.
        k_cache, v_cache: [slots, capacity, HK, dim], or with `pages` [pages, page size, HK, dim]. In the
            dtype of `q`, or both in `torch.float8_e4m3fn`. For latent attention, `v_cache` is
            `k_cache[..., :DV]`, and `v` is `k[..., :DV]`.
        lengths: [sequences] integers: where each sequence's cached keys end. The caller advances it.
        starts: [sequences] integers: where they begin, for left padding. Zero by default.
        slots: [sequences] integers: each sequence's slot, by default its own number. Below 0 marks padding.
        pages: [sequences, most pages] integers: each sequence's pages, in order.
        key_mask: [sequences, a sequence's capacity] booleans: which of its keys are real, the new ones included.
        cu_seqlens: the boundaries [sequences + 1] of packed queries and new keys, whose batch size is 1.
        k_scale, v_scale: for a cache in 8 bits, which holds `k / k_scale` and `v / v_scale`. Each is a positive number,
            or a tensor of one or of HK. 1 by default, but a latent cache's values take `k_scale`.
        out: like the output, to take it.
        deterministic: give the very bits of `attention(..., deterministic=True)`, or raise.

    The other arguments are those of `attention`, but `causal` is on by default.
    """
    cache = KVCache(
        k=k, v=v, k_cache=k_cache, v_cache=v_cache, lengths=lengths, starts=starts, pages=pages, paged=slots is None
    )
    q, count = check_cache(q, cache, slots, cu_seqlens)
    cache.set_scales(k_scale, v_scale)
    checks.check_booleans("key_mask", key_mask, q.device, "[sequences, capacity]", (count, cache.capacity))
    checks.check_out(out, q, (*q.shape[:3], v_cache.shape[3]))
    scores = Scores(scale=scale, softcap=softcap, alibi_slopes=alibi_slopes, sinks=sinks)
    scores.check(q, count)
    step = Step(
        q=q, cache=cache, scores=scores, window=Window.checked(window, causal), key_mask=key_mask,
        cu_seqlens=cu_seqlens, out=out, deterministic=bool(deterministic), backend=backends.requested(backend),
    )  # fmt: skip
    out, lse = STEP(step)
    return (out, lse) if return_lse else out


def check_cache(q: Tensor, cache: KVCache, slots: Tensor | None, cu_seqlens: Tensor | None) -> tuple[Tensor, int]:
    """Check a step's tensors and indices, and apply autocast. Returns q, and the number of sequences."""
    k, v = cache.k, cache.v
    if (k is None) != (v is None):
        raise ValueError(f"k and v must be given together, got only {'v' if k is None else 'k'}")
    if k is None or v is None:
        q, _, _ = checks.checked_qkv(q, q, q, MAX_KEY_SIZE, MAX_KEY_SIZE)
    else:
        # A compiled graph would write back only one.
        if cache.k_cache is cache.v_cache and k is not v and torch.compiler.is_compiling():
            raise ValueError("v_cache must not share memory with k_cache when k and v differ, got one tensor for both")
        q, k, v = checked_qkv(q, k, v)
        cache.k, cache.v = k, v
    cache.check_tensors(q, MAX_KEY_SIZE, MAX_VALUE_SIZE)
    if cu_seqlens is not None:
        checks.check_cu_seqlens("cu_seqlens", cu_seqlens, q.device, q.shape[0])
        if k is not None and k.shape[1] != q.shape[1]:
            raise ValueError(f"k must have a key for each of the {q.shape[1]} packed queries, got {k.shape[1]}")
    count = sequences.count(q.shape[0], cu_seqlens)
    cache.check_table(count, slots)
    return q, count
