"""The delta rule's gradients of q, k, beta and the gates, for all chunks in parallel.

From the entering state S, the leaving state's gradient D, and E and dV of the two sweeps, with W = beta K:

    dP = lower(dO E^T)                  dL = -strict_lower(dV E^T)
    dQ = e^G (dO S^T) + row(dP, W)      dK = -e^G (dV S^T) + row(dL, W) + beta dW
    X = e^(G_C - G) (E D^T)             dW = X + col(dP, Q) + col(dL, K)            dbeta = rowsum(K dW)
    dg_t = sum_(s >= t) N_s + sum_(s < t) (W X)_s + e^(G_C) sum_v (D S)

row and col are products with the pair decay inside the sum. N is the gradient of G without X and without dP's
diagonal: its terms for a pair of tokens cancel in the sum over s, so both come from the same rounded operands.

The norms of q and k count as constants here. `finish` adds their part and sums over grouped heads.
The transposes of dP and dL are products of their own, since Triton 3.4 to 3.7.0 miscompile a transposed result that
feeds a product on Hopper.
"""

import triton
import triton.language as tl

from seqmix.ops.delta.problem import NORM_EPSILON
from seqmix.ops.delta.triton import gates, tiles
from seqmix.ops.delta.triton.tiles import column_at, corner, load_rows, narrow, product, store_rows
from seqmix.runtime.triton.launch import kernel

EPSILON = tl.constexpr(NORM_EPSILON)


@triton.jit
def _load_values(value_side: tl.tuple, values: tl.tensor, cfg: tl.constexpr) -> tl.tuple:
    """dO and dV as [C, values], and E as [values, C]."""
    d_out, d_out_stride, d_v, d_v_stride, errors, _, _, entry, count = value_side
    d_o = load_rows(d_out, d_out_stride, count, values, cfg.value_size, cfg)
    d_value = load_rows(d_v, d_v_stride, count, values, cfg.value_size, cfg)
    return d_o, d_value, tl.load(tiles.errors_at(errors, entry, values, cfg))


@triton.jit
def _pair_gradients(value_side: tl.tuple, cfg: tl.constexpr) -> tl.tuple:
    """dO E^T, dV E^T and their transposes."""
    d_scores = tl.zeros([cfg.chunk, cfg.chunk], tl.float32)
    d_overlaps, d_scores_t, d_overlaps_t = d_scores, d_scores, d_scores
    for first in range(0, cfg.values, cfg.value_block):
        d_o, d_value, error = _load_values(value_side, first + tl.arange(0, cfg.value_block), cfg)
        d_scores, d_overlaps = product(d_o, error, cfg, d_scores), product(d_value, error, cfg, d_overlaps)
        d_scores_t = product(tl.trans(error), tl.trans(d_o), cfg, d_scores_t)
        d_overlaps_t = product(tl.trans(error), tl.trans(d_value), cfg, d_overlaps_t)
    return d_scores, d_overlaps, d_scores_t, d_overlaps_t


@triton.jit
def _state_gradients(value_side: tl.tuple, keys: tl.tensor, cfg: tl.constexpr) -> tl.tuple:
    """dO S^T, dV S^T and E D^T as [C, keys], and the sum of D S over values."""
    _, _, _, _, _, states, d_states, entry, _ = value_side
    d_q = tl.zeros([cfg.chunk, cfg.key_block], tl.float32)
    d_k, d_w, d_decay = d_q, d_q, tl.zeros([cfg.key_block], tl.float32)
    for first in range(0, cfg.values, cfg.value_block):
        values = first + tl.arange(0, cfg.value_block)
        d_o, d_value, error = _load_values(value_side, values, cfg)
        state = tl.load(tiles.state_at(states, entry, values, keys, cfg))
        d_state = tl.load(tiles.state_at(d_states, entry, values, keys, cfg))
        d_q, d_k = product(d_o, state, cfg, d_q), product(d_value, state, cfg, d_k)
        d_w = product(tl.trans(error), d_state, cfg, d_w)
        if cfg.gate != "none":
            d_decay += tl.sum(state.to(tl.float32) * d_state.to(tl.float32), 0)
    return d_q, d_k, d_w, d_decay


@triton.jit
def _beta_gradient(beta: tl.tensor, d_log_beta: tl.tensor, by_keys: tl.tensor) -> tl.tensor:
    """rowsum(dV E) / beta equals rowsum(K dW). It does not cancel when keys repeat, but needs a beta clear of zero."""
    return tl.where(beta > 1 / 16, d_log_beta / beta, by_keys)


