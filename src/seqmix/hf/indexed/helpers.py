"""What stands in for the functions that indexed models share. Each takes transformers' own as its first argument."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from seqmix.hf.deferred import as_stock
from seqmix.hf.indexed import scores as lazy
from seqmix.hf.indexed.counts import Counts, counts_of
from seqmix.hf.indexed.entries import EntryIndices
from seqmix.hf.indexed.picks import Picks, with_unfinished

Function = Callable[..., Any]


def prepare_keys(stock: Function, keys: Tensor, attention_mask: Any, **more: Any) -> Tensor:
    return stock(keys, attention_mask.table if isinstance(attention_mask, Counts) else attention_mask, **more)


def select_tokens(stock: Function, scores: Any, attention_mask: Any, budget: int, **more: Any) -> Any:
    if (counts := counts_of(attention_mask, lazy.queries_of(scores))) is None:
        return stock(*as_stock((scores, attention_mask)), budget, **more)
    return Picks.of_ranks(lazy.choose(scores, counts.group_ranges(1), budget, counts.index_dtype), 1, counts)


def select_groups(
    stock: Function,
    scores: Any,
    attention_mask: Any,
    budget: int,
    group_size: int,
    include_tail: bool = True,
    **more: Any,
) -> Any:
    """`budget` counts tokens. The tail is the unfinished group."""
    if (counts := counts_of(attention_mask, lazy.queries_of(scores))) is None or budget < group_size:
        return stock(*as_stock((scores, attention_mask)), budget, group_size, include_tail, **more)
    groups = lazy.choose(scores, counts.group_ranges(group_size), budget // group_size, counts.index_dtype)
    if include_tail:
        groups = with_unfinished(F.pad(groups, (0, 1), value=-1), group_size, counts)
    return Picks.of_ranks(groups, group_size, counts)


def select_entries(stock: Function, scores: Any, attention_mask: Any, budget: int, group_size: int, **more: Any) -> Any:
    if (counts := counts_of(attention_mask, lazy.queries_of(scores))) is None:
        return stock(*as_stock((scores, attention_mask)), budget, group_size, **more)
    ranges = counts.group_ranges(group_size)
    own = lazy.choose(scores, ranges, budget, counts.index_dtype)[:, :, 0]
    return EntryIndices(torch.where(own >= 0, own + ranges[..., :1].int(), own))


def prepare_groups(
    stock: Function, states: Tensor, attention_mask: Any, group_size: int, *, tail: Tensor | None = None, **more: Any
) -> tuple[Tensor, Tensor]:
    """No group holds tokens of two sequences."""
    if not isinstance(counts := attention_mask, Counts):
        return stock(states, attention_mask, group_size, tail=tail, **more)
    table = counts.in_groups(group_size)
    if counts.first is None:
        return stock(states, table, group_size, tail=tail, **more)
    if tail is not None:  # which is dropped if its sequence ends before its group does
        tail = tail.where((table[:, -counts.tokens - 1] == counts.cached[:, 0])[:, None, None], 0)
    groups, tail = stock(states, table, group_size, tail=tail, **more)
    if more.get("overlap_groups"):
        # The group before comes first, and its channels are values and then their gates' logits.
        rows, channels = (torch.arange(n, device=groups.device) for n in groups.shape[2:])
        is_carried = (_group_places(counts, group_size, groups.shape[1])[0] == 0)[..., None] & (rows < group_size)
        nothing = torch.where(channels < len(channels) // 2, 0, -torch.inf).to(groups.dtype)
        groups = torch.where(is_carried[..., None], nothing, groups)
    return groups, tail


def compress(stock: Function, kv: Tensor, gate: Tensor, position_bias: Tensor, attention_mask: Any, **more: Any) -> Any:
    """An entry's rotary position counts from its sequence's start."""
    entries, positions, *rest = stock(kv, gate, position_bias, attention_mask, **more)
    if isinstance(attention_mask, Counts) and attention_mask.first is not None:
        numbers, origins = _group_places(attention_mask, len(position_bias), entries.shape[1])
        positions = origins + numbers * len(position_bias)
    return entries, positions, *rest


def _group_places(counts: Counts, size: int, count: int) -> tuple[Tensor, Tensor]:
    """For each of a call's groups: its number within its sequence, and that sequence's first `position_ids`."""
    numbers = counts.cached // size + torch.arange(count, device=counts.table.device)
    before = counts.groups_before(size)
    last_token = torch.searchsorted(before, numbers, right=True) - 1  # of its sequence
    return numbers - before.gather(1, last_token), counts.origins.gather(1, last_token)
