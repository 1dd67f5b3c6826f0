"""The keys that an indexer has picked, and the attention mask that transformers would make of them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from seqmix.hf.deferred import Deferred, Movable, as_stock
from seqmix.hf.indexed.counts import Counts


def tokens_of(blocks: Tensor, size: int, lengths: Tensor, before: Tensor) -> Tensor:
    """Each block's tokens below `lengths`, plus `before`, and else -1. Those two are [batch, queries]."""
    tokens = (blocks[..., None] * size + torch.arange(size, device=blocks.device, dtype=blocks.dtype)).flatten(3)
    exists = (tokens >= 0) & (tokens < lengths[..., None, None])
    return torch.where(exists, tokens + before[..., None, None].to(tokens.dtype), -1)


class Picks(Movable):
    """`indices` is [batch, queries, groups, n], and names nothing after its query.

    With `ranges`, which are `key_ranges`, they count from each range's first key. The ranges only say `causal` if there
    are so many `keys`. transformers has the groups' axis only in an indexer that `has_groups`.
    """

    def __init__(
        self, indices: Tensor, block: int = 1, ranges: Tensor | None = None, keys: int | None = None,
        has_groups: bool = False,
    ) -> None:  # fmt: skip
        self.indices, self.block, self.ranges, self.keys, self.has_groups = indices, block, ranges, keys, has_groups

    @staticmethod
    def of_ranks(blocks: Tensor, size: int, counts: Counts) -> "Picks":
        """From blocks of real tokens, which count from their sequence's start."""
        if counts.is_shifted:
            return Picks(counts.positions(tokens_of(blocks, size, counts.lengths, counts.before)))
        ranges = torch.stack([counts.before, counts.before + counts.lengths], -1)
        return Picks(blocks, size, ranges, counts.keys if counts.first is None else None)

    def tokens(self) -> Tensor:
        if self.ranges is None:
            return self.indices
        first, end = self.ranges.unbind(-1)
        return tokens_of(self.indices, self.block, end - first, first)

    def dense(self) -> Tensor:
        return self.tokens().transpose(1, 2) if self.has_groups else self.tokens()[:, :, 0]

    def options(self, keys: int) -> dict[str, Any]:
        """For `sparse_attention`."""
        ranges = None if self.keys == keys else self.ranges
        return {"indices": self.indices, "block": self.block, "key_ranges": ranges}


class PickedMask(Deferred):
    """`options` are those of `sparse_attention`, for so many `keys`."""

    def __init__(self, options: dict[str, Any], keys: int, make: Callable[[], Any]) -> None:
        self.options, self.keys, self.make = options, keys, make

    def dense(self) -> Any:
        return self.make()

    def repeat_interleave(self, repeats: Any, dim: int | None = None) -> Any:
        """From groups to heads, which `sparse_attention` does by itself."""
        if dim != 1 or not isinstance(repeats, int):
            return self.dense().repeat_interleave(repeats, dim)
        return self.replaced(make=partial(_repeated, self.make, repeats))


def _repeated(make: Callable[[], Tensor], repeats: int) -> Tensor:
    return make().repeat_interleave(repeats, 1)


def build_mask(stock: Callable[..., Any], config: Any, topk_indices: Any, query_states: Tensor, kv_length: int) -> Any:
    """In place of `build_attention_mask_from_topk`."""
    if isinstance(topk_indices, Picks):
        options = topk_indices.options(kv_length)
    elif type(topk_indices) is Tensor and topk_indices.dim() in (3, 4):
        given = topk_indices[:, :, None] if topk_indices.dim() == 3 else topk_indices.transpose(1, 2)
        options = {"indices": given.where((given >= 0) & (given < kv_length), -1), "causal": False}
    else:
        return stock(config, as_stock(topk_indices), query_states, kv_length)
    return PickedMask(options, kv_length, partial(_built, stock, config, topk_indices, query_states, kv_length))


def _built(stock: Callable[..., Any], *args: Any) -> Any:
    return stock(*as_stock(args))


def with_unfinished(blocks: Tensor, size: int, counts: Counts) -> Tensor:
    """Each query's unfinished block, in the first of its free places, if it has one."""
    finished, is_open = (counts.lengths // size)[..., None, None], counts.real & (counts.lengths % size != 0)
    is_next = torch.arange(blocks.shape[3], device=blocks.device) == (blocks >= 0).sum(3, keepdim=True)
    return torch.where(is_next & is_open[..., None, None], finished.to(blocks.dtype), blocks)
