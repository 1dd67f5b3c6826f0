"""Splitting time, where there are too few sequences and channels to fill the GPU.

A segment takes the state h that enters it to `factor * h + added`. A first kernel finds that *transition* for all
segments side by side. Each program of the second then applies those of the segments before its own. The state's
gradient passes the other way, with the same factors. A factor of -1 says that a sequence begins within the segment.
"""

import triton
import triton.language as tl

from seqmix.ops.selective.triton import tiles
from seqmix.ops.selective.triton.tiles import Parameters, Work
from seqmix.runtime.triton.launch import kernel


@kernel("seqmix_selective_scan_transitions", "sequences", "total", "segment")
def find_transitions(
    x: tl.tensor, x_strides: tl.tuple, dt: tl.tensor, dt_strides: tl.tuple, z: tl.tensor, z_strides: tl.tuple,
    projections: tl.tensor, parameters: Parameters, seq_idx: tl.tensor, transitions: tl.tensor, cu_seqlens: tl.tensor,
    sequences: tl.tensor, total: tl.tensor, width: tl.tensor, segment: tl.tensor, cfg: tl.constexpr,
) -> None:  # fmt: skip
    """In reverse, `x` is the output's gradient."""
    w = tiles.assign(tl.program_id(0), (cu_seqlens, sequences, total), width, parameters.groups, segment, cfg)
    rates, bias, numbering = (
        tiles.load_rates(parameters, w, cfg),
        tiles.per_channel(parameters.dt_bias, w),
        (seq_idx, total),
    )
    added, elapsed = tl.zeros([cfg.rows, cfg.channels], tl.float32), tl.zeros([cfg.tokens, cfg.channels], tl.float32)
    count, stride = tl.cdiv(w.end - w.first, cfg.tokens), -cfg.tokens if cfg.reverse else cfg.tokens
    token = w.first + (count - 1) * cfg.tokens if cfg.reverse else w.first
    next_x, next_dt = tiles.load_tile(x, x_strides, w, token, cfg), tiles.load_tile(dt, dt_strides, w, token, cfg)
    for _ in range(count):
        own_x, steps = next_x.to(tl.float32), tiles.time_steps(next_dt, bias, w, token, cfg)
        next_x = tiles.load_tile(x, x_strides, w, token + stride, cfg)
        next_dt = tiles.load_tile(dt, dt_strides, w, token + stride, cfg)
        if token % tiles.CHUNK == (tiles.CHUNK - cfg.tokens if cfg.reverse else 0):
            tiles.fetch_chunk(projections, w, parameters.groups, token // tiles.CHUNK * tiles.CHUNK, cfg)
        own = projections + tiles.projection_offset(w, parameters.groups, token, cfg)
        if cfg.reverse:
            d_y = tiles.rows_of(tiles.gated(own_x, tiles.load_tile(z, z_strides, w, token, cfg), z is not None))
            rows = tiles.rows_of(steps)
            for i in tl.static_range(cfg.tokens - 1, -1, -1):
                added = (added + d_y[i] * tiles.load_projection(own, i, 1, cfg)) * tl.exp2(rows[i] * rates)
                added = tiles.unless_restarting(added, numbering, w, token + i)
        else:
            states, _outputs = tiles.advance(added, rates, steps, own_x, own, numbering, w, token, cfg)
            added = states[cfg.tokens - 1]
        elapsed, token = elapsed + steps, token + stride
    factor = tl.exp2(tl.sum(elapsed, 0, keep_dims=True) * rates)
    if seq_idx is not None:
        for first in range(w.first, w.end, tiles.CHUNK):
            restarts = tiles.restarts_at(numbering, w, first + tl.arange(0, tiles.CHUNK))
            factor = tl.where(tl.max(restarts.to(tl.int32)) > 0, -1.0, factor)
    tiles.keep(transitions, 2 * tl.program_id(0), factor, cfg)
    tiles.keep(transitions, 2 * tl.program_id(0) + 1, added, cfg)


@triton.jit
def carried(
    h: tl.tensor, transitions: tl.tensor, number: tl.tensor, w: Work, segment: tl.tensor, reverse: tl.constexpr,
    cfg: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """From the state at one end of the sequence to the one that enters the segment of program `number`."""
    if transitions is not None:
        others = tl.cdiv(w.length - w.end, segment) if reverse else tl.where(w.first < w.end, w.first // segment, 0)
        for distance in range(others, 0, -1):
            other = number + (distance if reverse else -distance) * w.blocks
            factor = tiles.load_kept(transitions, 2 * other, cfg)
            # A factor that has overflowed must not make NaN of a state of zero.
            h = tl.where((factor < 0) | (h == 0), 0.0, factor * h) + tiles.load_kept(transitions, 2 * other + 1, cfg)
    return h
