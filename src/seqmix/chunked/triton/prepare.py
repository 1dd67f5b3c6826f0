"""The part of the forward that needs no state, for all chunks in parallel.

With W = beta K, and <X, Y>_ij = sum_d X_id Y_jd e^(G_id - G_jd):

    P = lower<Q, W>         L = strict_lower<K, W>          T = (I + L)^-1

The inverse merges diagonal blocks of size 1, 2, 4, ..., so every intermediate is a part of the answer and stays as
small as it. That lets it run in float16, whose three extra bits over bfloat16 it needs.
"""

import triton
import triton.language as tl

from seqmix.chunked.geometry import NORM_EPSILON
from seqmix.chunked.shared_triton import gates
from seqmix.chunked.shared_triton.tiles import corner, find_chunk, load_rows, narrow, product
from seqmix.chunked.triton import scratch
from seqmix.chunked.triton.scratch import column_at, operand_at
from seqmix.runtime.triton.launch import kernel
from seqmix.runtime.triton.sequences import locate, span

EPSILON = tl.constexpr(NORM_EPSILON)


@triton.jit
def _operand(x: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    return x.to(tl.float16) if cfg.dtype == tl.bfloat16 else narrow(x, cfg)


@triton.jit
def _merge(
    inverse: tl.tensor, negated: tl.tensor, differing: tl.tensor, level: tl.constexpr, cfg: tl.constexpr
) -> tl.tensor:
    """From the inverses of the diagonal blocks of size 2^level, those of twice the size: T - T L_corner T."""
    corners = tl.where(differing >> level == 1, negated, 0.0)
    operand = _operand(inverse, cfg)
    left = _operand(tl.dot(operand, corners, input_precision=cfg.precision), cfg)
    return tl.dot(left, operand, inverse, input_precision=cfg.precision)


@triton.jit
def _invert(negated: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    """(I + L)^-1 from -L."""
    differing = tl.arange(0, cfg.chunk)[:, None] ^ tl.arange(0, cfg.chunk)[None, :]
    operand = _operand(negated, cfg)
    if cfg.chunk == 64:
        # Each warp inverts one diagonal block of 16 by itself, at a quarter of the work.
        diagonal = tl.arange(0, 4)[:, None, None, None] == tl.arange(0, 4)[None, None, :, None]
        blocks = tl.sum(tl.where(diagonal, tl.reshape(negated, 4, 16, 4, 16), 0.0), 2).to(tl.float16)
        within = tl.arange(0, 16)[None, :, None] ^ tl.arange(0, 16)[None, None, :]
        small = tl.where(within == 0, 1.0, tl.where(within == 1, blocks.to(tl.float32), 0.0))
        for level in tl.static_range(1, 4):
            small = _merge(small, blocks, within, level, cfg)
        inverse = tl.reshape(tl.where(diagonal, small[:, :, None, :], 0.0), 64, 64)
    else:
        inverse = tl.where(differing == 0, 1.0, tl.where(differing == 1, negated, 0.0))
    for level in tl.static_range(4 if cfg.chunk == 64 else 1, 6):
        if 1 << level < cfg.chunk:
            inverse = _merge(inverse, operand, differing, level, cfg)
    return inverse


@triton.jit
def plain_products(rows: tl.tuple, cfg: tl.constexpr) -> tl.tuple:
    """Q K^T, K K^T, and the squared norms of the rows of Q and K. The compiler drops those that are not used."""
    q, q_stride, k, k_stride, count = rows
    own = tl.arange(0, cfg.chunk)[:, None] == tl.arange(0, cfg.chunk)[None, :]
    qk = tl.zeros([cfg.chunk, cfg.chunk], tl.float32)
    kk, qq = qk, qk
    for first in range(0, cfg.key_size, cfg.key_block):
        keys = first + tl.arange(0, cfg.key_block)
        q_tile = load_rows(q, q_stride, count, keys, cfg.key_size, cfg)
        k_tile = load_rows(k, k_stride, count, keys, cfg.key_size, cfg)
        qk, kk = product(q_tile, tl.trans(k_tile), cfg, qk), product(k_tile, tl.trans(k_tile), cfg, kk)
        qq = product(q_tile, tl.trans(q_tile), cfg, qq)
    return qk, kk, tl.sum(tl.where(own, qq, 0.0), 1), tl.sum(tl.where(own, kk, 0.0), 1)


@triton.jit
def _add_pairs(
    qk: tl.tensor, kk: tl.tensor, pairs: tl.tensor, q: tl.tensor, k: tl.tensor, later: tl.tensor, earlier: tl.tensor,
    cfg: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Add the products of the `pairs` whose decay is later[i] * earlier[j]."""
    written = tl.trans(narrow(k * earlier, cfg))
    qk = tl.where(pairs, product(narrow(q * later, cfg), written, cfg, qk), qk)
    if cfg.is_delta:
        kk = tl.where(pairs, product(narrow(k * later, cfg), written, cfg, kk), kk)
    return qk, kk


@triton.jit
def _decayed_products(
    rows: tl.tuple, gate_inputs: gates.Inputs, place: tl.tuple, operands: tl.tensor, columns: tl.tensor,
    entry: tl.tensor, cfg: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """As `plain_products`, with a decay per channel inside the sums. Also stores the operands and the decay."""
    q, q_stride, k, k_stride, count = rows
    row, column = tl.arange(0, cfg.chunk)[:, None], tl.arange(0, cfg.chunk)[None, :]
    qk = tl.zeros([cfg.chunk, cfg.chunk], tl.float32)
    kk, own = qk, tl.zeros([cfg.chunk], tl.float32)
    q_squares, k_squares = own, own
    for first in tl.range(0, cfg.keys, cfg.key_block, disable_licm=True):
        keys = first + tl.arange(0, cfg.key_block)
        q_tile = load_rows(q, q_stride, count, keys, cfg.key_size, cfg).to(tl.float32)
        k_tile = load_rows(k, k_stride, count, keys, cfg.key_size, cfg).to(tl.float32)
        g, _, _ = gates.load_gates(gate_inputs, place, keys, cfg)
        total, g = tl.sum(g, 0), gates.summable(g, cfg)
        before, after = gates.span_sums(column <= row, g, cfg), gates.span_sums(column > row, g, cfg)
        tl.store(operand_at(operands, entry, scratch.QUERY_IN, keys, cfg), narrow(q_tile * tl.exp2(before), cfg))
        if cfg.is_delta:
            tl.store(operand_at(operands, entry, scratch.KEY_IN, keys, cfg), narrow(k_tile * tl.exp2(before), cfg))
        tl.store(operand_at(operands, entry, scratch.KEY_OUT, keys, cfg), narrow(k_tile * tl.exp2(after), cfg))
        tl.store(scratch.column_start(columns, entry, scratch.DECAY, cfg) + keys, tl.exp2(total))
        own += tl.sum(q_tile * k_tile, 1)
        q_squares += tl.sum(q_tile * q_tile, 1)
        k_squares += tl.sum(k_tile * k_tile, 1)
        if tl.min(total) >= gates.MILD:
            middle = (before - after) * 0.5
            qk, kk = _add_pairs(qk, kk, row > column, q_tile, k_tile, tl.exp2(middle), tl.exp2(-middle), cfg)
        else:
            for level in tl.range(cfg.chunk.bit_length() - 1, num_stages=1, disable_licm=True):
                factors = gates.level_factors(g, level, cfg)
                qk, kk = _add_pairs(qk, kk, (row ^ column) >> level == 1, q_tile, k_tile, factors, factors, cfg)
    return tl.where(row == column, own[:, None], qk), kk, q_squares, k_squares


@triton.jit
def _clear(states: tl.tensor, v_new: tl.tensor, entry: tl.tensor, cfg: tl.constexpr) -> None:
    """No state pass visits a spare tile id. It is zeroed so that all that the operator returns is defined."""
    for first in range(0, cfg.values, 16):
        values = first + tl.arange(0, 16)
        tl.store(scratch.state_at(states, entry, values, tl.arange(0, cfg.keys), cfg), 0.0)
        if v_new is not None:
            tl.store(scratch.v_new_at(v_new, entry, values, cfg), 0.0)


@kernel("seqmix_chunked_prepare", "sequences", "total", "heads")
def prepare(
    q: tl.tensor, q_strides: tl.tuple, k: tl.tensor, k_strides: tl.tuple, scale: tl.tensor,
    gate_inputs: gates.Inputs,
    squares: tl.tensor, columns: tl.tensor, operands: tl.tensor, states: tl.tensor, v_new: tl.tensor,
    cu_seqlens: tl.tensor, sequences: tl.tensor, total: tl.tensor, heads: tl.tensor, group: tl.tensor,
    skipped: tl.tensor, cfg: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes one chunk of one q/k head, whose value heads share its products unless gates are per channel."""
    tile_id, key_head = tl.program_id(0) // (heads // group), tl.program_id(0) % (heads // group)
    if skipped is not None:  # the length of the sequences that the state pass leaves out
        if (
            span((cu_seqlens, sequences, total), locate((cu_seqlens, sequences, total), tile_id, cfg.chunk)[0])[2]
            == skipped
        ):
            return
    batch, token, count = find_chunk((cu_seqlens, sequences, total), tile_id, cfg)
    q, k = corner(q, q_strides, batch, token, key_head), corner(k, k_strides, batch, token, key_head)
    rows = q, q_strides[1], k, k_strides[1], count
    row, column = tl.arange(0, cfg.chunk)[:, None], tl.arange(0, cfg.chunk)[None, :]
    if cfg.gate != "channel":
        qk, kk, q_squares, k_squares = plain_products(rows, cfg)
    for member in tl.range(group, disable_licm=True):
        head = key_head * group + member
        entry = tile_id.to(tl.int64) * heads + head
        place = batch, token, head, count
        strength, _ = gates.load_beta(gate_inputs, place, cfg)
        if cfg.gate == "channel":
            qk, kk, q_squares, k_squares = _decayed_products(rows, gate_inputs, place, operands, columns, entry, cfg)
        if cfg.normalize:
            q_norm, k_norm = scale * tl.rsqrt(q_squares + EPSILON), tl.rsqrt(k_squares + EPSILON)
        else:
            q_norm, k_norm = tl.zeros_like(strength) + scale, tl.zeros_like(strength) + 1.0
        writing = strength * k_norm
        weights, since_start, until_end, decay = writing[None, :], 1.0, 1.0, 1.0
        if cfg.gate == "head":
            g, _, _ = gates.load_gates(gate_inputs, place, None, cfg)
            sums = gates.head_sums(g, cfg)
            since_start, until_end, decay = gates.edge_decays(sums)
            weights *= tl.exp2(gates.pair_exponents(sums, cfg))
        if cfg.gate != "channel":
            tl.store(scratch.column_start(columns, entry, scratch.DECAY, cfg) + tl.arange(0, cfg.keys), decay)
        tl.store(column_at(columns, entry, scratch.QUERY_IN, cfg), q_norm * since_start)
        tl.store(column_at(columns, entry, scratch.KEY_IN, cfg), k_norm * since_start)
        tl.store(column_at(columns, entry, scratch.KEY_OUT, cfg), writing * until_end)
        tl.store(column_at(columns, entry, scratch.KEY_OUT_PER_BETA, cfg), k_norm * until_end)
        tl.store(column_at(columns, entry, scratch.QUERY_NORM, cfg), q_norm)
        tl.store(column_at(columns, entry, scratch.KEY_NORM, cfg), k_norm)
        scores = tl.where(row >= column, qk * weights * q_norm[:, None], 0.0)
        tl.store(scratch.square_at(squares, entry, scratch.SCORES, cfg), narrow(scores, cfg))
        if cfg.is_delta:
            inverse = _invert(tl.where(row > column, kk * weights * -k_norm[:, None], 0.0), cfg)
            tl.store(scratch.square_at(squares, entry, scratch.INVERSE, cfg), _operand(inverse, cfg))
        if states is not None and cu_seqlens is not None:
            if count <= 0:
                _clear(states, v_new, entry, cfg)
