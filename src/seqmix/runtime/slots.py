"""Pools of recurrent states, addressed by slot. docs/decoding.md says what each field of a `StatePool` means.

A sequence is padding if it has no tokens, or if its slot is below 0: it gives zeros and stores nothing. A slot past the
pool raises on the CPU, and so does one that a sequence writes and another uses. On a GPU each such sequence is
*refused*: it gives NaN and stores nothing. A snapshot whose count lies outside its sequence is NaN there.

A table of drafts, booleans for first states and a padding slot are shorthands. `spelled_out` replaces them in PyTorch,
and the launch that checks a step's indices does on a GPU.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import TypeVar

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
    accepted: Tensor | None = None
    padding_slot: int = -1

    @property
    def has_table(self) -> bool:
        return self.slots is not None and self.slots.dim() == 2

    @property
    def has_booleans(self) -> bool:
        return self.initial_slots is not None and self.initial_slots.dtype == torch.bool

    def check(self, x: Tensor, cu_seqlens: Tensor | None, keeps_drafts: bool = False) -> None:
        """Check all but the shape of a slot. `x` is [batch, time, ...]. One that `keeps_drafts` needs no table."""
        state = self.state
        checks.check_writable("state", state)
        if cu_seqlens is not None:
            checks.check_cu_seqlens("cu_seqlens", cu_seqlens, x.device, x.shape[0])
        count = sequences.count(x.shape[0], cu_seqlens)
        if self.accepted is None:
            checks.check_integers("slots", self.slots, x.device, "[sequences]", (count,))
        else:
            self._check_drafts(x.device, count, keeps_drafts)
        if self.initial_slots is not None:
            is_mask = isinstance(self.initial_slots, Tensor) and self.has_booleans
            check = checks.check_booleans if is_mask else checks.check_integers
            check("initial_slots", self.initial_slots, x.device, "[sequences]", (count,))
        if type(self.padding_slot) is not int or self.padding_slot != -1:
            self.padding_slot = checks.checked_integer("padding_slot", self.padding_slot, -1, None)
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

    def _check_drafts(self, device: torch.device, count: int, keeps_drafts: bool) -> None:
        checks.check_integers("accepted", self.accepted, device, "[sequences]", (count,))
        if self.token_slots is not None or self.snapshot_slots is not None:
            raise ValueError("accepted cannot go with token_slots or snapshots, got both")
        if isinstance(self.slots, Tensor) and self.has_table:
            checks.check_integers(
                "slots", self.slots, device, "[sequences, 1 + drafts]", (count, max(self.slots.shape[1], 1))
            )
        elif keeps_drafts:
            checks.check_integers("slots", self.slots, device, "[sequences]", (count,))
        else:
            raise ValueError("accepted needs a table [sequences, 1 + drafts] in slots, got no such table")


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
    def checks_own_slots(self) -> bool:
        """Whether its kernels need no launch before them to check the slots."""
        return False

    @property
    def most_drafted(self) -> int:
        """With `accepted`, the most tokens that a sequence may have."""
        return 1 if self.pool.slots is None else self.pool.slots.shape[-1]

    @property
    def packings(self) -> list[sequences.Packing]:
        return sequences.packings(self.cu_seqlens, self.lead.shape[1], {"out": 1})

    @property
    def has_separate_rows(self) -> bool:
        """A pool can be sharded with the batch only if each row has the slot of its own number."""
        named = self.pool.slots, self.pool.token_slots, self.pool.initial_slots, self.pool.snapshot_slots
        is_plain = all([x is None for x in (*named, self.cu_seqlens)])  # noqa: C419
        return is_plain and self.pool.padding_slot < 0 and self.pool.state.shape[0] == self.lead.shape[0]

    def check_values(self) -> None:
        if self.lead.is_cpu:
            sequences.check_packings(self)
            _check_slots(self)


S = TypeVar("S", bound=PoolStep)


def is_prefill(p: PoolStep) -> bool:
    """Whether a step may hold a sequence so long that kernels which take many tokens at a time serve it better."""
    length = p.lead.shape[1]
    longest = length if p.cu_seqlens is None else length - sequences.count(1, p.cu_seqlens) + 1
    is_drafted = p.pool.token_slots is not None or p.pool.accepted is not None
    return not is_drafted and (p.pool.snapshot_counts is not None or longest > _MOST_STEPPED)


def needs_checking(p: PoolStep) -> bool:
    """Whether a launch must check a step's slots before its kernels run."""
    if p.checks_own_slots:
        return False
    if p.pool.token_slots is not None or p.pool.snapshot_slots is not None or p.pool.has_table or p.pool.has_booleans:
        return True
    if p.pool.slots is None and p.pool.initial_slots is None and p.pool.padding_slot < 0:
        return False
    takes_chunks = is_prefill(p) or p.backend == "hopper" or p.exact
    return p.cu_seqlens is not None or takes_chunks or p.lead.shape[0] > _MOST_COMPARED


