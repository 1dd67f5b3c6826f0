"""Slots on the device, as `seqmix.runtime.slots` describes them. -1 is padding, or any slot out of range.

A `pool` is the tuple (slots, initial_slots, pool_size), and `snapshots` is (snapshot_counts, snapshot_slots, how many
each sequence has). Outside a step, all of these are None, and each sequence has a state of its own number.
"""

from typing import Any

import triton
import triton.language as tl

from seqmix.runtime.plans.plan import Plan


def pool_arguments(plan: Plan, p: Any) -> dict[str, Any]:
    """`p` is a step, or None."""
    if p is None:
        return dict.fromkeys(("slots", "initial_slots", "pool_size"))
    return {"slots": plan.dense(p.slots), "initial_slots": plan.dense(p.initial_slots), "pool_size": p.state.shape[0]}


def snapshot_arguments(plan: Plan, p: Any) -> dict[str, Any]:
    """`p` is a step, or None."""
    counts, slots = (None, None) if p is None else (plan.dense(p.snapshot_counts), plan.dense(p.snapshot_slots))
    return {"snapshot_counts": counts, "snapshot_slots": slots, "snapshots": counts and counts.shape[1]}


@triton.jit
def slot_at(slots: tl.tensor, index: tl.tensor, pool_size: tl.tensor) -> tl.tensor:
    slot = index if slots is None else tl.load(slots + index).to(tl.int64)
    return tl.where((slot >= 0) & (slot < pool_size), slot, -1)


@triton.jit
def own_slots(pool: tl.tuple, sequence: tl.tensor, length: tl.tensor) -> tl.tuple:
    """Where a sequence's first state is, and its own slot."""
    slots, initial_slots, pool_size = pool
    own = sequence.to(tl.int64)
    if pool_size is not None:
        own = tl.where(length > 0, slot_at(slots, own, pool_size), -1)
    first = own
    if initial_slots is not None:
        first = tl.where(own >= 0, slot_at(initial_slots, sequence, pool_size), -1)
    return first, own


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
    """The count and the slot of one of a sequence's snapshots. They are 0 and -1 if it is not to be taken."""
    counts, slots, each = snapshots
    index = sequence.to(tl.int64) * each + number
    count, slot = tl.load(counts + index), slot_at(slots, index, pool_size)
    taken = (own >= 0) & (slot >= 0) & (count > 0) & (count <= length)
    return tl.where(taken, count, 0).to(tl.int32), tl.where(taken, slot, -1)
