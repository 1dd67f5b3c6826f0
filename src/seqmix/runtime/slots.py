"""Pools of recurrent states, addressed by slot. docs/decoding.md says what each of a step's `Places` means.

A sequence is padding if it has no tokens, or if its slot is below 0: it gives zeros and stores nothing. A slot past the
pool is refused on the CPU, and counts as one below 0 on a GPU.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from seqmix.runtime import checks, sequences

# A step with more tokens than this beyond one for each sequence takes a prefill's kernels.
_MOST_STEPPED = 24


class Places(NamedTuple):
    """Where a step's sequences and their states lie. Its problem has the same fields."""

    slots: Tensor | None
    token_slots: Tensor | None
    cu_seqlens: Tensor | None
    initial_slots: Tensor | None
    snapshot_counts: Tensor | None
    snapshot_slots: Tensor | None

    def check(self, state: Tensor, x: Tensor) -> None:
        """`x` is [batch, time, ...]."""
        checks.check_writable("state", state)
        if self.cu_seqlens is not None:
            checks.check_cu_seqlens("cu_seqlens", self.cu_seqlens, x.device, x.shape[0])
        count = sequences.count(x.shape[0], self.cu_seqlens)
        checks.check_integers("slots", self.slots, x.device, "[sequences]", (count,))
        checks.check_integers("initial_slots", self.initial_slots, x.device, "[sequences]", (count,))
        checks.check_integers("token_slots", self.token_slots, x.device, "[batch, time]", x.shape[:2])
        if self.slots is None and state.shape[0] < count:
            raise ValueError(f"state must have a slot for each of {count} sequences, got {state.shape[0]}")
        if self.snapshot_counts is None and self.snapshot_slots is None:
            return
        if self.snapshot_counts is None or self.snapshot_slots is None or self.token_slots is not None:
            raise ValueError("snapshot_counts and snapshot_slots must be given together, and without token_slots")
        checks.check_tensor("snapshot_counts", self.snapshot_counts)
        shape = count, (self.snapshot_counts.shape[-1] if self.snapshot_counts.dim() else 1)
        for name, given in (("snapshot_counts", self.snapshot_counts), ("snapshot_slots", self.snapshot_slots)):
            checks.check_integers(name, given, x.device, "[sequences, snapshots]", shape)


def is_prefill(p: Any) -> bool:
    """Whether a step may hold a sequence so long that kernels which take many tokens at a time serve it better."""
    length = p[0].shape[1]
    longest = length if p.cu_seqlens is None else length - sequences.count(1, p.cu_seqlens) + 1
    return p.token_slots is None and (p.snapshot_counts is not None or longest > _MOST_STEPPED)


def check_range(name: str, indices: Tensor, size: int) -> None:
    if indices.numel() and indices.max() >= size:
        raise ValueError(f"{name} must be below the pool's size, {size}, got {indices.max().item()}")


def check_writers(name: str, read: list[int], written: list[list[int]]) -> None:
    """Refuse a slot that one sequence writes and another reads or writes."""
    writers: dict[int, int] = {}
    uses = [(i, slot, True) for i, row in enumerate(written) for slot in row]
    for sequence, slot, writes in uses + [(i, slot, False) for i, slot in enumerate(read)]:
        if slot >= 0 and (writers.setdefault if writes else writers.get)(slot, sequence) != sequence:
            both = f"sequences {writers[slot]} and {sequence}"
            raise ValueError(f"{name} must give each sequence slots of its own to write, got slot {slot} for {both}")


def check_values(p: Any) -> None:
    """Of a step's `Places`, on the CPU."""
    given = {name: x for name in Places._fields if (x := getattr(p, name)) is not None}
    if not given or not p.state.is_cpu:
        return
    sequences.check_boundaries("cu_seqlens", p.cu_seqlens, p[0].shape[1])
    names = [name for name in given if name.endswith("slots")]
    for name in names:
        check_range(name, given[name], p.state.shape[0])
    read, written = [], []
    for number, pool in enumerate(Pool.each_alone(p)):
        read.append(int(pool.first) if pool.live else -1)
        written.append([int(slot) for _, slot in pool.stores] if pool.live else [])
        if p.snapshot_counts is not None and pool.live:
            counts = p.snapshot_counts[number][p.snapshot_slots[number] >= 0]
            if ((counts < 1) | (counts > pool.length)).any():
                raise ValueError(
                    f"snapshot_counts must be from 1 to the sequence's {pool.length}, got {counts.tolist()}"
                )
            if len(set(kept := [slot for slot in written[-1] if slot >= 0])) < len(kept):
                raise ValueError(f"snapshot_slots must differ from each other and from slots, got {kept}")
    check_writers(" and ".join(names), read, written)


class Pool:
    """Some of a step's sequences, as the eager back ends take them. They have one length, and store at the same tokens.

    `stores` has the counts of tokens after which states are stored, rising to the length, each with its slots.
    """

    def __init__(self, p: Any, numbers: slice, rows: slice, start: int, length: int) -> None:
        self.state, self.rows, self.start, self.length = p.state, rows, start, length
        own = torch.arange(numbers.start, numbers.stop, device=p.state.device) if p.slots is None else p.slots[numbers]
        self.live = self._valid(own) & (length > 0)
        self.first = own if p.initial_slots is None else p.initial_slots[numbers]
        self.stores: list[tuple[int, Tensor]] = [(length, own)] if length else []
        if p.token_slots is not None:
            self.stores = list(enumerate(p.token_slots[self.tokens(0, length)].T, 1))
        elif p.snapshot_counts is not None:
            snapshots = zip(p.snapshot_counts[numbers.start].tolist(), p.snapshot_slots[numbers].T)
            self.stores[:0] = sorted((x for x in snapshots if 0 < x[0] <= length), key=lambda x: x[0])

    @classmethod
    def each_alone(cls, p: Any) -> Iterator["Pool"]:
        batch, total = p[0].shape[:2]
        if p.cu_seqlens is None:
            return (cls(p, row, row, 0, total) for row in sequences.rows(batch, alone=True))
        spans = enumerate(pairwise(p.cu_seqlens.clamp(0, total).tolist()))
        return (cls(p, slice(i, i + 1), slice(0, 1), start, max(end - start, 0)) for i, (start, end) in spans)

    @classmethod
    def each(cls, p: Any) -> Iterator["Pool"]:
        if p.cu_seqlens is not None or p.snapshot_counts is not None:
            return cls.each_alone(p)
        rows = slice(0, p[0].shape[0])
        return iter([cls(p, rows, rows, 0, p[0].shape[1])])

    def tokens(self, first: int, end: int) -> tuple[slice, slice]:
        """A [batch, time] index."""
        return self.rows, slice(self.start + first, self.start + end)

    def read(self) -> Tensor:
        states, chosen = (
            self.state.new_zeros(len(self.live), *self.state.shape[1:]),
            self.live & self._valid(self.first),
        )
        states[chosen] = self.state[self.first[chosen]]
        return states

    def write(self, slots: Tensor, states: Tensor) -> None:
        chosen = self.live & self._valid(slots)
        self.state[slots[chosen]] = states[chosen].to(self.state.dtype)

    def clear_padding(self, out: Tensor) -> None:
        out[self.tokens(0, self.length)][~self.live] = 0

    def _valid(self, slots: Tensor) -> Tensor:
        return (slots >= 0) & (slots < self.state.shape[0])
