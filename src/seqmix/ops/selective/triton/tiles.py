"""What the selective scan's kernels share.

A program is one warp. It carries the state [N, channels] of a block of channels through one *segment*: a sequence, or a
part of one if time is split. It loads a tile [tokens, channels] at a time, and then takes its rows one by one. Tokens
past the end have a dt of zero, and so leave the state as it is.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from seqmix.ops.selective.problem import Problem, Step
from seqmix.ops.selective.triton import config
from seqmix.runtime.plans.buffers import Array
from seqmix.runtime.plans.plan import Arguments
from seqmix.runtime.triton.arithmetic import LOG2_E, sigmoid, softplus
from seqmix.runtime.triton.launch import VECTOR
from seqmix.runtime.triton.sequences import first_tile_id, locate, span

CHUNK = tl.constexpr(config.CHUNK)


class Parameters(NamedTuple):
    A: Array  # contiguous, like the next two
    D: Array | None
    dt_bias: Array | None
    size: int  # N
    groups: int


class Work(NamedTuple):
    """A program's share."""

    sequence: tl.tensor
    batch: tl.tensor
    start: tl.tensor  # the sequence's first token on the time axis
    length: tl.tensor
    first: tl.tensor  # the segment's tokens, counted from `start`
    end: tl.tensor
    first_chunk: tl.tensor  # the tile id of the sequence's first chunk
    block: tl.tensor
    blocks: tl.tensor
    group: tl.tensor
    channel: tl.tensor  # [channels]
    inside: tl.tensor


@triton.jit
def assign(
    number: tl.tensor, layout: tl.tuple, width: tl.tensor, groups: tl.tensor, segment: tl.tensor, cfg: tl.constexpr
) -> Work:
    """`width` is the channels of a group, and `segment` a segment's length, or None if time is not split."""
    of_group = tl.cdiv(width, cfg.channels)
    blocks = groups * of_group
    sequence, block = number // blocks, number % blocks
    if segment is None:
        batch, start, length = span(layout, sequence)
        first, end = tl.zeros([], tl.int32), length
    else:
        sequence, first = locate(layout, sequence, segment)
        batch, start, length = span(layout, sequence)
        first *= segment
        end = tl.minimum(first + segment, length)
    group, within = block // of_group, block % of_group * cfg.channels + tl.arange(0, cfg.channels)
    first_chunk, channel = first_tile_id(layout, sequence, CHUNK).to(tl.int64), (group * width + within).to(tl.int64)
    return Work(sequence, batch, start, length, first, end, first_chunk, block, blocks, group, channel, within < width)


@triton.jit
def load_state(
    states: tl.tensor, strides: tl.tuple, slot: tl.tensor, w: Work, size: tl.tensor, cfg: tl.constexpr
) -> tl.tensor:
    """From a caller's [slots, channels, N]. It is zero if there is none, or if the slot is below 0."""
    h = tl.zeros([cfg.rows, cfg.channels], tl.float32)
    if states is not None:
        n = tl.arange(0, cfg.rows)[:, None]
        at = states + slot.to(tl.int64) * strides[0] + w.channel[None, :] * strides[1] + n.to(tl.int64) * strides[2]
        h = tl.load(at, (slot >= 0) & (n < size) & w.inside[None, :], other=0.0).to(tl.float32)
    return h


@triton.jit
def store_state(
    states: tl.tensor, strides: tl.tuple, slot: tl.tensor, w: Work, size: tl.tensor, h: tl.tensor, cfg: tl.constexpr
) -> None:
    n = tl.arange(0, cfg.rows)[:, None]
    at = states + slot.to(tl.int64) * strides[0] + w.channel[None, :] * strides[1] + n.to(tl.int64) * strides[2]
    tl.store(at, h, (slot >= 0) & (n < size) & w.inside[None, :])


