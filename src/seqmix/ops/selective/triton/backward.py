"""The selective scan's backward kernel.

It goes through the tokens from the last, and needs each one's state. From a chunk's checkpoint, it first finds the
state that enters each tile, and keeps those in scratch memory. It then finds a tile's states again, and holds them in
registers while the gradient passes back through the tile.
"""

import triton
import triton.language as tl

from seqmix.ops.selective.triton import splitting, tiles
from seqmix.ops.selective.triton.tiles import CHUNK, Parameters, Work
from seqmix.runtime.triton.arithmetic import LOG2_E, sigmoid
from seqmix.runtime.triton.launch import kernel


@triton.jit
def _channel_sums(x: tl.tensor, bit: tl.constexpr) -> tl.tensor:
    """From [rows, channels], the sum of each row. The first call passes half of the channels as `bit`.

    `tl.sum` would shuffle every row across all lanes. Here the lanes that differ in `bit` trade half of their rows
    instead, so each round has half as many shuffles as the one before.
    """
    rows: tl.constexpr = x.shape[0]
    channels: tl.constexpr = x.shape[1]
    if bit == 0:
        sums = tl.reshape(tl.permute(x, [1, 0]), [rows * channels])
    elif rows == 1:
        sums = tl.sum(tl.reshape(x, [channels // (2 * bit), 2 * bit]), 1)
    else:
        upper, lower = tiles.halves(x)
        takes_lower = (tl.arange(0, channels)[None, :] & bit) != 0
        sent = tl.reshape(tl.where(takes_lower, upper, lower), [rows // 2, channels // (2 * bit), 2, bit])
        received = tl.reshape(tl.flip(sent, 2), [rows // 2, channels])
        sums = _channel_sums(tl.where(takes_lower, lower, upper) + received, bit // 2)
    return sums


@triton.jit
def _through_tile(
    carry: tl.tuple, states: tl.tuple, rates: tl.tensor, given: tl.tuple, projections: tl.tensor, totals: tl.tensor,
    numbering: tl.tuple, w: Work, token: tl.tensor, cfg: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """`carry` is the gradients of the state and of A, and `states` has the one before the tile first.

    Returns the new carry, the gradient of dt * x, and that of dt through the decays.
    """
    d_h, d_A = carry
    steps, inputs, d_y = tiles.rows_of(given[0]), tiles.rows_of(given[0] * given[1]), tiles.rows_of(given[2])
    d_inputs, d_steps = (), ()
    # A one that the compiler cannot see through. It would otherwise keep the tile's decays too, and spill.
    again = tiles.rows_of(given[0] * tl.minimum(w.length, 1).to(tl.float32))
    for i in tl.static_range(cfg.tokens - 1, -1, -1):
        d_h += d_y[i] * tiles.load_projection(projections, i, 1, cfg)
        terms = tiles.stacked(d_h * inputs[i], states[i + 1] * d_y[i])  # of dB and dC
        sums, at = _channel_sums(terms, cfg.channels // 2), totals + i * 2 * cfg.rows + tl.arange(0, 2 * cfg.rows)
        if cfg.deterministic:
            tl.store(at, sums)
        else:
            tl.atomic_add(at, sums, sem="relaxed")
        d_inputs = (tl.sum(d_h * tiles.load_projection(projections, i, 0, cfg), 0, keep_dims=True),) + d_inputs  # noqa: RUF005
        d_h = tiles.unless_restarting(d_h * tl.exp2(again[i] * rates), numbering, w, token + i)
        d_logs = tiles.unless_restarting(d_h * states[i], numbering, w, token + i)
        d_A += d_logs * steps[i]
        d_steps = (tl.sum(d_logs * rates, 0, keep_dims=True),) + d_steps  # noqa: RUF005
    return (d_h, d_A), tiles.tile_of(d_inputs), tiles.tile_of(d_steps) * (1 / LOG2_E)


@kernel("seqmix_selective_scan_backward", "sequences", "total", "segment", "works", "copy_size")
def scan_backward(
    x: tl.tensor, x_strides: tl.tuple, dt: tl.tensor, dt_strides: tl.tuple, z: tl.tensor, z_strides: tl.tuple,
    projections: tl.tensor, parameters: Parameters, seq_idx: tl.tensor, transitions: tl.tensor, checkpoints: tl.tensor,
    scratch: tl.tensor, d_out: tl.tensor, d_out_strides: tl.tuple, d_final: tl.tensor, d_final_strides: tl.tuple,
    d_x: tl.tensor, d_x_strides: tl.tuple, d_dt: tl.tensor, d_z: tl.tensor, d_initial: tl.tensor,
    d_initial_strides: tl.tuple, totals: tl.tensor, copy_size: tl.tensor, shares: tl.tensor, bias_shares: tl.tensor,
    cu_seqlens: tl.tensor, sequences: tl.tensor, total: tl.tensor, width: tl.tensor, segment: tl.tensor,
    works: tl.tensor, cfg: tl.constexpr,
) -> None:  # fmt: skip
    """Programs are persistent, which bounds the scratch. `shares` is [segments, N + 1, channels], for A and then D."""
    own_scratch, numbering = tl.program_id(0) * (CHUNK // cfg.tokens), (seq_idx, total)
    for number in range(tl.program_id(0), works, tl.num_programs(0)):
        w = tiles.assign(
            tl.cast(number, tl.int32), (cu_seqlens, sequences, total), width, parameters.groups, segment, cfg
        )
        d_h = tiles.load_state(d_final, d_final_strides, w.sequence, w, parameters.size, cfg)
        carry = splitting.carried(d_h, transitions, number, w, segment, True, cfg), tl.zeros_like(d_h)
        rates = tiles.load_rates(parameters, w, cfg)
        bias, skip = tiles.per_channel(parameters.dt_bias, w), tiles.per_channel(parameters.D, w)
        d_skip, d_bias = tl.zeros([cfg.channels], tl.float32), tl.zeros([cfg.channels], tl.float32)
        own_totals = totals + (w.block % tl.cdiv(width, cfg.channels)).to(tl.int64) * copy_size
        for chunk in range(tl.cdiv(w.end - w.first, CHUNK) - 1, -1, -1):
            first = w.first + chunk * CHUNK
            last = (tl.minimum(w.end - first, CHUNK) - 1) // cfg.tokens
            h = tiles.load_kept(checkpoints, tiles.checkpoint_index(w, first), cfg)
            next_x, next_dt = (
                tiles.load_tile(x, x_strides, w, first, cfg),
                tiles.load_tile(dt, dt_strides, w, first, cfg),
            )
            tiles.fetch_chunk(projections, w, parameters.groups, first, cfg)
            for tile in range(last):
                token = first + tile * cfg.tokens
                own_x, steps = next_x.to(tl.float32), tiles.time_steps(next_dt, bias, w, token, cfg)
                next_x = tiles.load_tile(x, x_strides, w, token + cfg.tokens, cfg)
                next_dt = tiles.load_tile(dt, dt_strides, w, token + cfg.tokens, cfg)
                tiles.keep(scratch, own_scratch + tile, h, cfg)
                own = projections + tiles.projection_offset(w, parameters.groups, token, cfg)
                states, _y = tiles.advance(h, rates, steps, own_x, own, numbering, w, token, cfg)
                h = states[cfg.tokens - 1]
            tl.debug_barrier()
            next_d_y = tiles.load_tile(d_out, d_out_strides, w, first + last * cfg.tokens, cfg)
            next_z = tiles.load_tile(z, z_strides, w, first + last * cfg.tokens, cfg)
            for tile in range(last, -1, -1):
                token = first + tile * cfg.tokens
                own_x, raw, d_y, gate = next_x.to(tl.float32), next_dt, next_d_y.to(tl.float32), next_z.to(tl.float32)
                next_x = tiles.load_tile(x, x_strides, w, token - cfg.tokens, cfg)
                next_dt = tiles.load_tile(dt, dt_strides, w, token - cfg.tokens, cfg)
                next_d_y = tiles.load_tile(d_out, d_out_strides, w, token - cfg.tokens, cfg)
                next_z = tiles.load_tile(z, z_strides, w, token - cfg.tokens, cfg)
                steps = tiles.time_steps(raw, bias, w, token, cfg)
                offset = tiles.projection_offset(w, parameters.groups, token, cfg)
                states, y = tiles.advance(h, rates, steps, own_x, projections + offset, numbering, w, token, cfg)
                states = (h,) + states  # noqa: RUF005
                if z is not None:
                    opening = sigmoid(gate)
                    slope = opening * (1.0 + gate * (1.0 - opening))
                    y = y if parameters.D is None else y + skip * own_x
                    tiles.store_tile(d_z, d_x_strides, w, token, d_y * y * slope, cfg)
                    d_y *= gate * opening
                carry, d_input, d_steps = _through_tile(
                    carry, states, rates, (steps, own_x, d_y), projections + offset, own_totals + offset, numbering, w,
                    token, cfg,
                )  # fmt: skip
                h = tiles.load_kept(scratch, own_scratch + tl.maximum(tile - 1, 0), cfg)
                d_steps += d_input * own_x
                if cfg.softplus:
                    d_steps *= sigmoid(raw.to(tl.float32) + bias)
                tiles.store_tile(d_dt, d_x_strides, w, token, d_steps, cfg)
                d_input = d_input * steps if parameters.D is None else d_input * steps + skip * d_y
                tiles.store_tile(d_x, d_x_strides, w, token, d_input, cfg)
                d_skip += tl.sum(d_y * own_x, 0)
                d_bias += tl.sum(tl.where(tiles.tile_mask(w, token, cfg), d_steps, 0.0), 0)
            tl.debug_barrier()  # the scratch has been read
        if d_initial is not None:
            slot = tl.where(w.first == 0, w.sequence, -1)
            tiles.store_state(d_initial, d_initial_strides, slot, w, parameters.size, carry[0], cfg)
        row, channels = (number // w.blocks).to(tl.int64), width * parameters.groups
        tiles.store_state(
            shares, ((parameters.size + 1) * channels, 1, channels), row, w, parameters.size, carry[1], cfg
        )
        tl.store(shares + (row * (parameters.size + 1) + parameters.size) * channels + w.channel, d_skip, w.inside)
        if bias_shares is not None:
            tl.store(bias_shares + row * channels + w.channel, d_bias, w.inside)
