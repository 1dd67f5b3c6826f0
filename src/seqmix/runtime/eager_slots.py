"""A step's sequences and their slots, as the eager back ends take them."""

from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor

from seqmix.runtime import sequences
from seqmix.runtime.slots import PoolStep, Uses, spelled_out


class EagerBatch:
    """Some of a step's sequences, as the eager back ends take them. They have one length, and store at the same tokens.

    `stores` has the counts of tokens after which states are stored, rising to the length, each with its slots.
    """

    def __init__(self, p: PoolStep, numbers: slice, rows: slice, start: int, length: int, refused: list[bool]) -> None:
        self.state, self.numbers, self.rows, self.start, self.length = p.pool.state, numbers, rows, start, length
        self.own = own = (
            torch.arange(numbers.start, numbers.stop, device=p.pool.state.device)
            if p.pool.slots is None
            else p.pool.slots[numbers]
        )
        self.refused = own.new_tensor(refused[numbers], dtype=torch.bool)
        self.live = (own >= 0) & ~self.refused & (length > 0)
        self.first = own if p.pool.initial_slots is None else p.pool.initial_slots[numbers]
        self.stores: list[tuple[int, Tensor]] = [(length, own)] if length else []
        self.bad_snapshots: list[Tensor] = []
        if p.pool.token_slots is not None:
            self.stores = list(enumerate(p.pool.token_slots[self.tokens(0, length)].T, 1))
        elif p.pool.snapshot_counts is not None and p.pool.snapshot_slots is not None:
            snapshots = list(zip(p.pool.snapshot_counts[numbers.start].tolist(), p.pool.snapshot_slots[numbers].T))
            self.stores[:0] = sorted((x for x in snapshots if 0 < x[0] <= length), key=lambda x: x[0])
            self.bad_snapshots = [slots for count, slots in snapshots if not 0 < count <= length]

    @classmethod
    def each(cls, p: PoolStep, alone: bool = False) -> Iterator["EagerBatch"]:
        p = spelled_out(p)
        (batch, total), refused = p.lead.shape[:2], Uses(p).refused(p.pool.state.shape[0])
        if p.cu_seqlens is None:
            groups = sequences.rows(batch, alone or p.pool.snapshot_counts is not None)
            return (cls(p, rows, rows, 0, total, refused) for rows in groups)
        spans = enumerate(pairwise(p.cu_seqlens.tolist()))
        return (cls(p, slice(i, i + 1), slice(0, 1), start, end - start, refused) for i, (start, end) in spans)

    def tokens(self, first: int, end: int) -> tuple[slice, slice]:
        """A [batch, time] index."""
        return self.rows, slice(self.start + first, self.start + end)

    def read(self) -> Tensor:
        states, chosen = self.state.new_zeros(len(self.live), *self.state.shape[1:]), self.live & (self.first >= 0)
        states[chosen] = self.state[self.first[chosen]]
        return states

    def write(self, slots: Tensor, states: Tensor) -> None:
        chosen = self.live & (slots >= 0)
        self.state[slots[chosen]] = states[chosen].to(self.state.dtype)

    def finish(self, out: Tensor) -> None:
        """Overwrite the results of padding, of refused sequences and of bad snapshots."""
        out[self.tokens(0, self.length)][~self.live] = 0
        out[self.tokens(0, self.length)][self.refused] = torch.nan
        for slots in self.bad_snapshots:
            self.state[slots[self.live & (slots >= 0)]] = torch.nan
