"""The selective scan's forward kernel."""

import triton.language as tl

from seqmix.ops.selective.triton import splitting, tiles
from seqmix.ops.selective.triton.tiles import Parameters
from seqmix.runtime.triton.launch import kernel
from seqmix.runtime.triton.slots import output_for, own_slots


@kernel("seqmix_selective_scan_forward", "sequences", "total", "segment", "pool_size")
def scan_forward(
    x: tl.tensor, x_strides: tl.tuple, dt: tl.tensor, dt_strides: tl.tuple, z: tl.tensor, z_strides: tl.tuple,
    projections: tl.tensor, parameters: Parameters, seq_idx: tl.tensor, transitions: tl.tensor, initial: tl.tensor,
    initial_strides: tl.tuple, slots: tl.tensor, initial_slots: tl.tensor, pool_size: tl.tensor, out: tl.tensor,
    out_strides: tl.tuple, final: tl.tensor, final_strides: tl.tuple, checkpoints: tl.tensor, cu_seqlens: tl.tensor,
    sequences: tl.tensor, total: tl.tensor, width: tl.tensor, segment: tl.tensor, cfg: tl.constexpr,
) -> None:  # fmt: skip
    """Each of `out`, `final` and `checkpoints` may be None. The last gets the state that enters each chunk."""
    w = tiles.assign(tl.program_id(0), (cu_seqlens, sequences, total), width, parameters.groups, segment, cfg)
    first_slot, own_slot = own_slots((slots, initial_slots, pool_size), w.sequence, w.length)
    h = tiles.load_state(initial, initial_strides, first_slot, w, parameters.size, cfg)
    h = splitting.carried(h, transitions, tl.program_id(0), w, segment, False, cfg)
    rates = tiles.load_rates(parameters, w, cfg)
    bias, skip = tiles.per_channel(parameters.dt_bias, w), tiles.per_channel(parameters.D, w)
    next_x, next_dt = tiles.load_tile(x, x_strides, w, w.first, cfg), tiles.load_tile(dt, dt_strides, w, w.first, cfg)
    next_z = tiles.load_tile(z, z_strides, w, w.first, cfg)
    for tile in range(tl.cdiv(w.end - w.first, cfg.tokens)):
        token = w.first + tile * cfg.tokens
        if token % tiles.CHUNK == 0:
            tiles.fetch_chunk(projections, w, parameters.groups, token, cfg)
            if checkpoints is not None:
                tiles.keep(checkpoints, tiles.checkpoint_index(w, token), h, cfg)
        own_x, steps = next_x.to(tl.float32), tiles.time_steps(next_dt, bias, w, token, cfg)
        next_x = tiles.load_tile(x, x_strides, w, token + cfg.tokens, cfg)
        next_dt = tiles.load_tile(dt, dt_strides, w, token + cfg.tokens, cfg)
        gate, next_z = next_z, tiles.load_tile(z, z_strides, w, token + cfg.tokens, cfg)
        own = projections + tiles.projection_offset(w, parameters.groups, token, cfg)
        states, y = tiles.advance(h, rates, steps, own_x, own, (seq_idx, total), w, token, cfg)
        h = states[cfg.tokens - 1]
        if out is not None:
            y = tiles.gated(y if parameters.D is None else y + skip * own_x, gate, z is not None)
            tiles.store_tile(out, out_strides, w, token, y if pool_size is None else output_for(own_slot, y), cfg)
    if final is not None:
        is_last = (w.end == w.length) & ((w.first < w.end) | (w.first == 0))
        tiles.store_state(final, final_strides, tl.where(is_last, w.sequence, -1), w, parameters.size, h, cfg)
