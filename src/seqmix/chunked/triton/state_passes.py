"""The state passes over the chunks of a sequence. With Q, K and W carrying their decays to the chunk's edges:

    forward     E = T (V - K S)             O = Q S + P E       S' = y S + W^T E
    backward    dV = T^T (P^T dO + W D)                         dS = y D + Q^T dO - K^T dV

Linear attention has no T, and no terms with K. The state is held transposed, [V, K], in float32. Each result is then
the next product's left operand straight from registers, and programs that own different value channels share nothing.
`seqmix.chunked.shared_triton.splitting` describes the transitions.
"""

import triton
import triton.language as tl

from seqmix.chunked.shared_triton.gates import load_skip
from seqmix.chunked.shared_triton.splitting import transition_at
from seqmix.chunked.shared_triton.states import load_state, store_snapshots, store_state
from seqmix.chunked.shared_triton.tiles import corner, load_rows, narrow, product
from seqmix.chunked.triton import scratch
from seqmix.chunked.triton.scratch import column_at, square_at
from seqmix.runtime.triton.launch import kernel
from seqmix.runtime.triton.sequences import first_tile_id, locate, span
from seqmix.runtime.triton.slots import own_slots


@triton.jit
def _assign(
    layout: tl.tuple, segment_tokens: tl.tensor, heads: tl.tensor, transitions: tl.tensor, cfg: tl.constexpr
) -> tl.tuple:
    """This program's sequence or segment (`segment`), sequence, head, value channels and range of chunks."""
    blocks = tl.cdiv(cfg.values + cfg.keys if transitions is not None and cfg.is_delta else cfg.values, cfg.value_block)
    program = tl.program_id(0)
    block, head, segment = program % blocks, program // blocks % heads, program // blocks // heads
    if segment_tokens is None:
        sequence, begin = segment, 0
    else:
        sequence, number = locate(layout, segment, segment_tokens)
        begin = number * (segment_tokens // cfg.chunk)
    _, _, length = span(layout, sequence)
    end = tl.cdiv(length, cfg.chunk)
    if segment_tokens is not None:
        end = tl.minimum(end, begin + segment_tokens // cfg.chunk)
    return segment.to(tl.int64), sequence, head, block * cfg.value_block + tl.arange(0, cfg.value_block), begin, end


@triton.jit
def _identity(values: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    """A transition's first state: zeros, and the identity in the channels that find F."""
    return tl.where(values[:, None] - cfg.values == tl.arange(0, cfg.keys)[None, :], 1.0, 0.0)


@triton.jit
def _load_operands(
    source: tl.tuple, entry: tl.tensor, offset: tl.tensor, count: tl.tensor, cfg: tl.constexpr
) -> tl.tuple:
    """The tiles [C, K] that the factors QUERY_IN, KEY_IN and KEY_OUT complete."""
    q, q_stride, k, k_stride, operands = source
    keys = tl.arange(0, cfg.keys)
    if cfg.gate == "channel":
        q_in = tl.load(scratch.operand_at(operands, entry, scratch.QUERY_IN, keys, cfg))
        k_out = tl.load(scratch.operand_at(operands, entry, scratch.KEY_OUT, keys, cfg))
        k_in = tl.load(scratch.operand_at(operands, entry, scratch.KEY_IN, keys, cfg)) if cfg.is_delta else k_out
    else:
        q_in = load_rows(q + offset * q_stride, q_stride, count, keys, cfg.key_size, cfg)
        k_in = load_rows(k + offset * k_stride, k_stride, count, keys, cfg.key_size, cfg)
        k_out = k_in
    return q_in, k_in, k_out


@triton.jit
def _decayed(state: tl.tensor, columns: tl.tensor, entry: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    # Loaded as a vector even where it is one number, because only vectors are fetched ahead of the loop.
    if cfg.gate == "channel":
        state *= tl.load(scratch.column_start(columns, entry, scratch.DECAY, cfg) + tl.arange(0, cfg.keys))[None, :]
    elif cfg.gate == "head":
        copies = tl.arange(0, cfg.value_block) % cfg.keys
        state *= tl.load(scratch.column_start(columns, entry, scratch.DECAY, cfg) + copies)[:, None]
    return state


@triton.jit
def _columns_at(
    first: tl.tensor, stride: tl.tensor, count: tl.tensor, values: tl.tensor, cfg: tl.constexpr
) -> tl.tuple:
    """The addresses and mask of a transposed tile [values, C] of a tensor shaped like v."""
    token = tl.arange(0, cfg.chunk)[None, :]
    return first + (token * stride + values[:, None]), (token < count) & (values[:, None] < cfg.value_size)


@triton.jit
def _store_transition(
    transitions: tl.tensor, index: tl.tensor, values: tl.tensor, state: tl.tensor, columns: tl.tensor,
    entries: tl.tuple, cfg: tl.constexpr,
) -> None:  # fmt: skip
    """`entries` is the range (first, end, step) of the segment's chunks in scratch memory."""
    tl.store(transition_at(transitions, index, values, cfg), state, values[:, None] < cfg.values + cfg.keys)
    if not cfg.is_delta:
        if tl.min(values) == 0:
            decay = tl.full([cfg.keys], 1.0, tl.float32)
            for entry in tl.range(entries[0], entries[1], entries[2], num_stages=4):
                decay *= tl.load(scratch.column_start(columns, entry, scratch.DECAY, cfg) + tl.arange(0, cfg.keys))
            tl.store(transition_at(transitions, index, cfg.values + tl.arange(0, 1), cfg), decay[None, :])


@kernel(
    "seqmix_chunked_forward_state_pass",
    "sequences",
    "total",
    "heads",
    "group",
    "segment_tokens",
    "pool_size",
    "snapshots",
)
def forward_state_pass(
    q: tl.tensor, q_strides: tl.tuple, k: tl.tensor, k_strides: tl.tuple, v: tl.tensor, v_strides: tl.tuple,
    skip: tl.tensor, skip_strides: tl.tuple, squares: tl.tensor, columns: tl.tensor, operands: tl.tensor,
    first: tl.tensor, first_strides: tl.tuple, last: tl.tensor, last_strides: tl.tuple, transitions: tl.tensor,
    out: tl.tensor, out_strides: tl.tuple, states: tl.tensor, saved_v_new: tl.tensor, segment_tokens: tl.tensor,
    slots: tl.tensor, initial_slots: tl.tensor, pool_size: tl.tensor,
    snapshot_counts: tl.tensor, snapshot_slots: tl.tensor, snapshots: tl.tensor, skipped: tl.tensor,
    cu_seqlens: tl.tensor, sequences: tl.tensor, total: tl.tensor, heads: tl.tensor, group: tl.tensor,
    cfg: tl.constexpr,
) -> None:  # fmt: skip
    """Carry the states `first` forward. Writes whichever of last, transitions, out, states and v_new are given."""
    layout = cu_seqlens, sequences, total
    segment, sequence, head, values, begin, end = _assign(layout, segment_tokens, heads, transitions, cfg)
    batch, start, length = span(layout, sequence)
    if skipped is not None:
        if length == skipped:
            return
    ends_here = (end == tl.cdiv(length, cfg.chunk)) & ((begin < end) | (begin == 0))
    first_slot, own = own_slots((slots, initial_slots, pool_size), sequence, length)
    taken, owner = (snapshot_counts, snapshot_slots, snapshots), (sequence, own, length, pool_size)
    if transitions is None:
        state = load_state(first, first_strides, first_slot if segment_tokens is None else segment, head, values, cfg)
    else:
        state, end = (
            _identity(values, cfg),
            tl.where(ends_here, begin, end),
        )  # the last segment's transition is not needed
    q, k = corner(q, q_strides, batch, start, head // group), corner(k, k_strides, batch, start, head // group)
    source = q, q_strides[1], k, k_strides[1], operands
    tile_id = first_tile_id(layout, sequence, cfg.chunk).to(tl.int64)
    for number in range(begin, end):
        entry, count = (tile_id + number) * heads + head, length - number * cfg.chunk
        offset = tl.cast(number, tl.int64) * cfg.chunk
        store_snapshots(last, last_strides, taken, owner, number, head, values, state, cfg)
        q_in, k_in, k_out = _load_operands(source, entry, offset, count, cfg)
        at, mask = _columns_at(corner(v, v_strides, batch, start + offset, head), v_strides[1], count, values, cfg)
        rounded, v_new = narrow(state, cfg), tl.load(at, mask, other=0.0).to(tl.float32)
        if cfg.is_delta:
            factors = tl.load(column_at(columns, entry, scratch.KEY_IN, cfg))[None, :]
            v_new -= product(rounded, tl.trans(k_in), cfg) * factors
        if out is not None:
            factors = tl.load(column_at(columns, entry, scratch.QUERY_IN, cfg))[None, :]
            o = product(rounded, tl.trans(q_in), cfg) * factors
            if skip is not None:
                o += v_new * load_skip(skip, skip_strides, head, values, cfg)[:, None]
        if states is not None:
            tl.store(scratch.state_at(states, entry, values, tl.arange(0, cfg.keys), cfg), rounded)
        if cfg.is_delta:
            v_new = scratch.solve(v_new, tl.trans(tl.load(square_at(squares, entry, scratch.INVERSE, cfg))), cfg)
        if out is not None:
            o = product(narrow(v_new, cfg), tl.trans(tl.load(square_at(squares, entry, scratch.SCORES, cfg))), cfg, o)
        written = narrow(v_new * tl.load(column_at(columns, entry, scratch.KEY_OUT, cfg))[None, :], cfg)
        state = product(written, k_out, cfg, _decayed(state, columns, entry, cfg))
        if saved_v_new is not None:
            tl.store(scratch.v_new_at(saved_v_new, entry, values, cfg), narrow(v_new, cfg))
        if out is not None:
            first_out = corner(out, out_strides, batch, start + offset, head)
            tl.store(_columns_at(first_out, out_strides[1], count, values, cfg)[0], o, mask)
    if transitions is not None:
        entries = (tile_id + begin) * heads + head, (tile_id + end) * heads + head, heads
        _store_transition(transitions, segment * heads + head, values, state, columns, entries, cfg)
    elif ends_here:
        store_snapshots(last, last_strides, taken, owner, end, head, values, state, cfg)
        store_state(last, last_strides, own, head, values, state, cfg)


@kernel("seqmix_chunked_backward_state_pass", "sequences", "total", "heads", "group", "segment_tokens")
def backward_state_pass(
    q: tl.tensor, q_strides: tl.tuple, k: tl.tensor, k_strides: tl.tuple, d_out: tl.tensor, d_out_strides: tl.tuple,
    skip: tl.tensor, skip_strides: tl.tuple, squares: tl.tensor, columns: tl.tensor, operands: tl.tensor,
    first: tl.tensor, first_strides: tl.tuple, last: tl.tensor, last_strides: tl.tuple, transitions: tl.tensor,
    d_v: tl.tensor, d_v_strides: tl.tuple, d_states: tl.tensor, segment_tokens: tl.tensor,
    cu_seqlens: tl.tensor, sequences: tl.tensor, total: tl.tensor, heads: tl.tensor, group: tl.tensor,
    cfg: tl.constexpr,
) -> None:  # fmt: skip
    """Carry the state gradients `first` back. `d_states` gets the gradient of each chunk's leaving state."""
    layout = cu_seqlens, sequences, total
    segment, sequence, head, values, begin, end = _assign(layout, segment_tokens, heads, transitions, cfg)
    batch, start, length = span(layout, sequence)
    if transitions is None:
        d_state = load_state(first, first_strides, segment, head, values, cfg)
    else:
        d_state, end = _identity(values, cfg), tl.where(begin == 0, 0, end)
    q, k = corner(q, q_strides, batch, start, head // group), corner(k, k_strides, batch, start, head // group)
    source = q, q_strides[1], k, k_strides[1], operands
    tile_id = first_tile_id(layout, sequence, cfg.chunk).to(tl.int64)
    for step in range(end - begin):
        number = end - 1 - step
        entry, count = (tile_id + number) * heads + head, length - number * cfg.chunk
        offset = tl.cast(number, tl.int64) * cfg.chunk
        q_in, k_in, k_out = _load_operands(source, entry, offset, count, cfg)
        first_d_out = corner(d_out, d_out_strides, batch, start + offset, head)
        at, mask = _columns_at(first_d_out, d_out_strides[1], count, values, cfg)
        d_o, rounded = tl.load(at, mask, other=0.0), narrow(d_state, cfg)
        factors = tl.load(column_at(columns, entry, scratch.KEY_OUT, cfg))[None, :]
        d_value = product(rounded, tl.trans(k_out), cfg) * factors
        if skip is not None:
            d_value += d_o * load_skip(skip, skip_strides, head, values, cfg)[:, None]
        if d_states is not None:
            tl.store(scratch.state_at(d_states, entry, values, tl.arange(0, cfg.keys), cfg), rounded)
        d_value = product(d_o, tl.load(square_at(squares, entry, scratch.SCORES, cfg)), cfg, d_value)
        if cfg.is_delta:
            d_value = scratch.solve(d_value, tl.load(square_at(squares, entry, scratch.INVERSE, cfg)), cfg)
        read = narrow(d_o * tl.load(column_at(columns, entry, scratch.QUERY_IN, cfg))[None, :], cfg)
        d_state = product(read, q_in, cfg, _decayed(d_state, columns, entry, cfg))
        if cfg.is_delta:
            recalled = narrow(d_value * -tl.load(column_at(columns, entry, scratch.KEY_IN, cfg))[None, :], cfg)
            d_state = product(recalled, k_in, cfg, d_state)
        if d_v is not None:
            first_d_v = corner(d_v, d_v_strides, batch, start + offset, head)
            tl.store(_columns_at(first_d_v, d_v_strides[1], count, values, cfg)[0], d_value, mask)
    if transitions is not None:
        entries = (tile_id + begin) * heads + head, (tile_id + end) * heads + head, heads
        _store_transition(transitions, segment * heads + head, values, d_state, columns, entries, cfg)
    elif begin == 0:
        store_state(last, last_strides, sequence.to(tl.int64), head, values, d_state, cfg)
