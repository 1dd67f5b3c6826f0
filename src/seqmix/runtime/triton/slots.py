"""Slots on the device, as `seqmix.runtime.slots` describes them. -1 is padding, or any slot out of range."""

import triton
import triton.language as tl


@triton.jit
def slot_at(slots: tl.tensor, index: tl.tensor, pool_size: tl.tensor) -> tl.tensor:
    slot = index if slots is None else tl.load(slots + index).to(tl.int64)
    return tl.where((slot >= 0) & (slot < pool_size), slot, -1)


@triton.jit
def store_slot(
    token_slots: tl.tensor, slot: tl.tensor, batch: tl.tensor, token: tl.tensor, length: tl.tensor, pool_size: tl.tensor
) -> tl.tensor:
    """Where the state after a token goes, for a sequence whose own slot is `slot`."""
    if token_slots is None:
        target = tl.where(token == length - 1, slot, -1)
    else:
        target = tl.where(slot >= 0, slot_at(token_slots, batch * length + token, pool_size), -1)
    return target