@triton.jit
def _kept_at(states: tl.tensor, index: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    """The kernels' own states are [N / 4, channels, 4], so that each thread moves vectors of its own channel."""
    vector: tl.constexpr = 4 if cfg.rows >= 4 else cfg.rows
    row: tl.constexpr = cfg.channels * vector
    offsets = tl.arange(0, cfg.rows // vector)[:, None] * row + tl.arange(0, row)[None, :]
    return states + index.to(tl.int64) * (cfg.rows * cfg.channels) + offsets


@triton.jit
def load_kept(states: tl.tensor, index: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    h = tl.load(_kept_at(states, index, cfg))
    h = tl.reshape(h, [h.shape[0], cfg.channels, cfg.rows // h.shape[0]])
    return tl.reshape(tl.permute(h, [0, 2, 1]), [cfg.rows, cfg.channels])


@triton.jit
def keep(states: tl.tensor, index: tl.tensor, h: tl.tensor, cfg: tl.constexpr) -> None:
    at = _kept_at(states, index, cfg)
    h = tl.reshape(h, [at.shape[0], cfg.rows // at.shape[0], cfg.channels])
    tl.store(at, tl.reshape(tl.permute(h, [0, 2, 1]), at.shape))


@triton.jit
def checkpoint_index(w: Work, token: tl.tensor) -> tl.tensor:
    return (w.first_chunk + token // CHUNK) * w.blocks + w.block


@triton.jit
def load_rates(parameters: Parameters, w: Work, cfg: tl.constexpr) -> tl.tensor:
    """A in base 2. It is finite, so that a dt of zero gives a decay of one."""
    A = load_state(parameters.A, (0, parameters.size, 1), tl.zeros([], tl.int32), w, parameters.size, cfg)
    return tl.maximum(A * LOG2_E, -3e38, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def per_channel(x: tl.tensor, w: Work) -> tl.tensor:
    """[1, channels], or zero if `x` is None."""
    return 0.0 if x is None else tl.load(x + w.channel, w.inside, other=0.0).to(tl.float32)[None, :]


@triton.jit
def tile_mask(w: Work, token: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    return (token + tl.arange(0, cfg.tokens)[:, None] < w.end) & w.inside[None, :]


def tiled(p: Problem | Step, **tensors: Array | None) -> Arguments:
    """Tensors like `x`, with their strides. That of time is None where a thread can move several tokens as a vector."""
    found: Arguments = dict(tensors)
    for name, x in tensors.items():
        if x is not None and (strides := x.stride())[1] == 1 and p.cu_seqlens is None:
            if (x.data_ptr() | x.shape[1] | strides[0] | strides[2]) % VECTOR == 0:
                found[f"{name}_strides"] = strides[0], None, strides[2]
    return found


@triton.jit
def _runs(x: tl.tensor, strides: tl.tuple, w: Work, token: tl.tensor, cfg: tl.constexpr) -> tl.tuple:
    """A tile's addresses and masks, in runs of tokens that each thread moves with one instruction.

    Given the whole tile, Triton would lay it out for the memory, and then the state like it.
    """
    in_vector: tl.constexpr = 128 // x.dtype.element_ty.primitive_bitwidth
    run: tl.constexpr = 1 if strides[1] is not None else in_vector if in_vector < cfg.tokens else cfg.tokens
    first, runs = x + w.batch * strides[0] + w.channel[None, :] * strides[2], ()
    for i in tl.static_range(0, cfg.tokens, run):
        if strides[1] is None:
            at = first + (token + i) // run * run + tl.arange(0, run)[:, None]  # which shows its alignment
        else:
            at = first + (w.start + token + i) * strides[1]
        runs += ((at, (token >= w.first) & (token + i < w.end) & w.inside[None, :]),)
    return runs


@triton.jit
def load_tile(x: tl.tensor, strides: tl.tuple, w: Work, token: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    """In the dtype of `x`, as converting would wait for the load. It is zero if `x` is None."""
    if x is None:
        tile = tl.zeros([cfg.tokens, cfg.channels], tl.float32)
    else:
        runs, parts = _runs(x, strides, w, token, cfg), ()
        for i in tl.static_range(len(runs)):
            parts += (tl.load(runs[i][0], runs[i][1], other=0.0),)
        tile = tile_of(parts)
    return tile


@triton.jit
def store_tile(x: tl.tensor, strides: tl.tuple, w: Work, token: tl.tensor, tile: tl.tensor, cfg: tl.constexpr) -> None:
    runs = _runs(x, strides, w, token, cfg)
    parts = rows_of(tile, cfg.tokens // len(runs))
    for i in tl.static_range(len(runs)):
        tl.store(runs[i][0], parts[i], runs[i][1])


@triton.jit
def time_steps(raw: tl.tensor, bias: tl.tensor, w: Work, token: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    dt = raw.to(tl.float32) + bias
    return tl.where(tile_mask(w, token, cfg), softplus(dt) if cfg.softplus else dt, 0.0)


@triton.jit
def gated(y: tl.tensor, z: tl.tensor, has_gate: tl.constexpr) -> tl.tensor:
    return y * (z.to(tl.float32) * sigmoid(z.to(tl.float32))) if has_gate else y


@triton.jit
def halves(x: tl.tensor) -> tl.tuple:
    """The upper and the lower rows."""
    return tl.split(tl.permute(tl.reshape(x, [2, x.shape[0] // 2, x.shape[1]]), [1, 2, 0]))


@triton.jit
def stacked(upper: tl.tensor, lower: tl.tensor) -> tl.tensor:
    return tl.reshape(tl.permute(tl.join(upper, lower), [2, 0, 1]), [2 * upper.shape[0], upper.shape[1]])


@triton.jit
def rows_of(tile: tl.tensor, run: tl.constexpr = 1) -> tl.tuple:
    """Each is [run, channels]."""
    if tile.shape[0] == run:
        rows = (tile,)
    else:
        upper, lower = halves(tile)
        rows = rows_of(upper, run) + rows_of(lower, run)
    return rows


@triton.jit
def tile_of(rows: tl.tuple) -> tl.tensor:
    half: tl.constexpr = len(rows) // 2
    return rows[0] if half == 0 else stacked(tile_of(rows[:half]), tile_of(rows[half:]))


@triton.jit
def projection_offset(w: Work, groups: tl.tensor, token: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    """In a buffer [chunks, groups, CHUNK, B or C, N]. Rows past the end of their sequence are zero."""
    return (((w.first_chunk + token // CHUNK) * groups + w.group) * CHUNK + token % CHUNK) * (2 * cfg.rows)


@triton.jit
def load_projection(tile: tl.tensor, i: tl.constexpr, which: tl.constexpr, cfg: tl.constexpr) -> tl.tensor:
    """[N, 1]: B if `which` is 0 and else C, for token i of a tile."""
    return tl.load(tile + (2 * i + which) * cfg.rows + tl.arange(0, cfg.rows)[:, None])


@triton.jit
def fetch_chunk(projections: tl.tensor, w: Work, groups: tl.tensor, token: tl.tensor, cfg: tl.constexpr) -> None:
    """Brings a chunk's B and C into the L1 cache at once. Read as needed, they would miss sector by sector.

    The store changes nothing, and keeps the compiler from dropping the load.
    """
    if 4 <= cfg.rows and cfg.rows <= 32:
        at = projections + projection_offset(w, groups, token, cfg) + tl.arange(0, CHUNK * cfg.rows // 4) * 8
        numbers = tl.load(at)
        tl.store(at, numbers, numbers == 1e37)


@triton.jit
def restarts_at(numbering: tl.tuple, w: Work, token: tl.tensor) -> tl.tensor:
    """`numbering` is (seq_idx, the length of its rows)."""
    seq_idx, total = numbering
    at, follows = seq_idx + w.batch * total + token, (token > 0) & (token < w.end)
    return tl.load(at, follows, other=0) != tl.load(at - 1, follows, other=0)


@triton.jit
def unless_restarting(x: tl.tensor, numbering: tl.tuple, w: Work, token: tl.tensor) -> tl.tensor:
    return x if numbering[0] is None else tl.where(restarts_at(numbering, w, token), 0.0, x)


@triton.jit
def advance(
    h: tl.tensor, rates: tl.tensor, dt: tl.tensor, x: tl.tensor, projections: tl.tensor, numbering: tl.tuple, w: Work,
    token: tl.tensor, cfg: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The state after each token of a tile, and each of those times C."""
    steps, inputs = rows_of(dt), rows_of(dt * x.to(tl.float32))
    states, outputs = (), ()
    for i in tl.static_range(cfg.tokens):
        h = unless_restarting(h, numbering, w, token + i)
        h = tl.exp2(steps[i] * rates) * h + inputs[i] * load_projection(projections, i, 0, cfg)
        states += (h,)
        outputs += (tl.sum(h * load_projection(projections, i, 1, cfg), 0, keep_dims=True),)
    return states, tile_of(outputs)
