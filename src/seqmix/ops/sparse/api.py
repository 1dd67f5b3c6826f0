"""`seqmix.sparse_attention` and its decoding step."""

from typing import Any

from torch import Tensor

from seqmix.ops.attention.api import checked_qkv
from seqmix.ops.attention.step_api import check_cache
from seqmix.ops.sparse.ops import OPERATOR, STEP, own_values
from seqmix.ops.sparse.problem import Problem, Step
from seqmix.picks import indexer, listing, spans
from seqmix.runtime import backends, checks, sequences
from seqmix.softmax.kv_cache import KVCache
from seqmix.softmax.scores import Scores


def sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    indices: Tensor,
    *,
    block: int = 1,
    causal: bool = True,
    scale: float | None = None,
    sinks: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    key_ranges: Tensor | None = None,
    return_lse: bool = False,
    deterministic: bool = False,
    backend: str | None = None,
) -> Any:
    """Exact softmax attention of each query to the keys that it has picked. A query with none gives zeros.

    A key that is named twice counts once. An index out of range raises on the CPU, and gives NaN on a GPU.

    Args:
        q: [batch, queries, H, D].
        k: [batch, keys, HK, D]. Each key head serves H / HK consecutive query heads.
        v: [batch, keys, HK, DV]. If it is `k[..., :DV]`, each row is read once, and `k` gets the gradient of both.
        indices: [batch, queries, G, picks] integers in any order, where -1 names nothing. Each of the G groups serves
            H / G consecutive query heads.
        block: index i names the keys from `i * block` up to `(i + 1) * block`.
        causal: a query sees no key after its own position. The last query is aligned with the last key.
        scale: multiplies q . k. D ** -0.5 by default.
        sinks: [H]. One more score in every row, which takes weight and has no value.
        cu_seqlens: the boundaries [sequences + 1] of a packed batch, whose batch size is 1. Indices count from their
            sequence's start.
        cu_seqlens_k: the keys' boundaries, where they differ from the queries'.
        key_ranges: [batch, queries, 2] integers (first, end), in place of boundaries and `causal`: a query sees only
            the keys first <= j < end, and its indices count from `first`.
        return_lse: also return the log-sum-exp of each row's scores, [batch, H, queries] in float32.
        deterministic: make gradients repeat, and a sequence's results independent of its batch, bit for bit.
        backend: "hopper", "triton" or "eager", to force one.

    Returns:
        The output [batch, queries, H, DV], or that and the lse.
    """
    q, k, v = checked_qkv(q, k, v)
    block = indexer.checked_size("block", block)
    listing.check_indices("indices", indices, q, block)
    cu_seqlens_k = spans.checked_packing(q, k, cu_seqlens, cu_seqlens_k, key_ranges)
    scores = Scores(scale=scale, sinks=sinks)
    scores.check(q, sequences.count(q.shape[0], cu_seqlens))
    problem = Problem(
        q=q, k=k, v=own_values(k, v), value_size=v.shape[3], indices=indices, block=block,
        causal=bool(causal), scores=scores, cu_seqlens=cu_seqlens, cu_seqlens_k=cu_seqlens_k, key_ranges=key_ranges,
        deterministic=checks.deterministic(deterministic), backend=backends.requested(backend),
    )  # fmt: skip
    out, lse = OPERATOR(problem)
    return (out, lse) if return_lse else out


def sparse_attention_step(
    q: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    *,
    indices: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    lengths: Tensor,
    slots: Tensor | None = None,
    pages: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
    out: Tensor | None = None,
    block: int = 1,
    causal: bool = True,
    scale: float | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    backend: str | None = None,
) -> Any:
    """`sparse_attention` on a cache: append `k` and `v` in place, then attend. It has no gradient.

    Indices count from the start of their sequence's cache. Only the pages of new and of picked keys are needed. The
    cache's arguments are those of `attention_step`, and the others those of `sparse_attention`.
    """
    cache = KVCache(
        k=k, v=v, k_cache=k_cache, v_cache=v_cache, lengths=lengths, starts=None, pages=pages, paged=slots is None
    )
    q, count = check_cache(q, cache, slots, cu_seqlens)
    cache.set_scales(k_scale, v_scale)
    block = indexer.checked_size("block", block)
    listing.check_indices("indices", indices, q, block)
    checks.check_out(out, q, (*q.shape[:3], v_cache.shape[3]))
    scores = Scores(scale=scale, sinks=sinks)
    scores.check(q, count)
    step = Step(
        q=q, cache=cache, indices=indices, block=block, causal=bool(causal), scores=scores, cu_seqlens=cu_seqlens,
        out=out, backend=backends.requested(backend),
    )  # fmt: skip
    out, lse = STEP(step)
    return (out, lse) if return_lse else out
