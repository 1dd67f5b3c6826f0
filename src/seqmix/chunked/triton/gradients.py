"""The gradients of q, k and the gates, for all chunks in parallel.

From the entering state S, the leaving state's gradient D, and E and dV of the two state passes, with W = beta K:

    dP = lower(dO E^T)                  dL = -strict_lower(dV E^T)
    dQ = e^G (dO S^T) + row(dP, W)      dK = -e^G (dV S^T) + row(dL, W) + beta dW
    X = e^(G_C - G) (E D^T)             dW = X + col(dP, Q) + col(dL, K)            dbeta = rowsum(K dW)
    dg_t = sum_(s >= t) N_s + sum_(s < t) (W X)_s + e^(G_C) sum_v (D S)

row and col are products with the pair decay inside the sum. N is the gradient of G without X and without dP's
diagonal: its terms for a pair of tokens cancel in the sum over s, so both come from the same numbers. Linear attention
has V for E, and no terms with dV or dL.

`pair_gradients` stores dP and dL, and `key_gradients` takes one block of key channels. One kernel would spill, and
would transpose a result into a product, which Triton 3.4 to 3.7.0 miscompile on Hopper. Each writes a part of the sums
per token that `finishing` completes. The norms of q and k count as constants here.
"""

import triton
import triton.language as tl

from seqmix.chunked.shared_triton import finishing, gates
from seqmix.chunked.shared_triton.finishing import BETA, CARRIED, RUNNING, token_sums_at
from seqmix.chunked.shared_triton.tiles import corner, find_chunk, load_rows, narrow, product, store_rows
from seqmix.chunked.triton import scratch
from seqmix.chunked.triton.prepare import plain_products
from seqmix.chunked.triton.scratch import column_at
from seqmix.runtime.triton.launch import kernel


@triton.jit
def _value_side(tensors: tl.tuple, place: tl.tuple, entry: tl.tensor, cfg: tl.constexpr) -> tl.tuple:
    """Where a chunk's rows of dO, dV and V start, with their strides."""
    d_out, d_out_strides, d_v, d_v_strides, v, v_strides = tensors
    batch, token, head, count = place
    d_outs, d_vs = corner(d_out, d_out_strides, batch, token, head), corner(d_v, d_v_strides, batch, token, head)
    vs = corner(v, v_strides, batch, token, head)
    return d_outs, d_out_strides[1], d_vs, d_v_strides[1], vs, v_strides[1], entry, count


@triton.jit
def _load_values(value_side: tl.tuple, saved_v_new: tl.tensor, values: tl.tensor, cfg: tl.constexpr) -> tl.tuple:
    """dO and dV as [C, values], and E as [values, C]."""
    d_out, d_out_stride, d_v, d_v_stride, v, v_stride, entry, count = value_side
    d_o = load_rows(d_out, d_out_stride, count, values, cfg.value_size, cfg)
    if cfg.is_delta:
        d_value = load_rows(d_v, d_v_stride, count, values, cfg.value_size, cfg)
        v_new = tl.load(scratch.v_new_at(saved_v_new, entry, values, cfg))
    else:
        d_value, v_new = d_o, tl.trans(load_rows(v, v_stride, count, values, cfg.value_size, cfg))
    return d_o, d_value, v_new


@triton.jit
def _pairs_at(d_pairs: tl.tensor, entry: tl.tensor, which: tl.constexpr, cfg: tl.constexpr) -> tl.tensor:
    """dP is 0, and dL is 1."""
    i, square = tl.arange(0, cfg.chunk), entry * (1 + cfg.is_delta) + which
    return d_pairs + square * (cfg.chunk * cfg.chunk) + (i[:, None] * cfg.chunk + i[None, :])


@triton.jit
def _load_pairs(d_pairs: tl.tensor, entry: tl.tensor, cfg: tl.constexpr) -> tl.tuple:
    """dP and dL. Linear attention gets dP twice."""
    d_scores = tl.load(_pairs_at(d_pairs, entry, 0, cfg))
    return d_scores, tl.load(_pairs_at(d_pairs, entry, 1, cfg)) if cfg.is_delta else d_scores


