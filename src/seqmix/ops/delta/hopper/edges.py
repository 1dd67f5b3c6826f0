"""The small Triton kernels around the Hopper ones: the list of work, and the gates on their way in.

With `finishing`, they hold all that depends on the dtype and formula of beta and of a gate per head.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from seqmix.ops.delta.triton import gates, tiles
from seqmix.ops.delta.triton.call import Call
from seqmix.ops.delta.triton.tiles import corner
from seqmix.runtime.triton.launch import kernel
from seqmix.runtime.triton.sequences import first_slot, locate, span

# The sizes, in elements, of `Work`, `Factors`, `Box` and `SavedState` in the CUDA sources.
WORK, FACTORS, BOX, STATE = (tl.constexpr(n) for n in (8, 8 * 64, 64 * 64, 128 * 128))


@kernel("segment", "sequences", "total")
def plan_work(
    work: tl.tensor, segment: tl.tensor, cu_seqlens: tl.tensor, sequences: tl.tensor, total: tl.tensor,
    cfg: tl.constexpr,
) -> None:  # fmt: skip
    """Describe one piece: a segment, or without `segment` a whole sequence."""
    layout, unit = (cu_seqlens, sequences, total), tl.program_id(0)
    if segment is None:
        sequence, offset, most = unit, tl.zeros_like(unit), total
    else:
        sequence, number = locate(layout, unit, segment)
        offset, most = number * segment, segment
    batch, start, length = span(layout, sequence)
    slot = first_slot(layout, sequence, cfg.chunk) + offset // cfg.chunk
    closes = ((offset < length) | (offset == 0)) & (length - offset <= most)
    tokens = tl.minimum(tl.maximum(length - offset, 0), most)
    fields = batch, start + offset, tokens, slot, unit, sequence, offset == 0, closes
    for i in tl.static_range(WORK):
        tl.store(work + unit.to(tl.int64) * WORK + i, fields[i].to(tl.int32))


def listed(call: Call, units: int, segment: int | None) -> Tensor:
    work = call.p.v.new_empty((units, WORK.value), dtype=torch.int32)
    plan_work.launch(units, call.plan.edges, work, segment, *call.layout[:3])
    return work


@kernel("units")
def longest_first(work: tl.tensor, ordered: tl.tensor, units: tl.tensor, cfg: tl.constexpr) -> None:
    """Move one piece to its rank, so that the blocks which start last are the shortest."""
    unit, rank = tl.program_id(0), 0
    tokens = tl.load(work + unit * WORK + 2)
    for first in range(0, units, 64):
        other = first + tl.arange(0, 64)
        other_tokens = tl.load(work + other * WORK + 2, other < units, other=-1)
        rank += tl.sum(((other_tokens > tokens) | ((other_tokens == tokens) & (other < unit))).to(tl.int32))
    tl.store(ordered + rank * WORK + tl.arange(0, WORK), tl.load(work + unit * WORK + tl.arange(0, WORK)))


@triton.jit
def _clear(x: tl.tensor, size: tl.constexpr) -> None:
    for first in range(0, size, 256):
        tl.store(x + first + tl.arange(0, 256), 0.0)


@kernel("sequences", "total", "heads")
def sum_gates(
    beta: tl.tensor, beta_strides: tl.tuple, log_decay: tl.tensor, log_decay_strides: tl.tuple, A_log: tl.tensor,
    dt_bias: tl.tensor, beta_scale: tl.tensor, lower_bound: tl.tensor,
    factors: tl.tensor, inverses: tl.tensor, states: tl.tensor, errors: tl.tensor,
    cu_seqlens: tl.tensor, sequences: tl.tensor, total: tl.tensor, heads: tl.tensor, cfg: tl.constexpr,
) -> None:  # fmt: skip
    """Write a chunk's G and beta. A spare slot is zeroed, so that all that the operator returns is defined."""
    entry, slot, head = tl.program_id(0).to(tl.int64), tl.program_id(0) // heads, tl.program_id(0) % heads
    batch, token, count = tiles.find_chunk((cu_seqlens, sequences, total), slot, cfg)
    if count > 0:
        strength, _ = gates.load_beta(
            corner(beta, beta_strides, batch, token, head), beta_strides[1], count, beta_scale, cfg
        )
        g = tl.zeros_like(strength)
        if cfg.gate == "head":
            first = corner(log_decay, log_decay_strides, batch, token, head)
            g, _, _ = gates.load_gates(
                (first, log_decay_strides[1], A_log, dt_bias, lower_bound, head), count, None, cfg
            )
        at = factors + entry * FACTORS + tl.arange(0, cfg.chunk)
        tl.store(at, tl.cumsum(g, 0))
        tl.store(at + cfg.chunk, strength)
    elif states is not None:
        _clear(factors + entry * FACTORS, FACTORS)
        _clear(inverses + entry * BOX, BOX)
        _clear(states + entry * STATE, STATE)
        if errors is not None:
            _clear(errors + entry * 2 * BOX, 2 * BOX)
