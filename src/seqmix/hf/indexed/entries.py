"""DeepSeek-V4's mask. Its keys are a window of tokens and then compressed entries, which are each a group of tokens."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from seqmix.hf.deferred import Deferred, Movable, as_stock
from seqmix.hf.indexed.counts import Counts
from seqmix.hf.indexed.picks import PickedMask
from seqmix.hf.masks import Mask
from seqmix.hf.rules import FAR

# The layer turns its mask of entries into a bias in these steps.
MASK, INVERSE, ZEROS, BIAS, BIAS_FOR_HEADS = range(5)


class EntryIndices(Movable):
    """[batch, queries, n], which count from the row's first entry."""

    def __init__(self, indices: Tensor) -> None:
        self.indices = indices

    def dense(self) -> Tensor:
        return self.indices.long()


class Entries(Deferred):
    """Which of `count` entries each query sees."""

    def __init__(self, indices: Tensor, count: int) -> None:
        self.indices, self.count, self.step, self.element = indices, count, MASK, torch.bool

    def dense(self) -> Tensor:
        seen = self.indices.new_zeros(*self.indices.shape[:2], self.count + 1, dtype=torch.bool)
        seen = seen.scatter(2, self.indices.long() + 1, True)[..., 1:]
        if self.step in (MASK, INVERSE):
            return seen if self.step == MASK else ~seen
        bias = torch.zeros_like(seen, dtype=self.element)
        bias = bias if self.step == ZEROS else bias.masked_fill(~seen, -torch.inf)
        return bias[:, None] if self.step == BIAS_FOR_HEADS else bias

    def __invert__(self) -> Any:
        return self.replaced(step=INVERSE) if self.step == MASK else ~self.dense()

    def masked_fill(self, mask: Any, value: Any) -> Any:
        is_own = (
            isinstance(mask, Entries) and mask.indices is self.indices and (self.step, mask.step) == (ZEROS, INVERSE)
        )
        if is_own and isinstance(value, float) and value == -torch.inf:
            return self.replaced(step=BIAS)
        return self.dense().masked_fill(as_stock(mask), value)

    def unsqueeze(self, dim: int) -> Any:
        return self.replaced(step=BIAS_FOR_HEADS) if (self.step, dim) == (BIAS, 1) else self.dense().unsqueeze(dim)


def zeros_like(x: Any, *, dtype: torch.dtype | None = None, **others: Any) -> Any:
    if isinstance(x, Entries) and x.step == MASK and dtype is not None and not others:
        return x.replaced(step=ZEROS, element=dtype)
    return torch.zeros_like(as_stock(x), dtype=dtype, **others)


def cat(parts: Any, dim: int = 0) -> Any:
    window, entries = parts if len(parts) == 2 and dim in (3, -1) else (None, None)
    if not (isinstance(window, Mask) and isinstance(entries, Entries) and entries.step == BIAS_FOR_HEADS):
        return _joined(parts, dim)
    reach = window.reach
    if reach is None or window.refusal or reach.left == FAR or reach.right != 0:
        return _joined(parts, dim)
    keys, (first, end) = window.shape[3], window.ranges(reach).int().unbind(-1)
    near = first[..., None] + torch.arange(reach.left + 1, device=first.device, dtype=first.dtype)
    is_seen = near < end[..., None]
    if window.key_mask is not None:
        is_seen = is_seen & window.key_mask.gather(1, near.flatten(1).clamp(max=keys - 1).long()).view_as(near).bool()
    far = torch.where(entries.indices >= 0, entries.indices + keys, -1)
    indices = torch.cat([near.where(is_seen, -1).to(far.device), far], 2)[:, :, None]
    return PickedMask({"indices": indices, "causal": False}, keys + entries.count, partial(_joined, parts, dim))


def _joined(parts: Any, dim: int) -> Tensor:
    return torch.cat(as_stock(parts), dim)


def build_selection(stock: Callable[..., Any], topk_indices: Any, kv_length: int) -> Any:
    """In place of `build_selection_mask`."""
    if isinstance(topk_indices, EntryIndices):
        return Entries(topk_indices.indices, kv_length)
    return stock(as_stock(topk_indices), kv_length)


def around_compressor(
    forward: Callable[..., Any], module: Any, hidden_states: Tensor, q_residual: Any, position_ids: Any,
    attention_mask: Any, *args: Any, **more: Any,
) -> Any:  # fmt: skip
    """With no indexer, a query sees every finished entry of its sequence."""
    entries, mask = forward(module, hidden_states, q_residual, position_ids, attention_mask, *args, **more)
    if module.indexer is not None or not isinstance(attention_mask, Counts):
        return entries, mask
    first, end = attention_mask.group_ranges(module.compress_rate).int().unbind(-1)
    indices = first[..., None] + torch.arange(entries.shape[2], device=first.device, dtype=first.dtype)
    return entries, Entries(indices.where(indices < end[..., None], -1), entries.shape[2])
