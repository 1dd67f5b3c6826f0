"""The scan's kernels, on tensors [planes, time, channels] with any strides and states [sequences, planes, channels].

    forward     h[t] = a[t] h[t-1] + x[t]
    backward    d[t] = a[t+1] d[t+1] + dh[t]      dx[t] = d[t]      da[t] = d[t] h[t-1]      dh[-1] = a[0] d[0]

With `reverse`, t+1 and t-1 change places. The backward reads h as the forward stored it, in the inputs' dtype.
`total` is specialised only on whether 16 divides it, which lets rows load in vectors.
"""

import triton.language as tl

from seqmix.ops.scan.triton.tiles import (
    address,
    assign,
    columns,
    ends_walk,
    load_gates,
    load_state,
    positions,
    scan_tile,
    take_ticket,
)
from seqmix.runtime.triton.launch import kernel


@kernel("seqmix_scan_forward", "sequences", "planes")
def scan_forward(
    gates: tl.tensor, gates_strides: tl.tuple, inputs: tl.tensor, inputs_strides: tl.tuple,
    out: tl.tensor, out_strides: tl.tuple, initial: tl.tensor, final: tl.tensor, board: tl.tensor,
    cu_seqlens: tl.tensor, sequences: tl.tensor, planes: tl.tensor, total: tl.tensor, channels: tl.tensor,
    cfg: tl.constexpr,
) -> None:  # fmt: skip
    layout, program = (cu_seqlens, sequences, total), take_ticket(board, cfg)
    sequence, plane, first_channel, start, length, begin, tiles = assign(layout, program, planes, channels, cfg)
    channel, own = columns(first_channel, cfg.runs, cfg), columns(first_channel, 1, cfg)
    state_at = (sequence * planes + plane) * channels + own
    state = load_state(initial, state_at, own < channels)
    stride = planes * tl.cdiv(channels, cfg.channels)
    if cfg.window > 0:
        board += program.to(tl.int64) * cfg.channels
    for done in tl.range(0, tiles, num_stages=cfg.stages):
        number = begin + done
        first, offsets = positions(number, length, cfg)
        place, mask = (plane, start + first, offsets, channel), (offsets < length - first) & (channel < channels)
        a = load_gates(address(gates, gates_strides, place, cfg), mask, cfg)
        x = tl.load(address(inputs, inputs_strides, place, cfg), mask, other=0.0).to(tl.float32)
        h, state = scan_tile(a, x, state, board, stride, number, cfg)
        tl.store(address(out, out_strides, place, cfg), h, mask)
    if final is not None:
        if ends_walk(begin, tiles, length, cfg):
            tl.store(final + state_at, state, own < channels)


@kernel("seqmix_scan_backward", "sequences", "planes")
def scan_backward(
    gates: tl.tensor, gates_strides: tl.tuple, d_out: tl.tensor, d_out_strides: tl.tuple,
    out: tl.tensor, d_gates: tl.tensor, d_inputs: tl.tensor, out_strides: tl.tuple,
    initial: tl.tensor, d_final: tl.tensor, d_initial: tl.tensor, board: tl.tensor,
    cu_seqlens: tl.tensor, sequences: tl.tensor, planes: tl.tensor, total: tl.tensor, channels: tl.tensor,
    cfg: tl.constexpr,
) -> None:  # fmt: skip
    layout, program = (cu_seqlens, sequences, total), take_ticket(board, cfg)
    sequence, plane, first_channel, start, length, begin, tiles = assign(layout, program, planes, channels, cfg)
    channel, own = columns(first_channel, cfg.runs, cfg), columns(first_channel, 1, cfg)
    state_at = (sequence * planes + plane) * channels + own
    h_initial = load_state(initial, (sequence * planes + plane) * channels + channel, channel < channels)
    d_state = load_state(d_final, state_at, own < channels)
    stride = planes * tl.cdiv(channels, cfg.channels)
    step: tl.constexpr = 1 if cfg.backwards else -1  # from a token to the next one of the forward pass
    opening, closing = (0, length - 1) if cfg.backwards else (length - 1, 0)
    if cfg.window > 0:
        board += program.to(tl.int64) * cfg.channels
    for done in tl.range(0, tiles, num_stages=cfg.stages):
        number = begin + done
        first, offsets = positions(number, length, cfg)
        place, mask = (plane, start + first, offsets, channel), (offsets < length - first) & (channel < channels)
        a_next = load_gates(address(gates, gates_strides, place, cfg, step), mask & (offsets != closing - first), cfg)
        dh = tl.load(address(d_out, d_out_strides, place, cfg), mask, other=0.0).to(tl.float32)
        h_before = tl.load(address(out, out_strides, place, cfg, -step), mask & (offsets != opening - first))
        h_before = tl.where(offsets == opening - first, h_initial, h_before.to(tl.float32))
        if cfg.log_gates:
            h_before *= load_gates(address(gates, gates_strides, place, cfg), mask, cfg)
        d, d_state = scan_tile(a_next, dh, d_state, board, stride, number, cfg)
        tl.store(address(d_inputs, out_strides, place, cfg), d, mask)
        tl.store(address(d_gates, out_strides, place, cfg), d * h_before, mask)
    if d_initial is not None:
        if ends_walk(begin, tiles, length, cfg):
            if length > 0:
                at = address(gates, gates_strides, (plane, start + opening, tl.zeros_like(own), own), cfg)
                d_state *= load_gates(at, own < channels, cfg)
            tl.store(d_initial + state_at, d_state, own < channels)
