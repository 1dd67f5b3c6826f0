"""Attention across ranks: each trades its tokens of all heads for all tokens of some heads, and back."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import seqmix
from seqmix.distributed.collectives import trade
from seqmix.distributed.shards import Group, Shards, without
from seqmix.ops.attention.problem import MAX_HEAD_SIZE
from seqmix.runtime import checks


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: Group = None,
    cu_seqlens: Tensor | None = None,
    shard_lengths: Sequence[int] | None = None,
    **options: Any,
) -> Any:
    """`seqmix.attention` on this rank's tokens, which are both queries and keys. It needs a query head per rank."""
    options = without(options, "cu_seqlens_k", "return_probs")
    q, k, v = checks.checked_qkv(q, k, v, MAX_HEAD_SIZE)
    (batch, length, heads, size), (_, _, key_heads, value_size) = q.shape, v.shape
    checks.check_shape("k", k, "[batch, queries, key heads, D]", (batch, length, key_heads, size))
    checks.check_shape("v", v, "[batch, queries, key heads, DV]", (batch, length, key_heads, value_size))
    shards = Shards(q, 1, group, cu_seqlens, shard_lengths)
    ranks = len(shards.lengths)
    if heads < ranks or heads % key_heads != 0:
        raise ValueError(f"q must have at least {ranks} heads, and a multiple of the {key_heads} of k, got {heads}")

    # What is shared out is a key head with its query heads. With too few, each is copied for some of its query heads.
    units = next(n for n in range(key_heads, heads + 1, key_heads) if n >= ranks and heads % n == 0)
    sharing, widths = heads // units, (heads // units * size, size, value_size)
    k, v = (x.repeat_interleave(units // key_heads, 2) if units > key_heads else x for x in (k, v))
    parts = torch.cat([q.unflatten(2, (units, sharing)).flatten(3), k, v], 3).tensor_split(ranks, 2)
    counts = [part.shape[2] for part in parts]
    first, count = sharing * sum(counts[: shards.rank]), counts[shards.rank]
    own_options = _for_heads(options, slice(first, first + sharing * count), heads, q.device)
    q, k, v = torch.cat(trade(parts, [(batch, n, count, sum(widths)) for n in shards.lengths], group), 1).split(
        widths, 3
    )

    bounds = None if cu_seqlens is None else cu_seqlens.to(q.device)
    _skip_seeds(options, q.device, shards.rank)
    results = seqmix.attention(q.unflatten(3, (sharing, size)).flatten(2, 3), k, v, cu_seqlens=bounds, **own_options)
    _skip_seeds(options, q.device, ranks - 1 - shards.rank)

    def by_tokens(x: Tensor) -> Tensor:
        shapes = [(batch, length, sharing * n, *x.shape[3:]) for n in counts]
        return torch.cat(trade(x.split(shards.lengths, 1), shapes, group), 2)

    return (by_tokens(results[0]), by_tokens(results[1].mT).mT) if options.get("return_lse") else by_tokens(results)


def _for_heads(options: dict[str, Any], own: slice, heads: int, device: torch.device) -> dict[str, Any]:
    """The options, with those that are given per head cut down."""
    changed: dict[str, Any] = {}
    for name in ("alibi_slopes", "sinks"):
        if (x := options.get(name)) is not None:
            checks.check_float(name, x, device)
            checks.check_shape(name, x, "[..., heads]", (*x.shape[:-1], heads))
            changed[name] = x[..., own]
    mask = options.get("block_mask")
    if isinstance(mask, seqmix.BlockMask) and mask.blocks.dim() > 2 and mask.blocks.shape[-3] != 1:
        shape = mask.blocks.shape
        checks.check_shape("block_mask", mask.blocks, "[..., heads, rows, columns]", (*shape[:-3], heads, *shape[-2:]))
        changed["block_mask"] = seqmix.BlockMask(mask.blocks[..., own, :, :], mask.block_size)
    return options | changed


def _skip_seeds(options: dict[str, Any], device: torch.device, count: int) -> None:
    """Ranks that were seeded alike must still drop different weights, and their generators must stay in step."""
    for _ in range(count if options.get("dropout") else 0):
        torch.randint(2**32, (2,), device=device)
