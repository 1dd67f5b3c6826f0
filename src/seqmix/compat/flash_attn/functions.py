"""flash-attn 2's functions."""

from typing import Any

import torch
from torch import Tensor

import seqmix
from seqmix.compat.flash_attn.calls import key_lengths
from seqmix.compat.lazy import lazy
from seqmix.compat.rotary import positions_of, rotated
from seqmix.runtime import checks


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """q, k and v are [batch, time, heads, dim]."""
    return _attend(
        q, k, v, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    )


def flash_attn_qkvpacked_func(qkv: Tensor, *args: Any, **kwargs: Any) -> Any:
    """qkv is [batch, time, 3, heads, dim]."""
    q, k, v = unpacked("qkv", qkv, 5, 3)
    return flash_attn_func(q, k, v, *args, **kwargs)


def flash_attn_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Any:
    """kv is [batch, time, 2, heads, dim]."""
    k, v = unpacked("kv", kv, 5, 2)
    return flash_attn_func(q, k, v, *args, **kwargs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """q, k and v are [total, heads, dim], and the log-sum-exp is [heads, total].

    With `block_table`, k and v are paged caches, there is no gradient, and the probabilities are empty.
    """
    if block_table is not None:
        if dropout_p or q.dim() != 3:
            raise ValueError(f"block_table needs a packed q and no dropout_p, got {list(q.shape)} and {dropout_p}")
        lengths = key_lengths(cu_seqlens_k, q.device)
        out, lse = seqmix.attention_step(
            q[None], k_cache=k, v_cache=v, lengths=lengths, pages=block_table, cu_seqlens=cu_seqlens_q,
            causal=causal, alibi_slopes=alibi_slopes, return_lse=True,
            **score_options(softmax_scale, window_size, softcap),
        )  # fmt: skip
        return (out[0], marked(lse[0]), q.new_empty(0)) if return_attn_probs else out[0]
    rest = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return attend_packed(q, k, v, *rest, cu_seqlens=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int | None = None, *args: Any, **kwargs: Any
) -> Any:
    """qkv is [total, 3, heads, dim]."""
    q, k, v = unpacked("qkv", qkv, 4, 3)
    return flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *args, **kwargs)


def flash_attn_varlen_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Any:
    """kv is [total, 2, heads, dim]. The boundaries and maximum lengths follow, as in `flash_attn_varlen_func`."""
    k, v = unpacked("kv", kv, 4, 2)
    return flash_attn_varlen_func(q, k, v, *args, **kwargs)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Append k and v to the caches in place, if given, and attend to them."""
    lengths = cached_lengths(cache_seqlens, len(q), k, k_cache, block_table)
    scores = score_options(softmax_scale, window_size, softcap)
    if rotary_cos is not None or rotary_sin is not None:
        q, k = with_rotary(
            q, k, (rotary_cos, rotary_sin, rotary_interleaved), lengths, None, scores | {"causal": causal}
        )
    out, lse = seqmix.attention_step(
        q, k, v, k_cache=k_cache.detach(), v_cache=v_cache.detach(), lengths=lengths, starts=cache_leftpad,
        slots=cache_batch_idx, pages=block_table, causal=causal, alibi_slopes=alibi_slopes, return_lse=True, **scores,
    )  # fmt: skip
    return (out, marked(lse)) if return_softmax_lse else out


def cached_lengths(given: Any, count: int, k: Tensor | None, k_cache: Tensor, pages: Tensor | None) -> Tensor:
    """From `cache_seqlens`, which may be one number, or None for full caches."""
    if given is None:
        if k is not None:
            raise ValueError("cache_seqlens must say where to append k and v, got None")
        given = k_cache.shape[1] * (1 if pages is None else pages.shape[1])
    return torch.full((count,), given, device=k_cache.device) if checks.is_integer(given) else given


def with_rotary(
    q: Tensor, k: Tensor | None, rotary: tuple[Any, Any, bool], first: Tensor, cu_seqlens: Tensor | None,
    options: dict[str, Any],
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """`rotary` is (cos, sin, interleaved), and `first` has each sequence's first new position."""
    cos, sin, interleaved = rotary
    if cos is None or sin is None or k is None:
        raise ValueError("rotary_cos needs rotary_sin and new keys k too, got only some of them")
    of_q, of_k = (positions_of(x, first.long(), cu_seqlens) for x in (q, k))
    if not options["causal"] and options["window"] == (-1, -1):  # then every query stands at the first new position
        of_q = of_q - positions_of(q, 0, cu_seqlens)
    return rotated(q, cos[of_q], sin[of_q], interleaved), rotated(k, cos[of_k], sin[of_k], interleaved)


def marked(lse: Tensor) -> Tensor:
    """flash-attn marks a row with no key by a log-sum-exp of +inf."""
    return lse.masked_fill(lse == -torch.inf, torch.inf)


def unpacked(name: str, x: Tensor, rank: int, parts: int) -> tuple[Tensor, ...]:
    if x.dim() != rank or x.shape[-3] != parts:
        tokens = "batch, time" if rank == 5 else "total"
        raise ValueError(f"{name} must have shape [{tokens}, {parts}, heads, dim], got {list(x.shape)}")
    return x.unbind(-3)


def score_options(scale: Any, window: Any, softcap: Any) -> dict[str, Any]:
    """flash-attn takes tensors for these numbers too, and any negative side or softcap for none."""
    sides = window.tolist() if hasattr(window, "tolist") else window
    if isinstance(sides, (tuple, list)):
        sides = [side.item() if isinstance(side, Tensor) else side for side in sides]
        sides = tuple([max(side, -1) if checks.is_integer(side) else side for side in sides])
    scale, softcap = (x.item() if isinstance(x, Tensor) else x for x in (scale, softcap))
    return {"scale": scale, "window": sides, "softcap": softcap and max(softcap, 0.0)}


def _attend(q: Tensor, k: Tensor, v: Tensor, *rest: Any, **options: Any) -> Any:
    dropout, scale, causal, window, softcap, slopes, deterministic, return_probs = rest
    options |= score_options(scale, window, softcap) | {"causal": causal, "alibi_slopes": slopes}
    wanted = {"return_lse": return_probs, "return_probs": return_probs and bool(dropout)}
    results = seqmix.attention(q, k, v, dropout=dropout, deterministic=deterministic, **wanted, **options)
    if not return_probs:
        return results
    out, lse = results[:2]
    if dropout:
        signed = torch.where(results[3], results[2], -results[2]).to(out.dtype)
    else:
        signed = lazy("the probabilities", _probabilities, q=q.to(out.dtype), k=k.to(out.dtype), **options)
    return out, marked(lse), signed


def _probabilities(q: Tensor, k: Tensor, **options: Any) -> Tensor:
    with torch.no_grad(), torch.autocast(q.device.type, enabled=False):
        return seqmix.attention(q, k, k, return_probs=True, **options)[1].to(q.dtype)


def attend_packed(q: Tensor, k: Tensor, v: Tensor, *rest: Any, **options: Any) -> Any:
    for name, x in (("q", q), ("k", k), ("v", v)):
        if x.dim() != 3:
            raise ValueError(f"{name} must have shape [total, heads, dim], got {list(x.shape)}")
    results = _attend(q[None], k[None], v[None], *rest, **options)
    return (results[0].squeeze(0), results[1].squeeze(0), results[2]) if rest[-1] else results.squeeze(0)
