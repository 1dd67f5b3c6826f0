"""B and C between the caller's layout and the kernels' own, which is float32 and needs no mask."""

from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl

from seqmix.ops.selective.problem import Problem, Step
from seqmix.ops.selective.triton import config
from seqmix.ops.selective.triton.config import Config
from seqmix.ops.selective.triton.tiles import CHUNK
from seqmix.runtime import sequences
from seqmix.runtime.plans.buffers import Array, Arrays
from seqmix.runtime.plans.plan import Plan
from seqmix.runtime.triton.launch import Kernel, kernel
from seqmix.runtime.triton.sequences import layout_arguments, locate, span

_SIZES = "sequences", "total", "groups", "size"


@dataclass(frozen=True)
class _Config:
    rows: int
    warps: int = 4
    stages: int = 1


def chunks(p: Problem | Step) -> int:
    return sequences.tile_ids(p.x.shape[0], p.x.shape[1], p.cu_seqlens, config.CHUNK)


@triton.jit
def _places(strides: tl.tuple, layout: tl.tuple, groups: tl.tensor, size: tl.tensor, cfg: tl.constexpr) -> tl.tuple:
    """For this program's chunk and group: offsets in the caller's tensor, their mask, and B's offsets in ours."""
    program = tl.program_id(0)
    sequence, number = locate(layout, program // groups, CHUNK)
    batch, start, length = span(layout, sequence)
    i, n = tl.arange(0, CHUNK)[:, None], tl.arange(0, cfg.rows)[None, :]
    token, group = number * CHUNK + i, (program % groups).to(tl.int64)
    given = batch * strides[0] + (start + token) * strides[1] + group * strides[2] + n.to(tl.int64) * strides[3]
    return given, (token < length) & (n < size), (program.to(tl.int64) * CHUNK + i) * (2 * cfg.rows) + n


@kernel("seqmix_selective_scan_pack", *_SIZES)
def _pack(
    B: tl.tensor, B_strides: tl.tuple, C: tl.tensor, C_strides: tl.tuple, packed: tl.tensor, totals: tl.tensor,
    cu_seqlens: tl.tensor, sequences: tl.tensor, total: tl.tensor, groups: tl.tensor, size: tl.tensor,
    cfg: tl.constexpr,
) -> None:  # fmt: skip
    sources = (B, B_strides), (C, C_strides)
    for which in tl.static_range(2):
        given, mask, own = _places(sources[which][1], (cu_seqlens, sequences, total), groups, size, cfg)
        tl.store(packed + own + which * cfg.rows, tl.load(sources[which][0] + given, mask, other=0.0).to(tl.float32))
        if totals is not None:
            tl.store(totals + own + which * cfg.rows, 0.0)


@kernel("seqmix_selective_scan_unpack", *_SIZES, "copies")
def _unpack(
    totals: tl.tensor, copies: tl.tensor, d_B: tl.tensor, d_B_strides: tl.tuple, d_C: tl.tensor, cu_seqlens: tl.tensor,
    sequences: tl.tensor, total: tl.tensor, groups: tl.tensor, size: tl.tensor, cfg: tl.constexpr,
) -> None:  # fmt: skip
    given, mask, own = _places(d_B_strides, (cu_seqlens, sequences, total), groups, size, cfg)
    of_B, of_C = tl.zeros([CHUNK, cfg.rows], tl.float32), tl.zeros([CHUNK, cfg.rows], tl.float32)
    for _ in range(copies):
        of_B += tl.load(totals + own, mask, other=0.0)
        of_C += tl.load(totals + own + cfg.rows, mask, other=0.0)
        totals += tl.num_programs(0).to(tl.int64) * (CHUNK * 2 * cfg.rows)
    tl.store(d_B + given, of_B, mask)
    tl.store(d_C + given, of_C, mask)


def new_buffer(plan: Plan, p: Problem | Step, cfg: Config, name: str, copies: int = 1) -> Array:
    return plan.new(name, (copies, chunks(p), p.B.shape[2], config.CHUNK, 2, cfg.rows))


def pack(plan: Plan, p: Problem | Step, cfg: Config, totals: Array | None = None) -> Array:
    """This also zeroes `totals`, a buffer for their gradients."""
    packed = new_buffer(plan, p, cfg, "projections")
    _launch(plan, _pack, p, cfg, B=p.B, C=p.C, packed=packed, totals=totals)
    return packed


def unpack(plan: Plan, p: Problem, cfg: Config, totals: Array, found: Arrays) -> None:
    """The gradients, as the sum of the copies in `totals`."""
    _launch(plan, _unpack, p, cfg, totals=totals, copies=totals.shape[0], d_B=found["B"], d_C=found["C"])


def _launch(plan: Plan, function: Kernel, p: Problem | Step, cfg: Config, **arguments: Any) -> None:
    batch, length, groups, size = p.B.shape
    layout = layout_arguments(batch, length, p.cu_seqlens)
    plan.launch(function, chunks(p) * groups, _Config(cfg.rows), **arguments, **layout, groups=groups, size=size)