@triton.jit
def _with_head_gate(
    value_side: tl.tuple, key_side: tl.tuple, gate: tl.tuple, gate_side: tl.tuple, squares: tl.tensor,
    cfg: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """One gate per head, or none: the pair decay multiplies the matrices. Returns dbeta."""
    q, q_stride, k, k_stride, d_q_at, d_k_at, out_stride, q_norm, k_norm, beta = key_side
    entry, count = value_side[7], value_side[8]
    row, column = tl.arange(0, cfg.chunk)[:, None], tl.arange(0, cfg.chunk)[None, :]
    writing, q_in, k_in, w_out = beta * k_norm, q_norm, -k_norm, tl.zeros_like(beta) + 1.0
    d_scores, d_overlaps, d_scores_t, d_overlaps_t = _pair_gradients(value_side, cfg)
    d_log_beta = tl.sum(tl.where(row == column, d_overlaps, 0.0), 1)
    pair_decay = 1.0
    if cfg.gate == "head":
        g, by_raw, by_rate = gates.load_gates(gate, count, None, cfg)
        sums = gates.head_sums(g, cfg)
        since_start, w_out, decay = gates.edge_decays(sums)
        q_in, k_in = q_in * since_start, k_in * since_start
        exponents = gates.pair_exponents(sums, cfg)
        pair_decay = tl.exp2(tl.where(row >= column, exponents, -exponents))
        by_pair = d_scores * tl.load(tiles.square_at(squares, entry, tiles.SCORES, cfg))
    d_scores_t = narrow(tl.where(row <= column, d_scores_t * pair_decay * q_norm[None, :], 0.0), cfg)
    d_overlaps_t = narrow(tl.where(row < column, d_overlaps_t * pair_decay * -k_norm[None, :], 0.0), cfg)
    d_scores = narrow(tl.where(row >= column, d_scores * pair_decay * writing[None, :] * q_norm[:, None], 0.0), cfg)
    d_overlaps = narrow(tl.where(row > column, d_overlaps * pair_decay * writing[None, :] * -k_norm[:, None], 0.0), cfg)
    d_beta = tl.zeros([cfg.chunk], tl.float32)
    d_running, carried, d_decay = d_beta, d_beta, 0.0
    if cfg.gate == "head":
        kk = tl.zeros([cfg.chunk, cfg.chunk], tl.float32)
        for first in range(0, cfg.key_size, cfg.key_block):
            k_tile = load_rows(k, k_stride, count, first + tl.arange(0, cfg.key_block), cfg.key_size, cfg)
            kk = product(k_tile, tl.trans(k_tile), cfg, kk)
        by_pair = tl.where(row > column, by_pair + d_overlaps * kk, 0.0)
        d_running = tl.sum(by_pair, 1) - tl.sum(by_pair, 0)
    for first in tl.range(0, cfg.key_size, cfg.key_block, disable_licm=True):
        keys = first + tl.arange(0, cfg.key_block)
        d_q, d_k, d_w, d_decays = _state_gradients(value_side, keys, cfg)
        q_tile = load_rows(q, q_stride, count, keys, cfg.key_size, cfg)
        k_tile = load_rows(k, k_stride, count, keys, cfg.key_size, cfg)
        d_q, d_k, d_w = d_q * q_in[:, None], d_k * k_in[:, None], d_w * w_out[:, None]
        if cfg.gate == "head":
            d_running += tl.sum(d_q * q_tile + d_k * k_tile, 1)
            carried += tl.sum(d_w * k_tile, 1)
            d_decay += tl.sum(d_decays)
        store_rows(d_q_at, out_stride, count, keys, cfg.key_size, product(d_scores, k_tile, cfg, d_q), cfg)
        d_w = product(d_scores_t, q_tile, cfg, d_w)
        d_k = product(d_overlaps, k_tile, cfg, d_k)
        d_w = product(d_overlaps_t, k_tile, cfg, d_w)
        d_beta += tl.sum(d_w * k_tile, 1)
        store_rows(d_k_at, out_stride, count, keys, cfg.key_size, d_k + d_w * writing[:, None], cfg)
    if cfg.gate == "head":
        d_g_at, d_g_stride, gate_sums = gate_side
        d_g = tl.sum(tl.where(column >= row, d_running[None, :], (carried * writing)[None, :]), 1) + decay * d_decay
        i = tl.arange(0, cfg.chunk)
        tl.store(d_g_at + i * d_g_stride, d_g * by_raw, i < count)
        gates.store_sums(gate_sums, entry, 0, d_g * by_rate, d_g * by_raw, 1)
    return _beta_gradient(beta, d_log_beta, d_beta * k_norm)


@triton.jit
def _add_pairs(
    totals: tl.tuple, matrices: tl.tuple, q: tl.tensor, k: tl.tensor, w: tl.tensor, later: tl.tensor,
    earlier: tl.tensor, cfg: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Add to dQ, dK, dW and N the share of the pairs in `matrices`, whose decay is later[i] * earlier[j]."""
    d_q, d_k, d_w, d_running = totals
    d_scores, d_overlaps, d_scores_t, d_overlaps_t = matrices
    q, k, w = narrow(q * later, cfg), narrow(k * later, cfg), narrow(w * earlier, cfg)
    by_q, by_k = product(d_scores, w, cfg), product(d_overlaps, w, cfg)
    by_w = product(d_scores_t, q, cfg) + product(d_overlaps_t, k, cfg)
    return d_q + by_q * later, d_k + by_k * later, d_w + by_w * earlier, d_running + (by_q * q + by_k * k - by_w * w)


@triton.jit
def _with_channel_gate(
    value_side: tl.tuple, key_side: tl.tuple, gate: tl.tuple, gate_side: tl.tuple, columns: tl.tensor,
    cfg: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """One gate per channel: the pair decay is factored into the operands. Returns dbeta."""
    q, q_stride, k, k_stride, d_q_at, d_k_at, out_stride, q_norm, k_norm, beta = key_side
    d_g_at, d_g_stride, gate_sums = gate_side
    entry, count = value_side[7], value_side[8]
    row, column = tl.arange(0, cfg.chunk)[:, None], tl.arange(0, cfg.chunk)[None, :]
    writing = (beta * k_norm)[:, None]
    d_scores, d_overlaps, d_scores_t, d_overlaps_t = _pair_gradients(value_side, cfg)
    d_log_beta = tl.sum(tl.where(row == column, d_overlaps, 0.0), 1)
    own = (tl.sum(tl.where(row == column, d_scores, 0.0), 1) * q_norm)[:, None]
    d_scores = narrow(tl.where(row > column, d_scores * q_norm[:, None], 0.0), cfg)
    d_overlaps = narrow(tl.where(row > column, d_overlaps * -k_norm[:, None], 0.0), cfg)
    d_scores_t = narrow(tl.where(row < column, d_scores_t * q_norm[None, :], 0.0), cfg)
    d_overlaps_t = narrow(tl.where(row < column, d_overlaps_t * -k_norm[None, :], 0.0), cfg)
    d_beta = tl.zeros([cfg.chunk], tl.float32)
    for first in tl.range(0, cfg.key_size, cfg.key_block, disable_licm=True):
        keys = first + tl.arange(0, cfg.key_block)
        d_q, d_k, d_w, d_decay = _state_gradients(value_side, keys, cfg)
        q_tile = load_rows(q, q_stride, count, keys, cfg.key_size, cfg).to(tl.float32)
        k_tile = load_rows(k, k_stride, count, keys, cfg.key_size, cfg).to(tl.float32)
        w_tile = k_tile * writing
        g, by_raw, by_rate = gates.load_gates(gate, count, keys, cfg)
        g = gates.summable(g, cfg)
        before, after = gates.span_sums(column <= row, g, cfg), gates.span_sums(column > row, g, cfg)
        d_q, d_k = d_q * tl.exp2(before) * q_norm[:, None], d_k * tl.exp2(before) * -k_norm[:, None]
        d_w *= tl.exp2(after)
        carried = narrow(d_w * w_tile, cfg)
        totals = d_q + own * w_tile, d_k, d_w + own * q_tile, d_q * q_tile + d_k * k_tile
        if tl.min(before) >= gates.MILD:
            middle, matrices = (before - after) * 0.5, (d_scores, d_overlaps, d_scores_t, d_overlaps_t)
            totals = _add_pairs(totals, matrices, q_tile, k_tile, w_tile, tl.exp2(middle), tl.exp2(-middle), cfg)
        else:
            for level in tl.range(cfg.chunk.bit_length() - 1, num_stages=1, disable_licm=True):
                pairs, factors = (row ^ column) >> level == 1, gates.level_factors(g, level, cfg)
                chosen = (
                    tl.where(pairs, d_scores, 0.0), tl.where(pairs, d_overlaps, 0.0),
                    tl.where(pairs, d_scores_t, 0.0), tl.where(pairs, d_overlaps_t, 0.0),
                )  # fmt: skip
                totals = _add_pairs(totals, chosen, q_tile, k_tile, w_tile, factors, factors, cfg)
        d_q, d_k, d_w, d_running = totals
        store_rows(d_q_at, out_stride, count, keys, cfg.key_size, d_q, cfg)
        store_rows(d_k_at, out_stride, count, keys, cfg.key_size, d_k + d_w * writing, cfg)
        d_beta += tl.sum(d_w * k_tile, 1)
        d_decay *= tl.load(tiles.column_start(columns, entry, tiles.DECAY, cfg) + keys)
        d_g = gates.suffix_sums(
            d_running, product(tl.where(column < row, 1.0, 0.0), carried, cfg) + d_decay[None, :], cfg
        )
        store_rows(d_g_at, d_g_stride, count, keys, cfg.key_size, d_g * by_raw, cfg)
        gates.store_sums(gate_sums, entry, keys, d_g * by_rate, d_g * by_raw, cfg.keys)
    return _beta_gradient(beta, d_log_beta, d_beta * k_norm)


@kernel("sequences", "total", "heads", "group")
def gradients(
    q: tl.tensor, q_strides: tl.tuple, k: tl.tensor, k_strides: tl.tuple, beta: tl.tensor, beta_strides: tl.tuple,
    log_decay: tl.tensor, log_decay_strides: tl.tuple, A_log: tl.tensor, dt_bias: tl.tensor,
    beta_scale: tl.tensor, lower_bound: tl.tensor,
    d_out: tl.tensor, d_out_strides: tl.tuple, d_v: tl.tensor, squares: tl.tensor, columns: tl.tensor,
    states: tl.tensor, errors: tl.tensor, d_states: tl.tensor,
    d_q: tl.tensor, d_k: tl.tensor, d_beta: tl.tensor, d_log_decay: tl.tensor, gate_sums: tl.tensor,
    cu_seqlens: tl.tensor, sequences: tl.tensor, total: tl.tensor, heads: tl.tensor, group: tl.tensor,
    cfg: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes one chunk of one value head. The gradients are contiguous, and d_q and d_k per value head."""
    slot, head = tl.program_id(0) // heads, tl.program_id(0) % heads
    batch, token, count = tiles.find_chunk((cu_seqlens, sequences, total), slot, cfg)
    if count > 0:
        entry, position = slot.to(tl.int64) * heads + head, (batch * total + token) * heads + head
        strength, slope = gates.load_beta(
            corner(beta, beta_strides, batch, token, head), beta_strides[1], count, beta_scale, cfg
        )
        value_side = (
            corner(d_out, d_out_strides, batch, token, head), d_out_strides[1],
            d_v + position * cfg.value_size, heads * cfg.value_size, errors, states, d_states, entry, count,
        )  # fmt: skip
        key_side = (
            corner(q, q_strides, batch, token, head // group), q_strides[1],
            corner(k, k_strides, batch, token, head // group), k_strides[1],
            d_q + position * cfg.key_size, d_k + position * cfg.key_size, heads * cfg.key_size,
            tl.load(column_at(columns, entry, tiles.QUERY_NORM, cfg)),
            tl.load(column_at(columns, entry, tiles.KEY_NORM, cfg)), strength,
        )  # fmt: skip
        gate, gate_side = None, None
        if cfg.gate != "none":
            first = corner(log_decay, log_decay_strides, batch, token, head)
            gate = first, log_decay_strides[1], A_log, dt_bias, lower_bound, head
            width: tl.constexpr = cfg.key_size if cfg.gate == "channel" else 1
            gate_side = d_log_decay + position * width, heads * width, gate_sums
        if cfg.gate == "channel":
            d_strength = _with_channel_gate(value_side, key_side, gate, gate_side, columns, cfg)
        else:
            d_strength = _with_head_gate(value_side, key_side, gate, gate_side, squares, cfg)
        i = tl.arange(0, cfg.chunk)
        tl.store(d_beta + position + i * heads, d_strength * slope, i < count)


@kernel("total", "rows", "heads")
def finish(
    x: tl.tensor, strides: tl.tuple, shares: tl.tensor, d_x: tl.tensor, total: tl.tensor, rows: tl.tensor,
    heads: tl.tensor, group: tl.tensor, cfg: tl.constexpr,
) -> None:  # fmt: skip
    """For q or k: sum the value heads' shares of its gradient, and remove the part that would change its norm."""
    row = (tl.program_id(0).to(tl.int64) * cfg.chunk + tl.arange(0, cfg.chunk))[:, None]
    keys = tl.arange(0, cfg.keys)[None, :]
    mask = (row < rows) & (keys < cfg.key_size)
    if cfg.normalize:
        token = row // heads
        values = tl.load(corner(x, strides, token // total, token % total, row % heads) + keys, mask, other=0.0)
    gradient = tl.zeros([cfg.chunk, cfg.keys], tl.float32)
    for member in range(group):
        gradient += tl.load(shares + (row * group + member) * cfg.key_size + keys, mask, other=0.0).to(tl.float32)
    if cfg.normalize:
        values = values.to(tl.float32)
        gradient -= values * (tl.sum(values * gradient, 1) / (tl.sum(values * values, 1) + EPSILON))[:, None]
    tl.store(d_x + row * cfg.key_size + keys, gradient, mask)