def bounds_of(p: PoolStep) -> list[int]:
    """Of the sequences along [batch, time], on the host. The boundaries must be canonical."""
    batch, length = p.lead.shape[:2]
    return [i * length for i in range(batch + 1)] if p.cu_seqlens is None else p.cu_seqlens.tolist()


def spelled_out(p: S) -> S:
    """The step without shorthands. A sequence whose drafts do not fit gets a slot past the pool."""
    pool, padding, bounds = p.pool, p.pool.padding_slot, bounds_of(p)
    if padding < 0 and pool.accepted is None and not pool.has_booleans:
        return p
    given = {name: x for name, x in vars(pool).items() if name.endswith("slots") and x is not None}
    given.setdefault("slots", torch.arange(len(bounds) - 1, device=p.lead.device))
    found = {name: x if x.dtype == torch.bool else x.masked_fill(x == padding, -1) for name, x in given.items()}
    own = read = found["slots"]
    if pool.accepted is not None:
        fits = (pool.accepted > 0) & (torch.maximum(pool.accepted, own.new_tensor(bounds).diff()) <= p.most_drafted)
        if pool.has_table:
            table, own = own, own[:, 0]
            read = table.gather(1, torch.where(fits, pool.accepted - 1, 0).long()[:, None])[:, 0]
            found["token_slots"] = table.new_full(p.lead.shape[:2], -1)
            for row, (start, end) in zip(table, pairwise(bounds)):
                found["token_slots"].view(-1)[start:end][: len(row)] = row[: end - start]
        found["slots"] = torch.where(fits | (own < 0), own, pool.state.shape[0])
    first = found.get("initial_slots", read)
    found["initial_slots"] = torch.where(first, read, -1) if pool.has_booleans else first
    return replace(p, pool=replace(pool, **found, padding_slot=-1, accepted=None if pool.has_table else pool.accepted))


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


class Uses:
    """The slots that each sequence of a step reads and writes, on the host. The boundaries must be canonical."""

    def __init__(self, p: PoolStep) -> None:
        bounds = bounds_of(p)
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
    if not names and p.pool.accepted is None:
        return
    for name in names:
        if name != "initial_slots" or not p.pool.has_booleans:
            check_range(name, getattr(p.pool, name), p.pool.state.shape[0])
    accepted, most = p.pool.accepted, p.most_drafted
    uses = Uses(p := spelled_out(sequences.with_canonical_boundaries(p)[0]))
    for own, length, count in zip(uses.own, uses.lengths, [] if accepted is None else accepted.tolist()):
        if own >= p.pool.state.shape[0]:
            got = f"{count} for a sequence of {length}"
            raise ValueError(f"accepted must be from 1 to {most}, for at most as many tokens, got {got}")
    for number, (live, length, written) in enumerate(zip(uses.live, uses.lengths, uses.written)):
        if p.pool.snapshot_counts is not None and p.pool.snapshot_slots is not None and live:
            counts = p.pool.snapshot_counts[number][p.pool.snapshot_slots[number] >= 0]
            if ((counts < 1) | (counts > length)).any():
                raise ValueError(f"snapshot_counts must be from 1 to the sequence's {length}, got {counts.tolist()}")
            if len(set(written)) < len(written):
                raise ValueError(f"snapshot_slots must differ from each other and from slots, got {written}")
    check_writers(" and ".join(names), uses.read, uses.written)
