"""Slots on the device, as `seqmix.runtime.slots` describes them.

A `pool` is the tuple (slots, initial_slots, pool_size), and `snapshots` is (snapshot_counts, snapshot_slots, how many
each sequence has). Outside a step, all of these are None, and each sequence has a state of its own number.
"""

import torch
import triton
import triton.language as tl

from seqmix.runtime import sequences
from seqmix.runtime.plans.plan import Arguments, Plan
from seqmix.runtime.slots import PoolStep, needs_checking
from seqmix.runtime.triton.sequences import span

# In place of a sequence's own slot. Neither kind stores anything. Padding gives zeros, and a refused sequence NaN.
PADDING, REFUSED = tl.constexpr(-1), tl.constexpr(-2)
_BLOCK, _COMPARED = tl.constexpr(1024), tl.constexpr(256)  # slots at a time


def pool_arguments(plan: Plan, p: PoolStep | None) -> Arguments:
    if p is None:
        return dict.fromkeys(("slots", "initial_slots", "pool_size"))
    return {
        "slots": plan.dense(p.pool.slots),
        "initial_slots": plan.dense(p.pool.initial_slots),
        "pool_size": p.pool.state.shape[0],
    }


def snapshot_arguments(plan: Plan, p: PoolStep | None) -> Arguments:
    counts, slots = (
        (None, None) if p is None else (plan.dense(p.pool.snapshot_counts), plan.dense(p.pool.snapshot_slots))
    )
    return {
        "snapshot_counts": counts,
        "snapshot_slots": slots,
        "snapshots": None if counts is None else counts.shape[1],
    }


@triton.jit
def slot_at(slots: tl.tensor, index: tl.tensor, pool_size: tl.tensor) -> tl.tensor:
    slot = index if slots is None else tl.load(slots + index).to(tl.int64)
    return tl.where((slot >= 0) & (slot < pool_size), slot, -1)


@triton.jit
def own_slots(pool: tl.tuple, sequence: tl.tensor, length: tl.tensor) -> tl.tuple:
    """Where a sequence's first state is, or below 0 for zeros. Then its own slot, PADDING or REFUSED."""
    slots, initial_slots, pool_size = pool
    own = sequence.to(tl.int64) if slots is None else tl.load(slots + sequence).to(tl.int64)
    first = own if initial_slots is None else tl.load(initial_slots + sequence).to(tl.int64)
    if pool_size is not None:
        in_pool = (own < pool_size) & (first < pool_size)
        own = tl.where((own < 0) | (length <= 0), PADDING, tl.where(in_pool, own, REFUSED))
        first = tl.where(own >= 0, first, PADDING)
    return first, own


def own_check_arguments(p: PoolStep) -> Arguments:
    """For a decoding kernel, which passes this to `unless_shared`. None if an earlier launch has checked the slots."""
    return {"padding_slot": None if needs_checking(p) else p.pool.padding_slot}


@triton.jit
def unless_shared(
    pool: tl.tuple, sequences: tl.tensor, first: tl.tensor, own: tl.tensor, padding: tl.tensor
) -> tl.tuple:
    """`first` and `own`. The latter is REFUSED if this sequence writes a slot that another uses, or reads one that
    another writes. Both are PADDING in place of the slot `padding`.

    It serves a dense batch that `check_slots` has not seen, and spares a decoding step that launch.
    """
    slots, initial_slots, _ = pool
    own = tl.where(own == padding, PADDING, own)
    first = tl.where((first == padding) | (own < 0), PADDING, first)
    if slots is not None or initial_slots is not None:
        users = tl.zeros([_COMPARED], tl.int32)
        for start in range(0, sequences, _COMPARED):
            other = start + tl.arange(0, _COMPARED)
            written = tl.where(other < sequences, other, -1)
            if slots is not None:
                written = tl.load(slots + other, other < sequences, other=-1)
            clashes = written == own.to(written.dtype)
            if initial_slots is not None:
                read = tl.load(initial_slots + other, other < sequences, other=-1)
                clashes |= (
                    (written >= 0)
                    & (written != padding)
                    & ((written == first.to(written.dtype)) | (read == own.to(read.dtype)))
                )
            users += clashes.to(tl.int32)
        own = tl.where((own >= 0) & (tl.sum(users) > 1), REFUSED, own)  # it always meets itself
    return first, own


@triton.jit
def output_for(own: tl.tensor, y: tl.tensor) -> tl.tensor:
    """`y`, or what a sequence with no slot gives in its place."""
    return tl.where(own >= 0, y, tl.where(own == PADDING, 0.0, float("nan")))


@triton.jit
def store_slot(
    token_slots: tl.tensor, own: tl.tensor, position: tl.tensor, is_last: tl.tensor, pool_size: tl.tensor
) -> tl.tensor:
    """Where the state goes after the token at `position` in [batch, time]."""
    if token_slots is None:
        target = tl.where(is_last, own, -1)
    else:
        target = tl.where(own >= 0, slot_at(token_slots, position, pool_size), -1)
    return target


