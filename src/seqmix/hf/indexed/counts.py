"""transformers' compression mask, which counts each row's real tokens, together with the call's packing.

An indexer keeps only real tokens' keys, and pools them in groups. So a key has a *rank* among the real tokens, beside
its *position* in the cache. Each packed sequence starts a group of its own.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from seqmix.hf import packing, rules
from seqmix.hf.deferred import Movable


class Counts(Movable):
    """`table` is [batch, keys + 1]: the real tokens before each position. It ends with the call's `tokens`.

    Unless it `is_shifted`, ranks equal positions. If the last query is known to be the last key, there are `keys`.
    """

    def __init__(
        self, table: Tensor, tokens: int, dtype: torch.dtype, is_shifted: bool = True, keys: int | None = None
    ) -> None:
        self.table = self.tensor = table
        self.tokens, self.index_dtype, self.is_shifted, self.keys = tokens, dtype, is_shifted, keys
        self.real = table[:, -tokens - 1 :].diff() > 0
        # All are [batch, tokens]. If the call is packed, each token's sequence has a first token in the call, an end,
        # real tokens before it, and a first `position_ids`. A row's first sequence goes on from the cache.
        self.first: Tensor | None = None
        self.end = self.before = self.origins = torch.zeros_like(table[:, -tokens:])
        self.lengths = table[:, -tokens:]  # of its sequence so far

    def pack(self, numbers: Tensor, positions: Tensor | None) -> None:
        self.first, self.end = rules.runs(numbers.to(self.table.device))
        self.before = self.origins = self.of_earlier_sequences(self.table[:, -self.tokens - 1 :])
        self.lengths = self.lengths - self.before
        if isinstance(positions, Tensor) and positions.dim() == 2:
            self.origins = self.of_earlier_sequences(positions.to(self.table.device).expand_as(self.real))

    def dense(self) -> Tensor:
        return self.tensor

    def of_earlier_sequences(self, totals: Tensor) -> Tensor:
        """For each token, a running total's value at its sequence's first token, or 0 in a row's first sequence."""
        return self.before if self.first is None else totals.gather(1, self.first) * (self.first > 0)

    def groups_before(self, size: int) -> Tensor:
        """The finished groups of earlier sequences."""
        if self.first is None or size == 1:
            return self.before
        finishes = self.real & (self.lengths % size == 0)
        return self.of_earlier_sequences(F.pad(finishes.cumsum(1), (1, 0)) + self.cached // size)

    def group_ranges(self, size: int) -> Tensor:
        """As `key_ranges`: the finished groups that each query sees. Padding sees none."""
        first = self.groups_before(size)
        return torch.stack([first, first + self.lengths * self.real // size], -1)

    @property
    def cached(self) -> Tensor:
        return self.table[:, -self.tokens - 1 : -self.tokens]

    def in_groups(self, size: int) -> Tensor:
        """A table in which the tokens that end a sequence without finishing a group count as padding."""
        if self.first is None:
            return self.table
        whole = self.lengths.gather(1, self.end - 1)
        kept = torch.where(self.end == self.tokens, whole, whole // size * size)
        own = self.groups_before(size) * size + torch.minimum(self.lengths, kept)
        return torch.cat([torch.minimum(self.table[:, : -self.tokens], kept[:, :1]), own], 1)

    def positions(self, ranks: Tensor, table: Tensor | None = None) -> Tensor:
        """Of the real tokens with these ranks, from 0. A rank of -1 stays so."""
        table = (self.table if table is None else table).int()
        return (
            torch.searchsorted(table, ranks.int().flatten(1), right=True, out_int32=True).view_as(ranks)
            - 1
            + table[0, 0]
        )


def counts_of(mask: Any, tokens: int) -> Counts | None:
    """A table that other code has made serves too, unless it is of transformers' own packed form."""
    if type(mask) is Tensor and mask.dim() == 2:
        return Counts(mask, tokens, torch.float32)
    return mask if isinstance(mask, Counts) and mask.tokens == tokens else None


def create(
    stock: Callable[..., Tensor], config: Any, inputs_embeds: Tensor, attention_mask: Any, cache: Any = None,
    *args: Any, cu_seq_lens_q: Tensor | None = None, **more: Any,
) -> Any:  # fmt: skip
    """In place of `create_compression_mask`."""
    call, (batch, tokens) = packing.thread.call, inputs_embeds.shape[:2]
    is_usual = attention_mask is None or (type(attention_mask) is Tensor and attention_mask.dim() == 2)
    if not is_usual or (call is not None and not call.attends):
        return stock(config, inputs_embeds, attention_mask, cache, *args, cu_seq_lens_q=cu_seq_lens_q, **more)
    real = None if attention_mask is None else attention_mask != 0
    table, cached = stock(config, inputs_embeds, real, cache, *args, **more), packing.cached_tokens({"cache": cache})
    is_aligned = not isinstance(cached, Tensor) and cached + tokens + 1 == table.shape[1]
    counts = Counts(
        table, tokens, inputs_embeds.dtype, _is_shifted(real, tokens), cached + tokens if is_aligned else None
    )
    if call is not None and call.packing is not None and call.packing.numbers.shape == (batch, tokens):
        call.packing.in_mask = True
        counts.pack(call.packing.numbers, call.positions)
    if cu_seq_lens_q is not None and cache is None and batch == 1:  # which layers that were left then keep to
        counts.tensor = stock(config, inputs_embeds, real, cache, *args, cu_seq_lens_q=cu_seq_lens_q, **more)
    return counts


def _is_shifted(real: Tensor | None, tokens: int) -> bool:
    """Whether padding may stand before a real token. To learn that it does not is worth a wait, except in a step."""
    if real is None or tokens == 1 or real.is_meta or packing.must_not_wait(real):
        return real is not None
    return bool((real[:, 1:] & ~real[:, :-1]).any())