@kernel("seqmix_chunked_pair_gradients", "sequences", "total", "heads", "group")
def pair_gradients(
    q: tl.tensor, q_strides: tl.tuple, k: tl.tensor, k_strides: tl.tuple, v: tl.tensor, v_strides: tl.tuple,
    gate_inputs: gates.Inputs,
    d_out: tl.tensor, d_out_strides: tl.tuple, d_v: tl.tensor, d_v_strides: tl.tuple,
    columns: tl.tensor, saved_v_new: tl.tensor, d_pairs: tl.tensor, token_sums: tl.tensor, skip_sums: tl.tensor,
    cu_seqlens: tl.tensor, sequences: tl.tensor, total: tl.tensor, heads: tl.tensor, group: tl.tensor,
    cfg: tl.constexpr,
) -> None:  # fmt: skip
    """Store dP and dL with their rows' norms. With one gate per head or none, also with decay and the columns' beta
    and norm. With a gate per channel, dP's diagonal goes to RUNNING instead."""
    entry, head = tl.program_id(0).to(tl.int64), tl.program_id(0) % heads
    batch, token, count = find_chunk((cu_seqlens, sequences, total), tl.program_id(0) // heads, cfg)
    if count > 0:
        place = batch, token, head, count
        value_side = _value_side((d_out, d_out_strides, d_v, d_v_strides, v, v_strides), place, entry, cfg)
        row, column = tl.arange(0, cfg.chunk)[:, None], tl.arange(0, cfg.chunk)[None, :]
        q_norm = tl.load(column_at(columns, entry, scratch.QUERY_NORM, cfg))
        k_norm = tl.load(column_at(columns, entry, scratch.KEY_NORM, cfg))
        strength, _ = gates.load_beta(gate_inputs, place, cfg)
        d_scores = tl.zeros([cfg.chunk, cfg.chunk], tl.float32)
        d_overlaps = d_scores
        for first in range(0, cfg.values, cfg.value_block):
            values = first + tl.arange(0, cfg.value_block)
            d_o, d_value, v_new = _load_values(value_side, saved_v_new, values, cfg)
            d_scores = product(d_o, v_new, cfg, d_scores)
            if cfg.is_delta:
                d_overlaps = product(d_value, v_new, cfg, d_overlaps)
            if skip_sums is not None:
                d_skip = tl.sum(d_o.to(tl.float32) * tl.trans(v_new).to(tl.float32), 0)
                tl.store(skip_sums + entry * cfg.value_size + values, d_skip, values < cfg.value_size)
        d_log_beta = tl.sum(tl.where(row == column, d_overlaps, 0.0), 1)
        d_scores, d_overlaps = d_scores * q_norm[:, None], d_overlaps * -k_norm[:, None]
        if cfg.gate == "channel":
            running, d_beta = tl.sum(tl.where(row == column, d_scores, 0.0), 1), 0.0
            d_scores, d_overlaps = tl.where(row > column, d_scores, 0.0), tl.where(row > column, d_overlaps, 0.0)
        else:
            weights = k_norm[None, :]
            if cfg.gate == "head":
                g, _, _ = gates.load_gates(gate_inputs, place, None, cfg)
                weights = weights * tl.exp2(gates.pair_exponents(gates.head_sums(g, cfg), cfg))
            d_scores = tl.where(row >= column, d_scores * weights, 0.0)
            d_overlaps = tl.where(row > column, d_overlaps * weights, 0.0)
            q_rows = corner(q, q_strides, batch, token, head // group)
            k_rows = corner(k, k_strides, batch, token, head // group)
            qk, kk, _, _ = plain_products((q_rows, q_strides[1], k_rows, k_strides[1], count), cfg)
            by_beta = d_scores * qk + d_overlaps * kk if cfg.is_delta else d_scores * qk
            own, by_beta = tl.sum(tl.where(row == column, by_beta, 0.0), 1), tl.where(row > column, by_beta, 0.0)
            by_column = tl.sum(by_beta, 0)
            running, d_beta = tl.sum(by_beta * strength[None, :], 1) - by_column * strength, by_column + own
            d_scores, d_overlaps = d_scores * strength[None, :], d_overlaps * strength[None, :]
        tl.store(_pairs_at(d_pairs, entry, 0, cfg), narrow(d_scores, cfg))
        if cfg.is_delta:
            tl.store(_pairs_at(d_pairs, entry, 1, cfg), narrow(d_overlaps, cfg))
            d_beta = tl.where(strength > finishing.CLEAR_BETA, d_log_beta / strength, d_beta)
        tl.store(token_sums_at(token_sums, entry, 0, RUNNING, cfg), running)
        tl.store(token_sums_at(token_sums, entry, 0, CARRIED, cfg), 0.0)
        tl.store(token_sums_at(token_sums, entry, 0, BETA, cfg), d_beta)


@triton.jit
def _state_gradients(value_side: tl.tuple, kept: tl.tuple, keys: tl.tensor, cfg: tl.constexpr) -> tl.tuple:
    """dO S^T, dV S^T and E D^T as [C, keys], and the sum of D S over values."""
    saved_v_new, states, d_states = kept
    d_q = tl.zeros([cfg.chunk, cfg.key_block], tl.float32)
    d_k, d_w, d_decay = d_q, d_q, tl.zeros([cfg.key_block], tl.float32)
    for first in range(0, cfg.values, cfg.value_block):
        values = first + tl.arange(0, cfg.value_block)
        d_o, d_value, v_new = _load_values(value_side, saved_v_new, values, cfg)
        state = tl.load(scratch.state_at(states, value_side[6], values, keys, cfg))
        d_state = tl.load(scratch.state_at(d_states, value_side[6], values, keys, cfg))
        d_q = product(d_o, state, cfg, d_q)
        if cfg.is_delta:
            d_k = product(d_value, state, cfg, d_k)
        d_w = product(tl.trans(v_new), d_state, cfg, d_w)
        if cfg.gate != "none":
            d_decay += tl.sum(state.to(tl.float32) * d_state.to(tl.float32), 0)
    return d_q, d_k, d_w, d_decay


@triton.jit
def _add_pairs(
    totals: tl.tuple, d_scores: tl.tensor, d_overlaps: tl.tensor, q: tl.tensor, k: tl.tensor, writing: tl.tensor,
    later: tl.tensor, earlier: tl.tensor, cfg: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Add to dQ, dK, dW and N the share of the given pairs, whose decay is later[i] * earlier[j]."""
    d_q, d_k, d_w, d_running = totals
    w, q, k = narrow(k * earlier * writing, cfg), narrow(q * later, cfg), narrow(k * later, cfg)
    by_q, by_w = product(d_scores, w, cfg), product(tl.trans(d_scores), q, cfg)
    by_readers = by_q * q
    if cfg.is_delta:
        by_k = product(d_overlaps, w, cfg)
        by_w += product(tl.trans(d_overlaps), k, cfg)
        d_k, by_readers = d_k + by_k * later, by_readers + by_k * k
    return d_q + by_q * later, d_k, d_w + by_w * earlier, d_running + (by_readers - by_w * w)


@triton.jit
def _with_channel_gate(
    through_state: tl.tuple, q: tl.tensor, k: tl.tensor, g: tl.tensor, factors: tl.tuple, d_pairs: tl.tensor,
    entry: tl.tensor, cfg: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """dQ, dK without dW's part, dW, and dg without the chunk's whole decay. The pair decay is factored."""
    d_q, d_k, d_w = through_state
    q_norm, k_norm, writing, own = factors
    row, column = tl.arange(0, cfg.chunk)[:, None], tl.arange(0, cfg.chunk)[None, :]
    g = gates.summable(g, cfg)
    before, after = gates.span_sums(column <= row, g, cfg), gates.span_sums(column > row, g, cfg)
    d_q, d_w = d_q * tl.exp2(before) * q_norm, d_w * tl.exp2(after)
    reading = d_q * q
    if cfg.is_delta:
        d_k = d_k * tl.exp2(before) * -k_norm
        reading += d_k * k
    carried = narrow(d_w * k * writing, cfg)
    totals = d_q + own * writing * k, d_k, d_w + own * q, reading
    if tl.min(before) >= gates.MILD:
        middle = (before - after) * 0.5
        d_scores, d_overlaps = _load_pairs(d_pairs, entry, cfg)
        totals = _add_pairs(totals, d_scores, d_overlaps, q, k, writing, tl.exp2(middle), tl.exp2(-middle), cfg)
    else:
        for level in tl.range(cfg.chunk.bit_length() - 1, num_stages=1, disable_licm=True):
            pairs, decays = (row ^ column) >> level == 1, gates.level_factors(g, level, cfg)
            all_scores, all_overlaps = _load_pairs(d_pairs, entry, cfg)
            own_scores, own_overlaps = tl.where(pairs, all_scores, 0.0), tl.where(pairs, all_overlaps, 0.0)
            totals = _add_pairs(totals, own_scores, own_overlaps, q, k, writing, decays, decays, cfg)
    d_q, d_k, d_w, d_running = totals
    return d_q, d_k, d_w, gates.suffix_sums(d_running, product(tl.where(column < row, 1.0, 0.0), carried, cfg), cfg)


@triton.jit
def _of_one_head(
    key_side: tl.tuple, value_side: tl.tuple, gate_inputs: gates.Inputs, place: tl.tuple, kept: tl.tuple,
    buffers: tl.tuple, part: tl.tensor, cfg: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """A value head's share of dQ and dK, for one block of keys. Also stores its sums, and its gates' gradients."""
    q_rows, q_stride, k_rows, k_stride, keys = key_side
    columns, d_pairs, token_sums, gate_sums, d_log_decay, d_log_decay_strides = buffers
    batch, token, head, count = place
    entry = value_side[6]
    d_q, d_k, d_w, d_decay = _state_gradients(value_side, kept, keys, cfg)
    q = load_rows(q_rows, q_stride, count, keys, cfg.key_size, cfg)
    k = load_rows(k_rows, k_stride, count, keys, cfg.key_size, cfg)
    strength, _ = gates.load_beta(gate_inputs, place, cfg)
    d_decay *= tl.load(scratch.column_start(columns, entry, scratch.DECAY, cfg) + keys)
    if cfg.gate == "channel":
        g, by_raw, by_rate = gates.load_gates(gate_inputs, place, keys, cfg)
        k_norm = tl.load(column_at(columns, entry, scratch.KEY_NORM, cfg))
        factors = (
            tl.load(column_at(columns, entry, scratch.QUERY_NORM, cfg))[:, None], k_norm[:, None],
            (strength * k_norm)[:, None], tl.load(token_sums_at(token_sums, entry, 0, RUNNING, cfg))[:, None],
        )  # fmt: skip
        d_q, d_k, d_w, d_g = _with_channel_gate((d_q, d_k, d_w), q, k, g, factors, d_pairs, entry, cfg)
        d_k, d_beta, d_g = d_k + d_w * factors[2], tl.sum(d_w * k, 1) * k_norm, d_g + d_decay[None, :]
        first = corner(d_log_decay, d_log_decay_strides, batch, token, head)
        store_rows(first, d_log_decay_strides[1], count, keys, cfg.key_size, d_g * by_raw, cfg)
        gates.store_sums(gate_sums, entry, keys, d_g * by_rate, d_g * by_raw, cfg.keys)
    else:
        d_q *= tl.load(column_at(columns, entry, scratch.QUERY_IN, cfg))[:, None]
        d_w *= tl.load(column_at(columns, entry, scratch.KEY_OUT_PER_BETA, cfg))[:, None]
        reading, d_beta = d_q * q, tl.sum(d_w * k, 1)
        if cfg.is_delta:
            d_k *= -tl.load(column_at(columns, entry, scratch.KEY_IN, cfg))[:, None]
            reading += d_k * k
        if cfg.gate == "head":
            whole = tl.where(tl.arange(0, cfg.chunk) == cfg.chunk - 1, tl.sum(d_decay), 0.0)  # G_C is the last G
            tl.store(token_sums_at(token_sums, entry, part, RUNNING, cfg), tl.sum(reading, 1) + whole)
            tl.store(token_sums_at(token_sums, entry, part, CARRIED, cfg), d_beta * strength)
        d_scores, d_overlaps = _load_pairs(d_pairs, entry, cfg)
        d_k = product(tl.trans(d_scores), q, cfg, d_k + d_w * strength[:, None])
        d_q = product(d_scores, k, cfg, d_q)
        if cfg.is_delta:
            d_k += product(d_overlaps, k, cfg) + product(tl.trans(d_overlaps), k, cfg)
    if cfg.is_delta:
        d_beta = tl.where(strength > finishing.CLEAR_BETA, 0.0, d_beta)
    tl.store(token_sums_at(token_sums, entry, part, BETA, cfg), d_beta)
    return d_q, d_k


@kernel("seqmix_chunked_key_gradients", "sequences", "total", "heads", "group")
def key_gradients(
    q: tl.tensor, q_strides: tl.tuple, k: tl.tensor, k_strides: tl.tuple, v: tl.tensor, v_strides: tl.tuple,
    gate_inputs: gates.Inputs,
    d_out: tl.tensor, d_out_strides: tl.tuple, d_v: tl.tensor, d_v_strides: tl.tuple,
    columns: tl.tensor, saved_v_new: tl.tensor, d_pairs: tl.tensor, token_sums: tl.tensor, states: tl.tensor,
    d_states: tl.tensor, d_queries: tl.tensor, d_keys: tl.tensor, d_log_decay: tl.tensor, d_log_decay_strides: tl.tuple,
    gate_sums: tl.tensor, cu_seqlens: tl.tensor, sequences: tl.tensor, total: tl.tensor, heads: tl.tensor,
    group: tl.tensor, cfg: tl.constexpr,
) -> None:  # fmt: skip
    """The gradients of q and k are contiguous. They are per value head, unless a program `sums_group`."""
    members = group if cfg.sums_group else 1
    part, program, shares = (
        1 + tl.program_id(0) % (cfg.parts - 1),
        tl.program_id(0) // (cfg.parts - 1),
        heads // members,
    )
    tile_id, first_head = program // shares, program % shares * members
    batch, token, count = find_chunk((cu_seqlens, sequences, total), tile_id, cfg)
    if count > 0:
        keys = (part - 1) * cfg.key_block + tl.arange(0, cfg.key_block)
        q, k = (
            corner(q, q_strides, batch, token, first_head // group),
            corner(k, k_strides, batch, token, first_head // group),
        )
        key_side, kept = (q, q_strides[1], k, k_strides[1], keys), (saved_v_new, states, d_states)
        tensors = d_out, d_out_strides, d_v, d_v_strides, v, v_strides
        buffers = columns, d_pairs, token_sums, gate_sums, d_log_decay, d_log_decay_strides
        d_q = tl.zeros([cfg.chunk, cfg.key_block], tl.float32)
        d_k = d_q
        for member in tl.range(members, disable_licm=True):
            head = first_head + member
            place = batch, token, head, count
            value_side = _value_side(tensors, place, tile_id.to(tl.int64) * heads + head, cfg)
            own_q, own_k = _of_one_head(key_side, value_side, gate_inputs, place, kept, buffers, part, cfg)
            if cfg.sums_group:
                d_q, d_k = d_q + own_q, d_k + own_k
            else:
                d_q, d_k = own_q, own_k
        at = ((batch * total + token) * shares + program % shares) * cfg.key_size
        store_rows(d_queries + at, shares * cfg.key_size, count, keys, cfg.key_size, d_q, cfg)
        store_rows(d_keys + at, shares * cfg.key_size, count, keys, cfg.key_size, d_k, cfg)
