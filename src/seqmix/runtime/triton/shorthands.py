"""`seqmix.runtime.slots.spelled_out` on the device, as a part of the launch that checks a step's indices."""

from typing import NamedTuple, TypeVar

import torch
import triton
import triton.language as tl

from seqmix.runtime import fields, sequences
from seqmix.runtime.plans.plan import Plan
from seqmix.runtime.slots import PoolStep
from seqmix.runtime.triton.sequences import span

S = TypeVar("S", bound=PoolStep)
_BLOCK = tl.constexpr(1024)  # slots at a time


class Shorthands(NamedTuple):
    """A pool's slots as they were given. All are None if there are no shorthands."""

    padding_slot: tl.tensor = None
    slots: tl.tensor = None
    strides: tl.tuple = None
    initial_slots: tl.tensor = None
    token_slots: tl.tensor = None
    snapshot_slots: tl.tensor = None
    accepted: tl.tensor = None  # these two only with a table
    width: tl.tensor = None


def without_shorthands(plan: Plan, p: S) -> tuple[S, Shorthands]:
    """The step with new buffers for its slots, and what `spell_out` fills them from."""
    pool = p.pool
    if not (pool.has_table or pool.has_booleans or pool.padding_slot >= 0):
        return p, Shorthands()
    count = sequences.count(p.lead.shape[0], p.cu_seqlens)
    shapes = {"slots": (count,)}
    if pool.has_table or pool.initial_slots is not None:  # without them, a step may have a faster path
        shapes["initial_slots"] = (count,)
    if pool.has_table or pool.token_slots is not None:
        shapes["token_slots"] = p.lead.shape[:2]  # type: ignore[assignment]
    if pool.snapshot_slots is not None:
        shapes["snapshot_slots"] = pool.snapshot_slots.shape  # type: ignore[assignment]
    given = Shorthands(
        padding_slot=pool.padding_slot, slots=pool.slots, strides=None if pool.slots is None else pool.slots.stride(),
        **{name: plan.dense(getattr(pool, name)) for name in ("initial_slots", "token_slots", "snapshot_slots")},
    )  # fmt: skip
    if pool.has_table:
        given, p = (
            given._replace(accepted=plan.dense(pool.accepted), width=p.most_drafted),
            fields.replace(p, accepted=None),
        )
    buffers = {name: plan.new(name, shape, torch.int64) for name, shape in shapes.items()}
    return fields.replace(p, **buffers, padding_slot=-1), given


@triton.jit
def _slot(given: Shorthands, at: tl.tensor, inside: tl.tensor) -> tl.tensor:
    slot = tl.load(at, inside, other=-1).to(tl.int64)
    return tl.where(slot == given.padding_slot, -1, slot)


@triton.jit
def _copy(given: Shorthands, source: tl.tensor, target: tl.tensor, size: tl.tensor) -> None:
    for first in range(0, size, _BLOCK):
        i = first + tl.arange(0, _BLOCK)
        tl.store(target + i, _slot(given, source + i, i < size), i < size)


@triton.jit
def spell_out(given: Shorthands, layout: tl.tuple, tokens: tl.tensor, places: tl.tuple, pool_size: tl.tensor) -> None:
    """By one program. `places` are as `check_slots` takes them."""
    slots, initial_slots, token_slots, snapshot_slots, snapshots = places
    if given.token_slots is not None:
        _copy(given, given.token_slots, token_slots, tokens)
    if given.snapshot_slots is not None:
        _copy(given, given.snapshot_slots, snapshot_slots, layout[1] * snapshots)
    for first in range(0, layout[1], _BLOCK):
        sequence = (first + tl.arange(0, _BLOCK)).to(tl.int64)
        inside = sequence < layout[1]
        if given.slots is None:
            own = tl.where(sequence == given.padding_slot, -1, sequence)
        else:
            row = given.slots + sequence * given.strides[0]
            own = _slot(given, row, inside)
        read = own
        if given.accepted is not None:
            batch, start, length = span(layout, tl.where(inside, sequence, 0))
            accepted = tl.load(given.accepted + sequence, inside, other=1)
            fits = (accepted > 0) & (accepted <= given.width) & (length <= given.width)
            read = _slot(given, row + (accepted - 1) * given.strides[1], inside & fits)
            for token in range(given.width):
                slot = _slot(given, row + token * given.strides[1], inside)
                tl.store(token_slots + batch * layout[2] + start + token, slot, inside & (token < length))
            # Tokens past the table must not claim slots that were never written.
            for token in range(given.width, tl.max(tl.where(inside, length, 0))):
                tl.store(token_slots + batch * layout[2] + start + token, -1, inside & (token < length))
            own = tl.where(fits | (own < 0), own, pool_size)
        if given.initial_slots is not None:
            if given.initial_slots.dtype.element_ty.primitive_bitwidth < 32:
                read = tl.where(tl.load(given.initial_slots + sequence, inside, other=0) != 0, read, -1)
            else:
                read = _slot(given, given.initial_slots + sequence, inside)
        tl.store(slots + sequence, own, inside)
        if initial_slots is not None:
            tl.store(initial_slots + sequence, read, inside)
    tl.debug_barrier()
