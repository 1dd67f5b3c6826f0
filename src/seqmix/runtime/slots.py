"""Pools of recurrent states, addressed by slot. docs/decoding.md says what each field of a `StatePool` means.

A sequence is padding if it has no tokens, or if its slot is below 0: it gives zeros and stores nothing. A slot past the
pool raises on the CPU, and so does one that a sequence writes and another uses. On a GPU each such sequence is
*refused*: it gives NaN and stores nothing. A snapshot whose count lies outside its sequence is NaN there.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from seqmix.runtime import checks, sequences
from seqmix.runtime.protocols import Step

# A step with more tokens than this beyond one for each sequence takes a prefill's kernels.
_MOST_STEPPED = 24
# Up to so many sequences, each program of a decoding kernel compares its slots with all others by itself.
_MOST_COMPARED = 1024


@dataclass(kw_only=True, eq=False)
class StatePool:
    """The states of a step, and the slots in which each sequence reads and writes them."""

    state: Tensor  # [slots, ...], with any strides
    slots: Tensor | None
    token_slots: Tensor | None
    initial_slots: Tensor | None
    snapshot_counts: Tensor | None
    snapshot_slots: Tensor | None

    def check(self, x: Tensor, cu_seqlens: Tensor | None) -> None:
        """Check all but the shape of a slot. `x` is [batch, time, ...]."""
        state = self.state
        checks.check_writable("state", state)
        if cu_seqlens is not None:
            checks.check_cu_seqlens("cu_seqlens", cu_seqlens, x.device, x.shape[0])
        count = sequences.count(x.shape[0], cu_seqlens)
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


@dataclass(kw_only=True, eq=False)
class PoolStep(Step):
    """What every step on a pool of states has. Its `lead` is [batch, time, ...]."""

    pool: StatePool
    cu_seqlens: Tensor | None
    out: Tensor | None
    backend: str

    @property
    def written(self) -> list[Tensor]:
        return [self.pool.state]

    @property
    def packings(self) -> list[sequences.Packing]:
        return sequences.packings(self.cu_seqlens, self.lead.shape[1], {"out": 1})

    @property
    def has_separate_rows(self) -> bool:
        """A pool can be sharded with the batch only if each row has the slot of its own number."""
        named = self.pool.slots, self.pool.token_slots, self.pool.initial_slots, self.pool.snapshot_slots
        return all([x is None for x in (*named, self.cu_seqlens)]) and self.pool.state.shape[0] == self.lead.shape[0]  # noqa: C419

    def check_values(self) -> None:
        if self.lead.is_cpu:
            sequences.check_packings(self)
            _check_slots(self)


def is_prefill(p: PoolStep) -> bool:
    """Whether a step may hold a sequence so long that kernels which take many tokens at a time serve it better."""
    length = p.lead.shape[1]
    longest = length if p.cu_seqlens is None else length - sequences.count(1, p.cu_seqlens) + 1
    return p.pool.token_slots is None and (p.pool.snapshot_counts is not None or longest > _MOST_STEPPED)


def needs_checking(p: PoolStep) -> bool:
    """Whether a launch must check a step's slots before its kernels run."""
    if p.pool.token_slots is not None or p.pool.snapshot_slots is not None:
        return True
    if p.pool.slots is None and p.pool.initial_slots is None:
        return False
    takes_chunks = is_prefill(p) or p.backend == "hopper"
    return p.cu_seqlens is not None or takes_chunks or p.lead.shape[0] > _MOST_COMPARED


def check_range(name: str, indices: Tensor, size: int) -> None:
    if indices.numel() and indices.max() >= size:
        raise ValueError(f"{name} must be below the pool's size, {size}, got {indices.max().item()}")


def _shared_slots(read: list[int], written: list[list[int]]) -> Iterator[tuple[int, int, int]]:
    """(slot, a sequence that writes it, another that reads or writes it)."""
    writers: dict[int, int] = {}
    uses = [(i, slot, True) for i, row in enumerate(written) for slot in row]
    for sequence, slot, writes in uses + [(i, slot, False) for i, slot in enumerate(read)]:
        if slot >= 0 and (writers.setdefault if writes else writers.get)(slot, sequence) != sequence:
            yield slot, writers[slot], sequence


def check_writers(name: str, read: list[int], written: list[list[int]]) -> None:
    for slot, writer, other in _shared_slots(read, written):
        got = f"slot {slot} for sequences {writer} and {other}"
        raise ValueError(f"{name} must give each sequence slots of its own to write, got {got}")


