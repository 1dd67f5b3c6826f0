"""`seqmix.select_keys`."""

from torch import Tensor

from seqmix.ops.select.ops import OPERATOR
from seqmix.ops.select.problem import Choice, Problem
from seqmix.picks import indexer, listing, spans
from seqmix.runtime import backends, checks, sequences


def select_keys(
    q: Tensor,
    k: Tensor,
    weights: Tensor | None = None,
    *,
    count: int,
    groups: int = 1,
    relu: bool = True,
    stride: int = 1,
    pool: int = 1,
    first: int = 0,
    last: int = 0,
    within: tuple[Tensor, int] | None = None,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    key_ranges: Tensor | None = None,
    lengths: Tensor | None = None,
    pages: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """Each query's best candidates by an indexer's score, in memory linear in the length. It has no gradient.

    Key s scores `sum(weights[h] * relu(q[h] . k[s]))` over a group's heads. The query at position t sees the keys
    s < (t + 1) // stride, and the last query is the last token. Ties go to the lower index, and NaN beats any number.

    Args:
        q: [batch, queries, groups * heads, D].
        k: [batch, keys, D], which all heads share. With `lengths` it is a cache: [sequences, capacity, D], or with
            `pages` [pages, page size, D].
        weights: [batch, queries, groups * heads], 1 by default.
        count: how many candidates to pick.
        groups: how many selections to make, each by a run of the heads.
        relu: whether a head's product is cut at zero.
        stride: how many tokens a key stands for.
        pool: how many neighbouring keys make a candidate, which scores the maximum of those that are visible.
        first, last: so many of the first and of the last visible candidates always win, within `count`.
        within: (picks, size), where picks is [batch, queries, 1 or groups, n]. The other winners must be candidates c
            with c // size among those picks.
        cu_seqlens: the boundaries [sequences + 1] of a packed batch, whose batch size is 1. Indices count from their
            sequence's start.
        cu_seqlens_k: the keys' boundaries, where they differ from the queries'.
        key_ranges: [batch, queries, 2] integers (first, end), in place of boundaries, positions and `stride`: a query
            sees the keys first <= s < end, and its indices count from `first`.
        lengths: [sequences] integers: each sequence's tokens so far, those of the queries included.
        pages: [sequences, most pages] integers: each sequence's pages, in order.
        backend: "hopper", "triton" or "eager", to force one.

    Returns:
        int32 [batch, queries, groups, count]: the picked candidates in ascending order, and then -1. Where a GPU
        cannot refuse a bad boundary, length, page or pick, it gives -2, of which `sparse_attention` makes NaN.
    """
    q, k = indexer.checked_inputs(q, k, weights, ("q", "k"))
    groups = checks.checked_integer("groups", groups, 1, None)
    if q.shape[2] % groups:
        raise ValueError(f"groups must divide the {q.shape[2]} heads of q, got {groups}")
    stride, pool = indexer.checked_size("stride", stride), indexer.checked_size("pool", pool)
    if lengths is None:
        if pages is not None:
            raise ValueError("pages needs lengths, got lengths=None")
        checks.check_shape("k", k[:, :, 0], "[batch, keys, D]", (q.shape[0], k.shape[1], q.shape[3]))
        cu_seqlens_k = spans.checked_packing(
            q, k, cu_seqlens, indexer.key_bounds(cu_seqlens, cu_seqlens_k, stride, q), key_ranges
        )
    else:
        if cu_seqlens_k is not None or key_ranges is not None:
            raise ValueError("lengths already says where the keys end, so cu_seqlens_k and key_ranges must be None")
        _check_cache(q, k, cu_seqlens, lengths, pages)
    problem = Problem(
        q=q.detach(), k=k.detach(), weights=None if weights is None else weights.detach(),
        choice=_checked_choice(q, groups, count, first, last, within), groups=groups, relu=bool(relu), stride=stride,
        pool=pool, cu_seqlens=cu_seqlens, cu_seqlens_k=cu_seqlens_k, key_ranges=key_ranges, lengths=lengths,
        pages=pages, backend=backends.requested(backend),
    )  # fmt: skip
    return OPERATOR(problem)[0]


def _check_cache(q: Tensor, k: Tensor, cu_seqlens: Tensor | None, lengths: Tensor, pages: Tensor | None) -> None:
    if cu_seqlens is not None:
        checks.check_cu_seqlens("cu_seqlens", cu_seqlens, q.device, q.shape[0])
    count = sequences.count(q.shape[0], cu_seqlens)
    checks.check_integers("lengths", lengths, q.device, "[sequences]", (count,))
    if pages is not None:
        checks.check_tensor("pages", pages, q.device)
        checks.check_integers("pages", pages, q.device, "[sequences, most pages]", (count, *pages.shape[-1:]))
    if k.shape[1] == 0 or (pages is None and k.shape[0] < count):
        raise ValueError(f"k must have room for each of {count} sequences, got {[*k.shape[:2], k.shape[3]]}")


def _checked_choice(
    q: Tensor, groups: int, count: int, first: int, last: int, within: tuple[Tensor, int] | None
) -> Choice:
    count = checks.checked_integer("count", count, 1, listing.MAX_LISTED)
    first = checks.checked_integer("first", first, 0, count)
    last = checks.checked_integer("last", last, 0, count - first)
    if within is None:
        return Choice(count=count, first=first, last=last, within=None, within_size=1)
    if not isinstance(within, (tuple, list)) or len(within) != 2:
        raise TypeError(f"within must be a pair (picks, size), got {type(within).__name__}")
    listing.check_indices("within", within[0], q, 1)
    if within[0].shape[2] not in (1, groups):
        raise ValueError(f"within must have picks for 1 or {groups} groups, got {within[0].shape[2]}")
    size = indexer.checked_size("within's size", within[1])
    return Choice(count=count, first=first, last=last, within=within[0], within_size=size)
