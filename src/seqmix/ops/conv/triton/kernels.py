"""The causal convolution's kernels, on [batch, time, channels] with channels contiguous. With W the width:

    z[t] = bias + sum_i w[i] x[t - (W - 1) + i]        y = silu(z)        dx[t] = sum_i w[i] dz[t + (W - 1) - i]

A thread owns a few channels and walks a tile of tokens, with the last W rows of x, and of dz, in its registers. So
each row is loaded once, and the weights' gradients need no exchange between threads. Arithmetic is in float32.

With a dilation D, a sequence is D interleaved subsequences, and each is convolved on its own.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from seqmix.runtime.triton.arithmetic import sigmoid
from seqmix.runtime.triton.launch import kernel
from seqmix.runtime.triton.sequences import locate, span
from seqmix.runtime.triton.slots import output_for, own_slots


@dataclass(frozen=True)
class Config:
    width: int
    silu: bool
    channels: int
    dilation: int
    tokens: int = 128  # of one subsequence
    warps: int = 4
    stages: int = 1
    burst: int = 8  # rows loaded before the first is used, to keep the memory busy
    kept: int = 0  # in a step, the tokens in a state


@triton.jit
def load_row(at: tl.tensor, inside: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    return tl.load(at, tl.where(wanted, inside, False), other=0.0).to(tl.float32)


@triton.jit
def _tokens_until(end: tl.tensor, first: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    """In 32 bits, in which a comparison for each row takes a third of the instructions."""
    return tl.minimum(end - first, cfg.burst).to(tl.int32)


@triton.jit
def _load_burst(x: tl.tensor, stride: tl.tensor, inside: tl.tensor, count: tl.tensor, cfg: tl.constexpr) -> tl.tuple:
    rows = ()
    for i in tl.static_range(cfg.burst):
        rows += (tl.load(x, tl.where(i < count, inside, False), other=0.0),)
        x += stride
    return rows


@triton.jit
def load_parameters(
    weight: tl.tensor, bias: tl.tensor, channel: tl.tensor, inside: tl.tensor, cfg: tl.constexpr
) -> tl.tuple:
    weights = ()
    for i in tl.static_range(cfg.width):
        weights += (load_row(weight + channel * cfg.width + i, inside, True),)
    return weights, tl.zeros(channel.shape, tl.float32) if bias is None else load_row(bias + channel, inside, True)


@triton.jit
def weighted(start: tl.tensor, weights: tl.tuple, rows: tl.tuple, cfg: tl.constexpr) -> tl.tensor:
    for i in tl.static_range(cfg.width):
        start = tl.fma(weights[i], rows[i], start)  # spelled out, so that training and decoding round alike
    return start


@triton.jit
def activated(z: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    return z * sigmoid(z) if cfg.silu else z


@triton.jit
def _assign(layout: tl.tuple, channels: tl.tensor, cfg: tl.constexpr) -> tl.tuple:
    """This program's sequence and channels, and its subsequence: the batch index, the first token, that token's
    place in the sequence, the place in the final state, and the length. Last, its range of the subsequence."""
    blocks = tl.cdiv(channels, cfg.channels)
    tile, channel = tl.program_id(0) // blocks, tl.program_id(0) % blocks * cfg.channels + tl.arange(0, cfg.channels)
    sequence, number = locate(layout, tile // cfg.dilation, cfg.tokens * cfg.dilation)
    batch, start, tokens = span(layout, sequence)
    phase = (tile % cfg.dilation).to(tl.int64)
    length = tl.cdiv(tokens - tile % cfg.dilation, cfg.dilation)
    subsequence = batch, start + phase, phase, phase + length * cfg.dilation - tokens, length
    begin = number * cfg.tokens
    return sequence.to(tl.int64), channel, subsequence, begin, tl.minimum(begin + cfg.tokens, length)


@triton.jit
def _dilated_stride(stride: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    return stride if cfg.dilation == 1 else tl.cast(stride, tl.int64) * cfg.dilation


@triton.jit
def _rows_before(
    x: tl.tensor, stride: tl.tensor, initial: tl.tensor, state_at: tl.tensor, state_stride: tl.tensor,
    has_state: tl.tensor, inside: tl.tensor, begin: tl.tensor, cfg: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The W - 1 rows before token `begin`. Those before the sequence come from the initial state."""
    rows = ()
    for i in tl.static_range(cfg.width - 1):
        token = (begin - (cfg.width - 1) + i).to(tl.int64)
        row = load_row(x + token * stride, inside, token >= 0)
        if initial is not None:
            row += load_row(
                initial + state_at + (token + cfg.width - 1) * state_stride, inside, (token < 0) & has_state
            )
        rows += (row,)
    return rows


