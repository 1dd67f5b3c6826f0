"""The delta rule's walks over the chunks of a sequence. With Q, K and W carrying their decays to the chunk's edges:

    forward     E = T (V - K S)             O = Q S + P E       S' = y S + W^T E
    backward    dV = T^T (P^T dO + W D)                         dS = y D + Q^T dO - K^T dV

The state is held transposed, [V, K], in float32. Each result is then the next product's left operand straight from
registers, and programs that own different value channels share nothing. `seqmix.chunked.splitting` describes the maps.
"""

import triton
import triton.language as tl

from seqmix.chunked.splitting import assign, edge_state, first_state, map_at
from seqmix.chunked.tiles import corner, load_rows, narrow, product
from seqmix.ops.delta.triton import tiles
from seqmix.ops.delta.triton.tiles import column_at, square_at
from seqmix.runtime.triton.launch import kernel
from seqmix.runtime.triton.sequences import first_tile_id, span


@triton.jit
def _load_operands(
    source: tl.tuple, entry: tl.tensor, offset: tl.tensor, count: tl.tensor, cfg: tl.constexpr
) -> tl.tuple:
    """The tiles [C, K] that the factors QUERY_IN, KEY_IN and KEY_OUT complete."""
    q, q_stride, k, k_stride, operands = source
    keys = tl.arange(0, cfg.keys)
    if cfg.gate == "channel":
        q_in = tl.load(tiles.operand_at(operands, entry, tiles.QUERY_IN, keys, cfg))
        k_in = tl.load(tiles.operand_at(operands, entry, tiles.KEY_IN, keys, cfg))
        k_out = tl.load(tiles.operand_at(operands, entry, tiles.KEY_OUT, keys, cfg))
    else:
        q_in = load_rows(q + offset * q_stride, q_stride, count, keys, cfg.key_size, cfg)
        k_in = load_rows(k + offset * k_stride, k_stride, count, keys, cfg.key_size, cfg)
        k_out = k_in
    return q_in, k_in, k_out