@triton.jit
def snapshot_at(
    snapshots: tl.tuple, sequence: tl.tensor, number: tl.tensor, own: tl.tensor, length: tl.tensor, pool_size: tl.tensor
) -> tl.tuple:
    """The count and the slot of one of a sequence's snapshots. The slot is -1 if none is to be taken.

    The count is 0 then, and also if it lies outside the sequence. Such a snapshot's slot must be filled with NaN.
    """
    counts, slots, each = snapshots
    index = sequence.to(tl.int64) * each + number
    count, slot = tl.load(counts + index), slot_at(slots, index, pool_size)
    taken = (own >= 0) & (slot >= 0)
    return tl.where(taken & (count > 0) & (count <= length), count, 0).to(tl.int32), tl.where(taken, slot, -1)


def slot_check_arguments(plan: Plan, p: PoolStep) -> Arguments:
    """What `check_slots` needs of the step `p`."""
    (batch, length), snapshots = p.lead.shape[:2], snapshot_arguments(plan, p)
    count = sequences.count(batch, p.cu_seqlens)
    return pool_arguments(plan, p) | {
        "token_slots": plan.dense(p.pool.token_slots),
        "snapshot_slots": snapshots["snapshot_slots"],
        "snapshots": snapshots["snapshots"],
        "count": count + 1,
        "total": length,
        "tokens": batch * length,
        "owners": plan.new("owners", (p.pool.state.shape[0],), torch.int32),
        "checked_slots": plan.new("checked_slots", (count,), torch.int32),
    }


@triton.jit
def _visit(
    phase: tl.constexpr, tables: tl.tuple, sequence: tl.tensor, number: tl.tensor, slot: tl.tensor, used: tl.tensor,
    writes: tl.constexpr,
) -> None:  # fmt: skip
    """One of the phases of `check_slots`, for uses of slots. Writes with different `number`s must not share a slot."""
    owners, checked, pool_size, numbers = tables
    inside, claim = used & (slot >= 0) & (slot < pool_size), sequence * numbers + number
    if phase == 0 and not writes:
        tl.store(owners + slot, -1, inside)
    if phase == 1 and writes:
        tl.store(owners + slot, claim, inside)
    if phase == 2:
        owner = tl.load(owners + slot, inside, other=-1)
        shared = (owner >= 0) & (owner != claim if writes else owner // numbers != sequence)
        tl.store(checked + sequence, pool_size, shared | (used & (slot >= pool_size)))
        tl.store(checked + owner // numbers, pool_size, shared)


@triton.jit
def _own_if_live(layout: tl.tuple, slots: tl.tensor, sequence: tl.tensor, inside: tl.tensor) -> tl.tensor:
    sequence = tl.where(inside, sequence, 0)
    own = sequence if slots is None else tl.load(slots + sequence)
    return tl.where(inside & (span(layout, sequence)[2] > 0), own, -1)


@triton.jit
def check_slots(
    layout: tl.tuple, tokens: tl.tensor, places: tl.tuple, pool_size: tl.tensor, owners: tl.tensor, checked: tl.tensor
) -> None:
    """By one program: copy each sequence's own slot to `checked`, or one past the pool if the sequence is refused.

    Phase 0 clears the entries of `owners` that will be read, in phase 1 each write claims its slot, and in phase 2 each
    use looks whether it meets another's claim.
    """
    slots, initial_slots, token_slots, snapshot_slots, snapshots = places
    tables = owners, checked, pool_size, 1 if snapshot_slots is None else 1 + snapshots
    for phase in tl.static_range(3):
        for first in range(0, layout[1], _BLOCK):
            sequence = first + tl.arange(0, _BLOCK)
            own = _own_if_live(layout, slots, sequence, sequence < layout[1])
            if phase == 0:
                tl.store(checked + sequence, tl.minimum(tl.maximum(own, -1), pool_size), sequence < layout[1])
            read = own if initial_slots is None else tl.load(initial_slots + sequence, own >= 0, other=-1)
            _visit(phase, tables, sequence, 0, read, own >= 0, False)
            if token_slots is None:
                _visit(phase, tables, sequence, 0, own, own >= 0, True)
            if snapshot_slots is not None:
                for number in range(snapshots):
                    slot = tl.load(snapshot_slots + sequence * snapshots + number, own >= 0, other=-1)
                    _visit(phase, tables, sequence, 1 + number, slot, own >= 0, True)
        if token_slots is not None and phase > 0:
            for first in range(0, tl.where(layout[1] > 0, tokens, 0), _BLOCK):
                token = first + tl.arange(0, _BLOCK)
                owner, inside = _sequence_of(layout, token, tokens)
                live = _own_if_live(layout, slots, owner, inside) >= 0
                _visit(phase, tables, owner, 0, tl.load(token_slots + token, live, other=-1), live, True)
        tl.debug_barrier()


@triton.jit
def _sequence_of(layout: tl.tuple, token: tl.tensor, tokens: tl.tensor) -> tl.tuple:
    """For positions in [batch, time]: their sequences, and which of them lie in one."""
    cu_seqlens, sequences, total = layout
    if cu_seqlens is None:
        sequence, inside = token // total, token < tokens
    else:
        sequence, candidates = tl.zeros_like(token), sequences
        while candidates > 1:
            candidates = (candidates + 1) // 2
            probe = tl.minimum(sequence + candidates, sequences - 1)
            sequence = tl.where(tl.load(cu_seqlens + probe) <= token, probe, sequence)
        inside = (token >= tl.load(cu_seqlens)) & (token < tl.load(cu_seqlens + sequences))
    return sequence, inside