@triton.jit
def _load_numbers(
    seq_idx: tl.tensor, total: tl.tensor, subsequence: tl.tuple, first: tl.tensor, cfg: tl.constexpr
) -> tl.tuple:
    """The sequence numbers of a burst's tokens and of the W - 1 before them, or zeros."""
    batch, start, _, _, _ = subsequence
    numbers = ()
    for i in tl.static_range(1 - cfg.width, cfg.burst):
        token = tl.maximum(tl.minimum(start + (first + i) * cfg.dilation, total - 1), 0)
        numbers += (0 if seq_idx is None else tl.load(seq_idx + batch * total + token, total > 0, other=0),)
    return numbers


@triton.jit
def _same_sequence(rows: tl.tuple, numbers: tl.tuple, own: tl.tensor, newest_first: tl.constexpr) -> tl.tuple:
    """The rows whose numbers are `own`, and zeros for the others and for padding. Numbers come oldest first."""
    kept = ()
    for i in tl.static_range(len(rows)):
        number = numbers[len(rows) - 1 - i if newest_first else i]
        kept += (tl.where((number == own) & (own >= 0), rows[i], 0.0),)
    return kept


@kernel("seqmix_conv_forward", "sequences", "total", "pool_size")
def convolve(
    x: tl.tensor, strides: tl.tuple, weight: tl.tensor, bias: tl.tensor, initial: tl.tensor, initial_strides: tl.tuple,
    seq_idx: tl.tensor, out: tl.tensor, final: tl.tensor, slots: tl.tensor, initial_slots: tl.tensor,
    pool_size: tl.tensor, cu_seqlens: tl.tensor, sequences: tl.tensor, total: tl.tensor, channels: tl.tensor,
    cfg: tl.constexpr,
) -> None:  # fmt: skip
    """In a prefill, `initial` is the pool, whose states have `cfg.kept` tokens."""
    sequence, channel, subsequence, begin, end = _assign((cu_seqlens, sequences, total), channels, cfg)
    batch, start, phase, final_phase, length = subsequence
    x += batch * strides[0] + start * strides[1] + channel
    out += (batch * total + start) * channels + channel
    stride, row_stride = _dilated_stride(strides[1], cfg), _dilated_stride(channels, cfg)
    if (begin < end) | (begin == 0):
        inside, state_at = channel < channels, sequence * (cfg.width - 1) * row_stride + channel
        slot, own_slot = own_slots((slots, initial_slots, pool_size), sequence, length)
        initial_at, initial_stride = 0, 0
        if initial is not None:
            oldest = phase + (cfg.kept - (cfg.width - 1) * cfg.dilation if cfg.kept else 0)
            initial_at = (
                slot * initial_strides[0] + oldest * initial_strides[1] + channel.to(tl.int64) * initial_strides[2]
            )
            initial_stride = _dilated_stride(initial_strides[1], cfg)
        weights, offset = load_parameters(weight, bias, channel, inside, cfg)
        rows = _rows_before(x, stride, initial, initial_at, initial_stride, slot >= 0, inside, begin, cfg)
        for first in range(begin.to(tl.int64), end, cfg.burst):
            count = _tokens_until(end, first, cfg)
            loaded = _load_burst(x + first * stride, stride, inside, count, cfg)
            numbers = _load_numbers(seq_idx, total, subsequence, first, cfg)
            for i in tl.static_range(cfg.burst):
                window = rows + (loaded[i].to(tl.float32),)  # noqa: RUF005
                rows, own = window[1:], numbers[i + cfg.width - 1]
                if seq_idx is not None:
                    window = _same_sequence(window, numbers[i:], own, False)
                y = activated(weighted(offset, weights, window, cfg), cfg)
                if seq_idx is not None:
                    y = tl.where(own < 0, 0.0, y)
                if slots is not None:
                    y = output_for(own_slot, y)
                tl.store(out + (first + i) * row_stride, y, tl.where(i < count, inside, False))
        if final is not None:
            if end == length:
                last = _rows_before(x, stride, initial, initial_at, initial_stride, True, inside, length, cfg)
                for i in tl.static_range(cfg.width - 1):
                    tl.store(final + state_at + final_phase * channels + i * row_stride, last[i], inside)


