"""The states [slots, heads, K, V] that callers give and get, as transposed tiles [values, K]. They have any strides."""

import triton
import triton.language as tl

from seqmix.runtime.triton.slots import snapshot_at


@triton.jit
def _tile_at(
    states: tl.tensor, strides: tl.tuple, slot: tl.tensor, head: tl.tensor, values: tl.tensor, cfg: tl.constexpr
) -> tl.tuple:
    keys = tl.arange(0, cfg.keys)[None, :]
    within = keys.to(tl.int64) * strides[2] + values[:, None].to(tl.int64) * strides[3]
    inside = (keys < cfg.key_size) & (values[:, None] < cfg.value_size)
    return states + slot * strides[0] + head.to(tl.int64) * strides[1] + within, tl.where(slot >= 0, inside, False)


@triton.jit
def load_state(
    states: tl.tensor, strides: tl.tuple, slot: tl.tensor, head: tl.tensor, values: tl.tensor, cfg: tl.constexpr
) -> tl.tensor:
    """Zeros if there are no states, or the slot is below 0."""
    if states is None:
        state = tl.zeros([cfg.value_block, cfg.keys], tl.float32)
    else:
        at, mask = _tile_at(states, strides, slot, head, values, cfg)
        state = tl.load(at, mask, other=0.0).to(tl.float32)
    return state


@triton.jit
def store_state(
    states: tl.tensor, strides: tl.tuple, slot: tl.tensor, head: tl.tensor, values: tl.tensor, state: tl.tensor,
    cfg: tl.constexpr,
) -> None:  # fmt: skip
    """Unless there are no states, or the slot is below 0."""
    if states is not None:
        at, mask = _tile_at(states, strides, slot, head, values, cfg)
        tl.store(at, state, mask)


@triton.jit
def store_snapshots(
    states: tl.tensor, strides: tl.tuple, snapshots: tl.tuple, owner: tl.tuple, chunk: tl.tensor, head: tl.tensor,
    values: tl.tensor, state: tl.tensor, cfg: tl.constexpr,
) -> None:  # fmt: skip
    """The state that enters a chunk goes to each snapshot that is taken in it. `decoding.finish_prefill` adds the rest.

    `owner` is (sequence, its slot, its length, the pool's size).
    """
    sequence, own, length, pool_size = owner
    if snapshots[0] is not None:
        for number in range(snapshots[2]):
            count, slot = snapshot_at(snapshots, sequence, number, own, length, pool_size)
            if count // cfg.chunk == chunk:
                store_state(states, strides, slot, head, values, state, cfg)