class _Uses:
    """The slots that each sequence of a step reads and writes, on the host. The boundaries must be canonical."""

    def __init__(self, p: PoolStep) -> None:
        batch, length = p.lead.shape[:2]
        bounds = [i * length for i in range(batch + 1)] if p.cu_seqlens is None else p.cu_seqlens.tolist()
        self.lengths = [end - start for start, end in pairwise(bounds)]
        self.own = list(range(len(self.lengths))) if p.pool.slots is None else p.pool.slots.tolist()
        self.live = [slot >= 0 and n > 0 for slot, n in zip(self.own, self.lengths)]
        read = self.own if p.pool.initial_slots is None else p.pool.initial_slots.tolist()
        written = [[slot] for slot in self.own]
        if p.pool.token_slots is not None:
            by_token = p.pool.token_slots.flatten().tolist()
            written = [sorted(set(by_token[start:end])) for start, end in pairwise(bounds)]
        elif p.pool.snapshot_slots is not None:
            written = [own + more for own, more in zip(written, p.pool.snapshot_slots.tolist())]
        self.read = [slot if live else -1 for slot, live in zip(read, self.live)]
        self.written = [[slot for slot in row if slot >= 0 and live] for row, live in zip(written, self.live)]

    def refused(self, pool_size: int) -> list[bool]:
        sharing = {sequence for _, *pair in _shared_slots(self.read, self.written) for sequence in pair}
        return [
            live and (i in sharing or max(own, read, *written) >= pool_size or len(set(written)) < len(written))
            for i, (live, own, read, written) in enumerate(zip(self.live, self.own, self.read, self.written))
        ]


def _check_slots(p: PoolStep) -> None:
    names = [name for name, x in vars(p.pool).items() if name.endswith("slots") and x is not None]
    if not names:
        return
    for name in names:
        check_range(name, getattr(p.pool, name), p.pool.state.shape[0])
    uses = _Uses(sequences.with_canonical_boundaries(p)[0])
    for number, (live, length, written) in enumerate(zip(uses.live, uses.lengths, uses.written)):
        if p.pool.snapshot_counts is not None and p.pool.snapshot_slots is not None and live:
            counts = p.pool.snapshot_counts[number][p.pool.snapshot_slots[number] >= 0]
            if ((counts < 1) | (counts > length)).any():
                raise ValueError(f"snapshot_counts must be from 1 to the sequence's {length}, got {counts.tolist()}")
            if len(set(written)) < len(written):
                raise ValueError(f"snapshot_slots must differ from each other and from slots, got {written}")
    check_writers(" and ".join(names), uses.read, uses.written)


class EagerBatch:
    """Some of a step's sequences, as the eager back ends take them. They have one length, and store at the same tokens.

    `stores` has the counts of tokens after which states are stored, rising to the length, each with its slots.
    """

    def __init__(self, p: PoolStep, numbers: slice, rows: slice, start: int, length: int, refused: list[bool]) -> None:
        self.state, self.rows, self.start, self.length = p.pool.state, rows, start, length
        own = (
            torch.arange(numbers.start, numbers.stop, device=p.pool.state.device)
            if p.pool.slots is None
            else p.pool.slots[numbers]
        )
        self.refused = own.new_tensor(refused[numbers], dtype=torch.bool)
        self.live = (own >= 0) & ~self.refused & (length > 0)
        self.first = own if p.pool.initial_slots is None else p.pool.initial_slots[numbers]
        self.stores: list[tuple[int, Tensor]] = [(length, own)] if length else []
        self._bad_snapshots: list[Tensor] = []
        if p.pool.token_slots is not None:
            self.stores = list(enumerate(p.pool.token_slots[self.tokens(0, length)].T, 1))
        elif p.pool.snapshot_counts is not None and p.pool.snapshot_slots is not None:
            snapshots = list(zip(p.pool.snapshot_counts[numbers.start].tolist(), p.pool.snapshot_slots[numbers].T))
            self.stores[:0] = sorted((x for x in snapshots if 0 < x[0] <= length), key=lambda x: x[0])
            self._bad_snapshots = [slots for count, slots in snapshots if not 0 < count <= length]

    @classmethod
    def each(cls, p: PoolStep) -> Iterator["EagerBatch"]:
        (batch, total), refused = p.lead.shape[:2], _Uses(p).refused(p.pool.state.shape[0])
        if p.cu_seqlens is None:
            groups = sequences.rows(batch, alone=p.pool.snapshot_counts is not None)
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
        for slots in self._bad_snapshots:
            self.state[slots[self.live & (slots >= 0)]] = torch.nan
