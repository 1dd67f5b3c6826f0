"""The selective scan's kernels that write a pool. They go a token at a time, and read the caller's B and C."""

import triton
import triton.language as tl

from seqmix.ops.selective.triton import tiles
from seqmix.ops.selective.triton.tiles import CHUNK, Parameters, Work
from seqmix.runtime.triton.launch import kernel
from seqmix.runtime.triton.slots import output_for, own_slots, snapshot_at, store_slot, unless_shared


@triton.jit
def _projection(
    x: tl.tensor, strides: tl.tuple, w: Work, token: tl.tensor, size: tl.tensor, cfg: tl.constexpr
) -> tl.tensor:
    n = tl.arange(0, cfg.rows)[:, None]
    first = x + w.batch * strides[0] + (w.start + token) * strides[1] + w.group.to(tl.int64) * strides[2]
    return tl.load(first + n.to(tl.int64) * strides[3], n < size, other=0.0).to(tl.float32)


@triton.jit
def _advance(
    h: tl.tensor, inputs: tl.tuple, constants: tl.tuple, w: Work, token: tl.tensor, cfg: tl.constexpr
) -> tl.tuple:
    """The state after one token, and that token's x."""
    x, x_strides, dt, dt_strides, B, B_strides = inputs
    rates, bias, size = constants
    own_x = tiles.load_tile(x, x_strides, w, token, cfg).to(tl.float32)
    step = tiles.time_steps(tiles.load_tile(dt, dt_strides, w, token, cfg), bias, w, token, cfg)
    return tl.exp2(step * rates) * h + step * own_x * _projection(B, B_strides, w, token, size, cfg), own_x


@kernel("seqmix_selective_scan_step", "padding_slot", "sequences", "total", "pool_size")
def scan_step(
    x: tl.tensor, x_strides: tl.tuple, dt: tl.tensor, dt_strides: tl.tuple, z: tl.tensor, z_strides: tl.tuple,
    B: tl.tensor, B_strides: tl.tuple, C: tl.tensor, C_strides: tl.tuple, parameters: Parameters, state: tl.tensor,
    state_strides: tl.tuple, out: tl.tensor, out_strides: tl.tuple, slots: tl.tensor, initial_slots: tl.tensor,
    pool_size: tl.tensor, token_slots: tl.tensor, padding_slot: tl.tensor, cu_seqlens: tl.tensor, sequences: tl.tensor,
    total: tl.tensor, width: tl.tensor, cfg: tl.constexpr,
) -> None:  # fmt: skip
    w = tiles.assign(tl.program_id(0), (cu_seqlens, sequences, total), width, parameters.groups, None, cfg)
    first, own = own_slots((slots, initial_slots, pool_size), w.sequence, w.length)
    if padding_slot is not None:
        first, own = unless_shared((slots, initial_slots, pool_size), sequences, first, own, padding_slot)
    constants = tiles.load_rates(parameters, w, cfg), tiles.per_channel(parameters.dt_bias, w), parameters.size
    h, skip = tiles.load_state(state, state_strides, first, w, parameters.size, cfg), tiles.per_channel(parameters.D, w)
    tl.debug_barrier()  # every thread has read the state before any overwrites it
    for token in range(w.length):
        h, own_x = _advance(h, (x, x_strides, dt, dt_strides, B, B_strides), constants, w, token, cfg)
        y = tl.sum(h * _projection(C, C_strides, w, token, parameters.size, cfg), 0, keep_dims=True)
        gate = tiles.load_tile(z, z_strides, w, token, cfg)
        y = tiles.gated(y if parameters.D is None else y + skip * own_x, gate, z is not None)
        tiles.store_tile(out, out_strides, w, token, output_for(own, y), cfg)
        target = store_slot(token_slots, own, w.batch * total + w.start + token, token == w.length - 1, pool_size)
        tiles.store_state(state, state_strides, target, w, parameters.size, h, cfg)


@kernel("seqmix_selective_scan_store_states", "sequences", "total", "pool_size", "snapshots")
def store_states(
    x: tl.tensor, x_strides: tl.tuple, dt: tl.tensor, dt_strides: tl.tuple, B: tl.tensor, B_strides: tl.tuple,
    parameters: Parameters, checkpoints: tl.tensor, state: tl.tensor, state_strides: tl.tuple, slots: tl.tensor,
    initial_slots: tl.tensor, pool_size: tl.tensor, snapshot_counts: tl.tensor, snapshot_slots: tl.tensor,
    snapshots: tl.tensor, cu_seqlens: tl.tensor, sequences: tl.tensor, total: tl.tensor, width: tl.tensor,
    cfg: tl.constexpr,
) -> None:  # fmt: skip
    """After a prefill, which has read the pool by then. A program goes on from a checkpoint to one state to store."""
    each = 1 if snapshot_counts is None else 1 + snapshots
    w = tiles.assign(tl.program_id(0) // each, (cu_seqlens, sequences, total), width, parameters.groups, None, cfg)
    _, slot = own_slots((slots, initial_slots, pool_size), w.sequence, w.length)
    count = w.length
    if snapshot_counts is not None:
        number = tl.program_id(0) % each
        if number < snapshots:
            taken = snapshot_counts, snapshot_slots, snapshots
            count, slot = snapshot_at(taken, w.sequence, number, slot, w.length, pool_size)
    if slot >= 0:
        constants = tiles.load_rates(parameters, w, cfg), tiles.per_channel(parameters.dt_bias, w), parameters.size
        first = tl.maximum(count - 1, 0) // CHUNK * CHUNK
        h = tiles.load_kept(checkpoints, tiles.checkpoint_index(w, first), cfg)
        for token in range(first, count):
            h, _x = _advance(h, (x, x_strides, dt, dt_strides, B, B_strides), constants, w, token, cfg)
        tiles.store_state(state, state_strides, slot, w, parameters.size, tl.where(count > 0, h, float("nan")), cfg)
