"""Attention across ranks: each trades its tokens of all heads for all tokens of some heads, and back."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import seqmix
from seqmix.distributed.collectives import trade
from seqmix.distributed.shards import Group, Shards, find_shards, without
from seqmix.ops.attention.dropout import Stream
from seqmix.ops.attention.problem import MAX_KEY_SIZE, MAX_VALUE_SIZE
from seqmix.runtime import checks, private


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
    q, k, v = checks.checked_qkv(q, k, v, MAX_KEY_SIZE, MAX_VALUE_SIZE)
    (batch, length, heads, size), (_, _, key_heads, value_size) = q.shape, v.shape
    checks.check_shape("k", k, "[batch, queries, key heads, D]", (batch, length, key_heads, size))
    checks.check_shape("v", v, "[batch, queries, key heads, DV]", (batch, length, key_heads, value_size))
    shards = find_shards("attention", {"q": q, "v": v}, 1, options, group, cu_seqlens, shard_lengths)
    ranks = shards.ranks
    if heads < ranks or heads % key_heads != 0:
        raise ValueError(f"q must have at least {ranks} heads, and a multiple of the {key_heads} of k, got {heads}")

    # What is shared out is a key head with its query heads. With too few, each is copied for some of its query heads.
    bundles = min([n for n in range(key_heads, heads + 1, key_heads) if n >= ranks and heads % n == 0])
    sharing, widths = heads // bundles, (heads // bundles * size, size, value_size)
    k, v = (x.repeat_interleave(bundles // key_heads, 2) if bundles > key_heads else x for x in (k, v))
    counts = [bundles // ranks + (rank < bundles % ranks) for rank in range(ranks)]
    first, count, total = sharing * sum(counts[: shards.rank]), counts[shards.rank], sum(shards.lengths)
    own_options = _for_heads(options, slice(first, first + sharing * count), heads, q.device)
    if options.get("dropout"):  # ranks that were seeded alike must still drop different weights
        own_options["dropout"] = Stream(options["dropout"], shards.rank)
    _check_masks(options, total, cu_seqlens is not None)

    # Time comes first on the way, so that the runs of tokens join up without a copy.
    fused = torch.cat([q.unflatten(2, (bundles, sharing)).flatten(3), k, v], 3).transpose(0, 1)
    sent = torch.cat([part.flatten() for part in fused.split(counts, 2)])
    received = trade(sent, *_sizes(shards, counts, batch * sum(widths)), shards.group)
    q, k, v = received.view(total, batch, count, sum(widths)).transpose(0, 1).split(widths, 3)
    q = q.unflatten(3, (sharing, size)).flatten(2, 3)
    results = seqmix.attention(q, k, v, cu_seqlens=shards.bounds, **own_options)

    def by_tokens(x: Tensor) -> Tensor:
        by_heads, by_time = _sizes(shards, counts, batch * sharing * math.prod(x.shape[3:]))
        parts = trade(x.transpose(0, 1).flatten(), by_time, by_heads, shards.group).split(by_heads)
        shaped = [part.view(length, batch, sharing * n, *x.shape[3:]) for part, n in zip(parts, counts)]
        return torch.cat([part.transpose(0, 1) for part in shaped], 2)

    return (by_tokens(results[0]), by_tokens(results[1].mT).mT) if options.get("return_lse") else by_tokens(results)


def _sizes(shards: Shards, counts: list[int], width: int) -> tuple[list[int], list[int]]:
    """The elements of this rank's tokens for each rank's heads, and of each rank's tokens for this rank's heads."""
    own_tokens, own_heads = shards.lengths[shards.rank], counts[shards.rank]
    return [own_tokens * n * width for n in counts], [n * own_heads * width for n in shards.lengths]


def _check_masks(options: dict[str, Any], total: int, packed: bool) -> None:
    """Masks are those of the whole. A compiler learns that here, as it cannot compare with exchanged lengths."""
    if not torch.compiler.is_compiling():
        return
    for name in ("key_ranges", "key_mask"):
        if options.get(name) is not None:
            private.assume(total == options[name].shape[1])
    if (mask := options.get("block_mask")) is not None and not packed:
        for size, blocks in zip(mask.block_shape, mask.blocks.shape[-2:]):
            private.assume((total + size - 1) // size == blocks)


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
