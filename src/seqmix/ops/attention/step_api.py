"""`seqmix.attention_step`."""

from typing import Any

import torch
from torch import Tensor

from seqmix.ops.attention.api import Window, check_keys, checked_scores, checked_window
from seqmix.ops.attention.ops import STEP
from seqmix.ops.attention.problem import FP8, MAX_HEAD_SIZE, Step
from seqmix.runtime import backends, checks, sequences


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
    window: Window = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    backend: str | None = None,
) -> Any:
    """`attention` on a cache, to decode or to prefill: append `k` and `v` in place, then attend. It has no gradient.

    If the new keys do not fit, nothing is stored: the CPU raises, and a GPU gives NaN for that sequence.

    Args:
        q: [batch, queries, H, D].
        k, v: [batch, new keys, HK, dim], or both None.
        k_cache, v_cache: [slots, capacity, HK, dim], or with `pages` [pages, page size, HK, dim]. In the
            dtype of `q`, or both in `torch.float8_e4m3fn`.
        lengths: [sequences] integers: where each sequence's cached keys end. The caller advances it.
        starts: [sequences] integers: where they begin, for left padding. Zero by default.
        slots: [sequences] integers: each sequence's slot, by default its own number. Below 0 marks padding.
        pages: [sequences, most pages] integers: each sequence's pages, in order.
        key_mask: [sequences, a sequence's capacity] booleans: which of its keys are real, the new ones included.
        cu_seqlens: the boundaries [sequences + 1] of packed queries and new keys, whose batch size is 1.
        k_scale, v_scale: for a cache in 8 bits, which holds `k / k_scale` and `v / v_scale`. Each is a positive number,
            or a tensor of one or of HK. 1 by default.
        out: like the output, to take it.

    The other arguments are those of `attention`, but `causal` is on by default.
    """
    if (k is None) != (v is None):
        raise ValueError(f"k and v must be given together, got only {'v' if k is None else 'k'}")
    if k is None or v is None:
        q, _, _ = checks.checked_qkv(q, q, q, MAX_HEAD_SIZE, MAX_HEAD_SIZE)
    else:
        q, k, v = checks.checked_qkv(q, k, v, MAX_HEAD_SIZE, MAX_HEAD_SIZE)
        check_keys(q, k, v)
        if k_cache is v_cache and k is not v and torch.compiler.is_compiling():  # which would write back only one
            raise ValueError("v_cache must not share memory with k_cache when k and v differ, got one tensor for both")
    _check_caches(q, v, k_cache, v_cache)
    if cu_seqlens is not None:
        checks.check_cu_seqlens("cu_seqlens", cu_seqlens, q.device, q.shape[0])
        if k is not None and k.shape[1] != q.shape[1]:
            raise ValueError(f"k must have a key for each of the {q.shape[1]} packed queries, got {k.shape[1]}")
    count, device = sequences.count(q.shape[0], cu_seqlens), q.device
    checks.check_tensor("lengths", lengths, device)
    for name, indices in (("lengths", lengths), ("starts", starts), ("slots", slots)):
        checks.check_integers(name, indices, device, "[sequences]", (count,))
    if pages is not None:
        checks.check_tensor("pages", pages, device)
        checks.check_integers("pages", pages, device, "[sequences, most pages]", (count, *pages.shape[-1:]))
        if slots is not None:
            raise ValueError("slots must be None for a paged cache, got both slots and pages")
    elif slots is not None:
        pages = slots[:, None]
    elif k_cache.shape[0] < count:
        raise ValueError(f"k_cache must have a slot for each of {count} sequences, got {k_cache.shape[0]}")
    checks.check_out(out, q, (*q.shape[:3], v_cache.shape[3]))
    alibi_slopes, scale, softcap = checked_scores(q, count, alibi_slopes, sinks, scale, softcap)
    k_scales, k_factor = _checked_scale("k_scale", k_scale, k_cache)
    v_scales, v_factor = _checked_scale("v_scale", v_scale, v_cache)
    left, right = checked_window(window)
    step = Step(
        q, k, v, k_cache, v_cache, out,
        lengths, starts, pages, key_mask, cu_seqlens,
        alibi_slopes, sinks,
        k_scales, v_scales, k_factor, v_factor,
        scale,
        left, 0 if causal else right,
        softcap,
        slots is None,
        backends.requested(backend),
    )  # fmt: skip
    checks.check_booleans("key_mask", key_mask, device, "[sequences, capacity]", (count, step.capacity))
    out, lse = STEP(step)
    return (out, lse) if return_lse else out


def _check_caches(q: Tensor, v: Tensor | None, k_cache: Tensor, v_cache: Tensor) -> None:
    for name, cache in (("k_cache", k_cache), ("v_cache", v_cache)):
        checks.check_tensor(name, cache, q.device)
        if cache.dtype != (FP8 if k_cache.dtype == FP8 else q.dtype):
            raise TypeError(f"{name} must have the dtype of q, {q.dtype}, or both caches {FP8}, got {cache.dtype}")
        if cache.dim() != 4 or min(cache.shape[1:]) == 0 or cache.shape[3] > MAX_HEAD_SIZE:
            needed = f"[slots, capacity, heads, dim <= {MAX_HEAD_SIZE}]"
            raise ValueError(f"{name} must have shape {needed}, got {list(cache.shape)}")
        if v is not None:
            checks.check_writable(name, cache)
    heads, size = (v_cache if v is None else v).shape[2:]
    checks.check_shape("k_cache", k_cache, "[slots, capacity, key heads, D]", (*k_cache.shape[:2], heads, q.shape[3]))
    checks.check_shape("v_cache", v_cache, "[slots, capacity, key heads, DV]", (*k_cache.shape[:2], heads, size))
    if q.shape[2] % heads != 0:
        raise ValueError(f"q must have a multiple of the cache's {heads} heads, got {q.shape[2]}")


def _checked_scale(name: str, scale: float | Tensor | None, cache: Tensor) -> tuple[Tensor | None, float]:
    """As a tensor with one axis, and a number."""
    if scale is None:
        return None, 1.0
    if cache.dtype != FP8:
        raise ValueError(f"{name} needs a cache in {FP8}, got {cache.dtype}")
    if isinstance(scale, Tensor):
        checks.check_optional(name, scale, cache.device, "[], [1] or [key heads]", (), (1,), cache.shape[2:3])
        return scale.reshape(-1), 1.0
    if checks.check_number(name, scale) < checks.SMALLEST:
        raise ValueError(f"{name} must be positive, got {scale}")
    return None, float(scale)
