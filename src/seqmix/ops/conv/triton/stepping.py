"""The causal convolution's kernels that write a pool. A program holds one sequence's state for a block of channels."""

import triton
import triton.language as tl

from seqmix.ops.conv.triton.kernels import activated, load_parameters, load_row, weighted
from seqmix.runtime.triton.fills import clear_padding
from seqmix.runtime.triton.launch import kernel
from seqmix.runtime.triton.sequences import span
from seqmix.runtime.triton.slots import own_slots, snapshot_at, store_slot


@triton.jit
def _assign(channels: tl.tensor, cfg: tl.constexpr) -> tl.tuple:
    """This program's sequence and channels."""
    blocks, program = tl.cdiv(channels, cfg.channels), tl.program_id(0)
    return program // blocks, (program % blocks * cfg.channels + tl.arange(0, cfg.channels)).to(tl.int64)


@triton.jit
def _store_state(
    state: tl.tensor, strides: tl.tuple, slot: tl.tensor, rows: tl.tuple, inside: tl.tensor, cfg: tl.constexpr
) -> None:
    if slot >= 0:
        for i in tl.static_range(cfg.kept):
            tl.store(state + slot * strides[0] + i * strides[1], rows[i], inside)


@triton.jit
def _state_after(count: tl.tensor, source: tl.tuple, inside: tl.tensor, cfg: tl.constexpr) -> tl.tuple:
    """The last tokens before token `count`. Those before the sequence come from the state in the slot `first`."""
    x, stride, state, state_strides, first = source
    rows = ()
    for i in tl.static_range(cfg.kept):
        token = tl.cast(count, tl.int64) - cfg.kept + i
        at = state + first * state_strides[0] + (token + cfg.kept) * state_strides[1]
        rows += (load_row(x + token * stride, inside, token >= 0) + load_row(at, inside, (token < 0) & (first >= 0)),)
    return rows


@kernel("seqmix_conv_step", "sequences", "total", "pool_size", "walkers")
def convolve_step(
    x: tl.tensor, strides: tl.tuple, weight: tl.tensor, bias: tl.tensor, state: tl.tensor, state_strides: tl.tuple,
    out: tl.tensor, slots: tl.tensor, initial_slots: tl.tensor, pool_size: tl.tensor, token_slots: tl.tensor,
    padded: tl.tuple, padded_axes: tl.tuple, walkers: tl.tensor, cu_seqlens: tl.tensor, sequences: tl.tensor,
    total: tl.tensor, channels: tl.tensor, cfg: tl.constexpr,
) -> None:  # fmt: skip
    layout = cu_seqlens, sequences, total
    if padded is not None:
        if tl.program_id(0) >= walkers:
            clear_padding(padded, padded_axes, layout, tl.program_id(0) - walkers)
            return
    sequence, channel = _assign(channels, cfg)
    batch, start, length = span(layout, sequence)
    first, own = own_slots((slots, initial_slots, pool_size), sequence, length)
    inside = channel < channels
    weights, offset = load_parameters(weight, bias, channel, inside, cfg)
    state += channel * state_strides[2]
    rows = ()
    for i in tl.static_range(cfg.kept):
        rows += (load_row(state + first * state_strides[0] + i * state_strides[1], inside, first >= 0),)
    tl.debug_barrier()  # every thread has read the state before any overwrites it
    for token in range(start, start + length):
        history = rows + (load_row(x + batch * strides[0] + token * strides[1] + channel, inside, True),)  # noqa: RUF005
        window, position = (), batch * total + token
        for i in tl.static_range(cfg.width):
            window += (history[cfg.kept - (cfg.width - 1 - i) * cfg.dilation],)
        y = activated(weighted(offset, weights, window, cfg), cfg)
        tl.store(out + position * channels + channel, tl.where(own >= 0, y, 0.0), inside)
        rows, target = history[1:], store_slot(token_slots, own, position, token == start + length - 1, pool_size)
        _store_state(state, state_strides, target, rows, inside, cfg)


@kernel("seqmix_conv_store_states", "sequences", "total", "pool_size", "snapshots")
def store_states(
    x: tl.tensor, x_strides: tl.tuple, state: tl.tensor, state_strides: tl.tuple, slots: tl.tensor,
    initial_slots: tl.tensor, pool_size: tl.tensor, snapshot_counts: tl.tensor, snapshot_slots: tl.tensor,
    snapshots: tl.tensor, cu_seqlens: tl.tensor, sequences: tl.tensor, total: tl.tensor, channels: tl.tensor,
    cfg: tl.constexpr,
) -> None:  # fmt: skip
    """After a prefill, whose tiles have all read the pool by then."""
    sequence, channel = _assign(channels, cfg)
    batch, start, length = span((cu_seqlens, sequences, total), sequence)
    first, own = own_slots((slots, initial_slots, pool_size), sequence, length)
    inside = channel < channels
    state += channel * state_strides[2]
    source = x + batch * x_strides[0] + start * x_strides[1] + channel, x_strides[1], state, state_strides, first
    last = _state_after(length, source, inside, cfg)
    if snapshot_counts is not None:
        for number in range(snapshots):
            count, slot = snapshot_at(
                (snapshot_counts, snapshot_slots, snapshots), sequence, number, own, length, pool_size
            )
            _store_state(state, state_strides, slot, _state_after(count, source, inside, cfg), inside, cfg)
    tl.debug_barrier()
    _store_state(state, state_strides, own, last, inside, cfg)