@triton.jit
def _score_gradient(
    d_y: tl.tensor, offset: tl.tensor, weights: tl.tuple, window: tl.tuple, cfg: tl.constexpr
) -> tl.tensor:
    if cfg.silu:
        z = weighted(offset, weights, window, cfg)
        gate = sigmoid(z)
        d_y *= gate * (1.0 + z * (1.0 - gate))
    return d_y


@kernel("seqmix_conv_backward", "sequences", "total")
def convolve_backward(
    x: tl.tensor, strides: tl.tuple, weight: tl.tensor, bias: tl.tensor, initial: tl.tensor, seq_idx: tl.tensor,
    d_out: tl.tensor, d_out_strides: tl.tuple, d_final: tl.tensor, d_x: tl.tensor, d_initial: tl.tensor,
    shares: tl.tensor, cu_seqlens: tl.tensor, sequences: tl.tensor, total: tl.tensor, channels: tl.tensor,
    cfg: tl.constexpr,
) -> None:  # fmt: skip
    """`shares` [tiles, W + 1, channels] gets each tile's share of the gradients of the weights and the bias.

    Step s finishes dx[s - (W - 1)], so a tile walks W - 1 steps past its end.
    """
    sequence, channel, subsequence, begin, end = _assign((cu_seqlens, sequences, total), channels, cfg)
    batch, start, phase, final_phase, length = subsequence
    inside, zeros = channel < channels, tl.zeros(channel.shape, tl.float32)
    d_weights, d_bias = (zeros,) * cfg.width, zeros
    lag: tl.constexpr = cfg.width - 1
    stride, row_stride = _dilated_stride(strides[1], cfg), _dilated_stride(channels, cfg)
    d_out_stride = _dilated_stride(d_out_strides[1], cfg)
    state_at = sequence * lag * row_stride + channel
    initial_at, final_at = state_at + phase * channels, state_at + final_phase * channels
    x += batch * strides[0] + start * strides[1] + channel
    d_out += batch * d_out_strides[0] + start * d_out_strides[1] + channel
    d_x += (batch * total + start - lag * cfg.dilation) * channels + channel
    if (begin < end) | (begin == 0):
        weights, offset = load_parameters(weight, bias, channel, inside, cfg)
        rows, later = _rows_before(x, stride, initial, initial_at, row_stride, True, inside, begin, cfg), (zeros,) * lag
        for first in range(begin.to(tl.int64), end + lag, cfg.burst):
            owned, finishing = _tokens_until(end, first, cfg), _tokens_until(end + lag, first, cfg)
            count, warming = (
                tl.minimum(finishing, _tokens_until(length, first, cfg)),
                _tokens_until(begin + lag, first, cfg),
            )
            loaded = _load_burst(x + first * stride, stride, inside, count, cfg)
            d_ys = _load_burst(d_out + first * d_out_stride, d_out_stride, inside, count, cfg)
            numbers = _load_numbers(seq_idx, total, subsequence, first, cfg)
            for j in tl.static_range(cfg.burst):
                step, window, d_y = first + j, rows + (loaded[j].to(tl.float32),), d_ys[j].to(tl.float32)  # noqa: RUF005
                rows = window[1:]
                if seq_idx is not None:
                    window = _same_sequence(window, numbers[j:], numbers[j + lag], False)
                    d_y = tl.where(numbers[j + lag] < 0, 0.0, d_y)
                d_z = _score_gradient(d_y, offset, weights, window, cfg)
                own, sums = tl.where(j < owned, d_z, 0.0), ()
                for i in tl.static_range(cfg.width):
                    sums += (d_weights[i] + own * window[i],)
                d_weights, d_bias, recent = sums, d_bias + own, (d_z,) + later  # noqa: RUF005
                later = recent[:lag]
                if seq_idx is not None:
                    recent = _same_sequence(recent, numbers[j:], numbers[j], True)
                gradient, finished = weighted(zeros, weights, recent, cfg), j < finishing
                if d_final is not None:
                    at = d_final + final_at + (step - length) * row_stride
                    gradient += load_row(at, inside, finished & (step >= length))
                tl.store(d_x + step * row_stride, gradient, tl.where(finished & (j >= warming), inside, False))
                if d_initial is not None:
                    tl.store(d_initial + initial_at + step * row_stride, gradient, tl.where(step < lag, inside, False))
    shares += (tl.program_id(0) // tl.cdiv(channels, cfg.channels)).to(tl.int64) * (cfg.width + 1) * channels + channel
    for i in tl.static_range(cfg.width):
        tl.store(shares + i * channels, d_weights[i], inside)
    tl.store(shares + cfg.width * channels, d_bias, inside)