@triton.jit
def _decayed(state: tl.tensor, columns: tl.tensor, entry: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    # Loaded as a vector even where it is one number, because only vectors are fetched ahead of the loop.
    if cfg.gate == "channel":
        state *= tl.load(tiles.column_start(columns, entry, tiles.DECAY, cfg) + tl.arange(0, cfg.keys))[None, :]
    elif cfg.gate == "head":
        copies = tl.arange(0, cfg.value_block) % cfg.keys
        state *= tl.load(tiles.column_start(columns, entry, tiles.DECAY, cfg) + copies)[:, None]
    return state


@triton.jit
def _columns_at(
    first: tl.tensor, stride: tl.tensor, count: tl.tensor, values: tl.tensor, cfg: tl.constexpr
) -> tl.tuple:
    """The addresses and mask of a transposed tile [values, C] of a tensor shaped like v."""
    token = tl.arange(0, cfg.chunk)[None, :]
    return first + (token * stride + values[:, None]), (token < count) & (values[:, None] < cfg.value_size)


@triton.jit
def _store_last(
    state: tl.tensor, last: tl.tensor, maps: tl.tensor, piece_index: tl.tensor, sequence_index: tl.tensor,
    values: tl.tensor, ends_here: tl.tensor, cfg: tl.constexpr,
) -> None:  # fmt: skip
    if maps is not None:
        tl.store(map_at(maps, piece_index, values, cfg), state, values[:, None] < cfg.values + cfg.keys)
    if last is not None:
        if ends_here:
            at, mask = edge_state(last, sequence_index, values, cfg)
            tl.store(at, state, mask)


@kernel("seqmix_delta_sweep", "sequences", "total", "heads", "group", "segment")
def sweep(
    q: tl.tensor, q_strides: tl.tuple, k: tl.tensor, k_strides: tl.tuple, v: tl.tensor, v_strides: tl.tuple,
    squares: tl.tensor, columns: tl.tensor, operands: tl.tensor, first: tl.tensor, last: tl.tensor, maps: tl.tensor,
    out: tl.tensor, out_strides: tl.tuple, states: tl.tensor, errors: tl.tensor, segment: tl.tensor,
    cu_seqlens: tl.tensor, sequences: tl.tensor, total: tl.tensor, heads: tl.tensor, group: tl.tensor,
    cfg: tl.constexpr,
) -> None:  # fmt: skip
    """Walk forward from the states `first`. Writes whichever of last, maps, out, states and errors are given."""
    layout = cu_seqlens, sequences, total
    piece, sequence, head, values, begin, end = assign(layout, segment, heads, maps, cfg)
    batch, start, length = span(layout, sequence)
    ends_here = (end == tl.cdiv(length, cfg.chunk)) & ((begin < end) | (begin == 0))
    if maps is not None:
        end = tl.where(ends_here, begin, end)  # no segment follows, so none needs this map
    q, k = corner(q, q_strides, batch, start, head // group), corner(k, k_strides, batch, start, head // group)
    source = q, q_strides[1], k, k_strides[1], operands
    tile_id = first_tile_id(layout, sequence, cfg.chunk).to(tl.int64)
    state = first_state(first, piece * heads + head, values, cfg)
    for number in range(begin, end):
        entry, count = (tile_id + number) * heads + head, length - number * cfg.chunk
        offset = tl.cast(number, tl.int64) * cfg.chunk
        q_in, k_in, k_out = _load_operands(source, entry, offset, count, cfg)
        at, mask = _columns_at(corner(v, v_strides, batch, start + offset, head), v_strides[1], count, values, cfg)
        rounded = narrow(state, cfg)
        recalled = (
            product(rounded, tl.trans(k_in), cfg) * tl.load(column_at(columns, entry, tiles.KEY_IN, cfg))[None, :]
        )
        residual = tl.load(at, mask, other=0.0).to(tl.float32) - recalled
        if out is not None:
            o = product(rounded, tl.trans(q_in), cfg) * tl.load(column_at(columns, entry, tiles.QUERY_IN, cfg))[None, :]
        if states is not None:
            tl.store(tiles.state_at(states, entry, values, tl.arange(0, cfg.keys), cfg), rounded)
        error = tiles.solve(residual, tl.trans(tl.load(square_at(squares, entry, tiles.INVERSE, cfg))), cfg)
        if out is not None:
            o = product(narrow(error, cfg), tl.trans(tl.load(square_at(squares, entry, tiles.SCORES, cfg))), cfg, o)
        written = narrow(error * tl.load(column_at(columns, entry, tiles.KEY_OUT, cfg))[None, :], cfg)
        state = product(written, k_out, cfg, _decayed(state, columns, entry, cfg))
        if errors is not None:
            tl.store(tiles.errors_at(errors, entry, values, cfg), narrow(error, cfg))
        if out is not None:
            at, _ = _columns_at(
                corner(out, out_strides, batch, start + offset, head), out_strides[1], count, values, cfg
            )
            tl.store(at, o, mask)
    _store_last(state, last, maps, piece * heads + head, sequence.to(tl.int64) * heads + head, values, ends_here, cfg)


@kernel("seqmix_delta_reverse_sweep", "sequences", "total", "heads", "group", "segment")
def reverse_sweep(
    q: tl.tensor, q_strides: tl.tuple, k: tl.tensor, k_strides: tl.tuple, d_out: tl.tensor, d_out_strides: tl.tuple,
    squares: tl.tensor, columns: tl.tensor, operands: tl.tensor, first: tl.tensor, last: tl.tensor, maps: tl.tensor,
    d_v: tl.tensor, d_v_strides: tl.tuple, d_states: tl.tensor, segment: tl.tensor,
    cu_seqlens: tl.tensor, sequences: tl.tensor, total: tl.tensor, heads: tl.tensor, group: tl.tensor,
    cfg: tl.constexpr,
) -> None:  # fmt: skip
    """Walk backward from the state gradients `first`. `d_states` gets the gradient of each chunk's leaving state."""
    layout = cu_seqlens, sequences, total
    piece, sequence, head, values, begin, end = assign(layout, segment, heads, maps, cfg)
    batch, start, length = span(layout, sequence)
    if maps is not None:
        end = tl.where(begin == 0, 0, end)
    q, k = corner(q, q_strides, batch, start, head // group), corner(k, k_strides, batch, start, head // group)
    source = q, q_strides[1], k, k_strides[1], operands
    tile_id = first_tile_id(layout, sequence, cfg.chunk).to(tl.int64)
    d_state = first_state(first, piece * heads + head, values, cfg)
    for step in range(end - begin):
        number = end - 1 - step
        entry, count = (tile_id + number) * heads + head, length - number * cfg.chunk
        offset = tl.cast(number, tl.int64) * cfg.chunk
        q_in, k_in, k_out = _load_operands(source, entry, offset, count, cfg)
        at, mask = _columns_at(
            corner(d_out, d_out_strides, batch, start + offset, head), d_out_strides[1], count, values, cfg
        )
        d_o = tl.load(at, mask, other=0.0)
        rounded = narrow(d_state, cfg)
        d_error = (
            product(rounded, tl.trans(k_out), cfg) * tl.load(column_at(columns, entry, tiles.KEY_OUT, cfg))[None, :]
        )
        if d_states is not None:
            tl.store(tiles.state_at(d_states, entry, values, tl.arange(0, cfg.keys), cfg), rounded)
        d_error = product(d_o, tl.load(square_at(squares, entry, tiles.SCORES, cfg)), cfg, d_error)
        d_value = tiles.solve(d_error, tl.load(square_at(squares, entry, tiles.INVERSE, cfg)), cfg)
        read = narrow(d_o * tl.load(column_at(columns, entry, tiles.QUERY_IN, cfg))[None, :], cfg)
        d_state = product(read, q_in, cfg, _decayed(d_state, columns, entry, cfg))
        recalled = narrow(d_value * -tl.load(column_at(columns, entry, tiles.KEY_IN, cfg))[None, :], cfg)
        d_state = product(recalled, k_in, cfg, d_state)
        if d_v is not None:
            at, _ = _columns_at(
                corner(d_v, d_v_strides, batch, start + offset, head), d_v_strides[1], count, values, cfg
            )
            tl.store(at, d_value, mask)
    _store_last(
        d_state, last, maps, piece * heads + head, sequence.to(tl.int64) * heads + head, values, begin == 0, cfg
    )
