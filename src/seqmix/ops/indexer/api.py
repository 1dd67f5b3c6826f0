"""`seqmix.indexer_loss`."""

from torch import Tensor

from seqmix.ops.attention.api import checked_qkv
from seqmix.ops.indexer.ops import OPERATOR
from seqmix.ops.indexer.problem import Attention, Problem
from seqmix.picks import indexer, listing, spans
from seqmix.runtime import backends, checks, sequences


def indexer_loss(
    index_q: Tensor,
    index_k: Tensor,
    weights: Tensor | None,
    indices: Tensor,
    *,
    q: Tensor,
    k: Tensor,
    lse: Tensor,
    scale: float | None = None,
    block: int = 1,
    relu: bool = True,
    stride: int = 1,
    pool: int = 1,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    key_ranges: Tensor | None = None,
    reduction: str = "mean",
    deterministic: bool = False,
    backend: str | None = None,
) -> Tensor:
    """The KL divergence of an indexer's softmax from attention's weights, over each query's picked keys.

    The target is the attention weights summed over a group's heads, and normalised over the picks. Gradients go only to
    `index_q`, `index_k` and `weights`. Memory is linear in the length.

    Args:
        index_q, index_k, weights: the `q`, `k` and `weights` of `select_keys`.
        indices: its result, or any other picks [batch, queries, groups, picks].
        q, k, scale, block: as `sparse_attention` took them. `block` is `pool` if `k` has a key for each index key,
            and `pool * stride` if it has one for each query.
        lse: [batch, H, queries], as `sparse_attention` gave it.
        relu, stride, pool, cu_seqlens, cu_seqlens_k, key_ranges: as `select_keys` took them.
        reduction: "mean" over the groups and the tokens that lie in a sequence, or "none" for [batch, queries, groups].
        deterministic: make gradients repeat bit for bit.
        backend: "triton" or "eager", to force one.

    Returns:
        The loss, in float32.
    """
    index_q, index_k = indexer.checked_inputs(index_q, index_k, weights, ("index_q", "index_k"))
    (batch, queries, _, size), keys = index_q.shape, index_k.shape[1]
    checks.check_shape("index_k", index_k[:, :, 0], "[batch, keys, D]", (batch, keys, size))
    stride, pool = indexer.checked_size("stride", stride), indexer.checked_size("pool", pool)
    if indexer.checked_size("block", block) not in (pool, pool * stride):
        raise ValueError(f"block must be pool or pool * stride, {pool} or {pool * stride}, got {block}")
    if block != pool and key_ranges is not None:
        raise ValueError(f"key_ranges must be None unless block is pool, got block={block} and pool={pool}")
    if reduction not in ("mean", "none"):
        raise ValueError(f'reduction must be "mean" or "none", got {reduction!r}')
    checks.check_float("q", q, index_q.device)
    checks.check_float("k", k, index_q.device)
    q, k, _ = checked_qkv(q, k, k[..., :1])
    checks.check_shape("q", q, "[batch, queries, H, D]", (batch, queries, *q.shape[2:]))
    checks.check_shape("k", k, "[batch, keys, HK, D]", (batch, keys if block == pool else queries, *k.shape[2:]))
    checks.check_float("lse", lse, q.device)
    checks.check_shape("lse", lse, "[batch, H, queries]", (batch, q.shape[2], queries))
    for heads in (index_q, q):
        listing.check_indices("indices", indices, heads, pool)
    cu_seqlens_k = indexer.key_bounds(cu_seqlens, cu_seqlens_k, stride, q)
    scale = q.shape[3] ** -0.5 if scale is None else checks.check_number("scale", scale, q)
    problem = Problem(
        index_q=index_q, index_k=index_k, weights=weights, indices=indices, relu=bool(relu), stride=stride, pool=pool,
        attention=Attention(q=q.detach(), k=k.detach(), lse=lse.detach(), scale=scale, ratio=int(block) // pool),
        cu_seqlens=cu_seqlens, cu_seqlens_k=spans.checked_packing(q, index_k, cu_seqlens, cu_seqlens_k, key_ranges),
        key_ranges=key_ranges, deterministic=checks.deterministic(deterministic), backend=backends.requested(backend),
    )  # fmt: skip
    losses = OPERATOR(problem)[0]
    if reduction == "none":
        return losses
    if cu_seqlens is None:
        return losses.sum() / max(batch * queries, 1) / indices.shape[2]
    bounds = sequences.canonical(cu_seqlens)
    return losses.sum() / (bounds[-1] - bounds[0]).clamp(min=1) / indices.shape[2]
