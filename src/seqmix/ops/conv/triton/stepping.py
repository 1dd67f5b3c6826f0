"""The causal convolution's kernels that write a pool. A program holds one sequence's state for a block of channels."""

import triton
import triton.language as tl

from seqmix.ops.conv.triton.kernels import activated, load_parameters, load_row, weighted
from seqmix.runtime.triton.launch import kernel
from seqmix.runtime.triton.sequences import span
from seqmix.runtime.triton.slots import REFUSED, output_for, own_slots, snapshot_at, store_slot, unless_shared


@triton.jit
def _assign(channels: tl.tensor, cfg: tl.constexpr) -> tl.tuple:
    """This program's sequence and channels."""
    blocks, program = tl.cdiv(channels, cfg.channels), tl.program_id(0)
    return program // blocks, (program % blocks * cfg.channels + tl.arange(0, cfg.channels)).to(tl.int64)


@triton.jit
def _store_state(state: tl.tensor, strides: tl.tuple, slot: tl.tensor, rows: tl.tuple, inside: tl.tensor) -> None:
    if slot >= 0:
        for i in tl.static_range(len(rows)):
            tl.store(state + slot * strides[0] + i * tl.cast(strides[1], tl.int64), rows[i], inside)


@triton.jit
def _state_after(count: tl.tensor, source: tl.tuple, inside: tl.tensor, cfg: tl.constexpr) -> tl.tuple:
    """The last tokens before token `count`. Those before the sequence come from the state in the slot `first`.

    A count of 0 stands for a bad one, and gives NaN.
    """
    x, stride, state, state_strides, first = source
    rows = ()
    for i in tl.static_range(cfg.kept):
        token = tl.cast(count, tl.int64) - cfg.kept + i
        at = state + first * state_strides[0] + (token + cfg.kept) * state_strides[1]
        row = load_row(x + token * stride, inside, token >= 0) + load_row(at, inside, (token < 0) & (first >= 0))
        rows += (tl.where(count > 0, row, float("nan")),)
    return rows


@kernel("seqmix_conv_step", "padding_slot", "sequences", "total", "pool_size")
def convolve_step(
    x: tl.tensor, strides: tl.tuple, weight: tl.tensor, bias: tl.tensor, state: tl.tensor, state_strides: tl.tuple,
    out: tl.tensor, slots: tl.tensor, initial_slots: tl.tensor, pool_size: tl.tensor, token_slots: tl.tensor,
    padding_slot: tl.tensor, accepted: tl.tensor, cu_seqlens: tl.tensor, sequences: tl.tensor,
    total: tl.tensor, channels: tl.tensor, cfg: tl.constexpr,
) -> None:  # fmt: skip
    """With `accepted`, a slot has the window that each draft of the last call left, each a row after the one before."""
    layout, offset_in_slot = (cu_seqlens, sequences, total), 0
    held: tl.constexpr = cfg.kept if accepted is None else (cfg.width - 1) * cfg.dilation
    sequence, channel = _assign(channels, cfg)
    batch, start, length = span(layout, sequence)
    first, own = own_slots((slots, initial_slots, pool_size), sequence, length)
    if padding_slot is not None:
        first, own = unless_shared((slots, initial_slots, pool_size), sequences, first, own, padding_slot)
    if accepted is not None:
        offset_in_slot = tl.load(accepted + sequence).to(tl.int64) - 1
        fits = (offset_in_slot >= 0) & (tl.maximum(offset_in_slot, length - 1) <= cfg.kept - held)
        own, first = tl.where(fits | (own < 0), own, REFUSED), tl.where(fits, first, -1)
    inside = channel < channels
    weights, offset = load_parameters(weight, bias, channel, inside, cfg)
    state += channel * state_strides[2]
    rows = ()
    for i in tl.static_range(held):
        at = state + first * state_strides[0] + (offset_in_slot + i) * tl.cast(state_strides[1], tl.int64)
        rows += (load_row(at, inside, first >= 0),)
    tl.debug_barrier()  # every thread has read the state before any overwrites it
    for token in range(start, start + length):
        row = x + batch * strides[0] + tl.cast(token, tl.int64) * strides[1] + channel
        history = rows + (load_row(row, inside, True),)  # noqa: RUF005
        window, position = (), batch * total + token
        for i in tl.static_range(cfg.width):
            window += (history[held - (cfg.width - 1 - i) * cfg.dilation],)
        y = activated(weighted(offset, weights, window, cfg), cfg)
        tl.store(out + position * channels + channel, output_for(own, y), inside)
        rows, target = history[1:], store_slot(token_slots, own, position, token == start + length - 1, pool_size)
        if accepted is None:
            _store_state(state, state_strides, target, rows, inside)
        else:
            _store_state(state + (token - start) * state_strides[1], state_strides, own, rows, inside)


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
        taken = snapshot_counts, snapshot_slots, snapshots
        for into_first in tl.static_range(2):  # a snapshot into the slot that all of them read must come last
            for number in range(snapshots):
                count, slot = snapshot_at(taken, sequence, number, own, length, pool_size)
                if (slot == first).to(tl.int32) == into_first:
                    rows = _state_after(count, source, inside, cfg)
                    tl.debug_barrier()
                    _store_state(state, state_strides, slot, rows, inside)
    tl.debug_barrier()
    _store_state(state, state_strides, own, last, inside)
