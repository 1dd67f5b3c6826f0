"""Splitting time, so that a few long sequences fill the GPU.

A segment is taken as the affine map S' = F S + H. A first walk finds H from a zero state, and F from the identity with
zero values, as extra value channels. `stitch` chains the maps, and a second walk starts each segment from its true
state. States are held transposed, [V, K].
"""

from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl

from seqmix.chunked.geometry import Chunks, Geometry
from seqmix.runtime.plans.plan import Plan
from seqmix.runtime.triton.launch import kernel
from seqmix.runtime.triton.sequences import first_tile_id, locate, span


@dataclass(frozen=True, kw_only=True)
class _Config(Geometry):
    precision: str
    stages: int
    value_block: int = 16
    warps: int = 8


@triton.jit
def map_at(maps: tl.tensor, index: tl.tensor, rows: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    """Rows of a segment's map: H^T, then F^T."""
    return maps + (index * (cfg.values + cfg.keys) + rows[:, None]) * cfg.keys + tl.arange(0, cfg.keys)[None, :]


@triton.jit
def edge_state(states: tl.tensor, index: tl.tensor, values: tl.tensor, cfg: tl.constexpr) -> tl.tuple:
    """The addresses and mask of a transposed tile of the states [., K, V] that callers give and get."""
    keys = tl.arange(0, cfg.keys)[None, :]
    mask = (keys < cfg.key_size) & (values[:, None] < cfg.value_size)
    return states + index * (cfg.key_size * cfg.value_size) + (keys * cfg.value_size + values[:, None]), mask


@triton.jit
def first_state(states: tl.tensor, index: tl.tensor, values: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    """The given state. Without one, zeros, and the identity in the channels that find F."""
    if states is None:
        state = tl.where(values[:, None] - cfg.values == tl.arange(0, cfg.keys)[None, :], 1.0, 0.0)
    else:
        at, mask = edge_state(states, index, values, cfg)
        state = tl.load(at, mask, other=0.0).to(tl.float32)
    return state


@triton.jit
def assign(layout: tl.tuple, segment: tl.tensor, heads: tl.tensor, maps: tl.tensor, cfg: tl.constexpr) -> tl.tuple:
    """This program's sequence or segment (`piece`), sequence, head, value channels and range of chunks."""
    blocks = tl.cdiv(cfg.values if maps is None else cfg.values + cfg.keys, cfg.value_block)
    program = tl.program_id(0)
    block, head, piece = program % blocks, program // blocks % heads, program // blocks // heads
    if segment is None:
        sequence, begin = piece, 0
    else:
        sequence, number = locate(layout, piece, segment)
        begin = number * (segment // cfg.chunk)
    _, _, length = span(layout, sequence)
    end = tl.cdiv(length, cfg.chunk)
    if segment is not None:
        end = tl.minimum(end, begin + segment // cfg.chunk)
    return piece.to(tl.int64), sequence, head, block * cfg.value_block + tl.arange(0, cfg.value_block), begin, end


@kernel("seqmix_chunked_stitch", "sequences", "total", "heads", "segment", "backwards")
def _stitch(
    maps: tl.tensor, first: tl.tensor, starts: tl.tensor, segment: tl.tensor, backwards: tl.tensor,
    cu_seqlens: tl.tensor, sequences: tl.tensor, total: tl.tensor, heads: tl.tensor, cfg: tl.constexpr,
) -> None:  # fmt: skip
    """Chain a sequence's maps from the state `first`, in full precision, and store where each segment starts."""
    layout = cu_seqlens, sequences, total
    piece, sequence, head, values, _, _ = assign(layout, None, heads, None, cfg)
    _, _, length = span(layout, sequence)
    segments, tile_id = tl.maximum(tl.cdiv(length, segment), 1), first_tile_id(layout, sequence, segment).to(tl.int64)
    state = first_state(first, piece * heads + head, values, cfg)
    index, direction = (tile_id + backwards * (segments - 1)) * heads + head, (1 - 2 * backwards) * heads
    for step in range(segments - 1):
        at, mask = edge_state(starts, index + step * direction, values, cfg)
        tl.store(at, state, mask)
        carry = tl.load(map_at(maps, index + step * direction, cfg.values + tl.arange(0, cfg.keys), cfg))
        added = tl.load(map_at(maps, index + step * direction, values, cfg))
        state = tl.dot(state, carry, input_precision=cfg.precision) + added
    at, mask = edge_state(starts, index + (segments - 1) * direction, values, cfg)
    tl.store(at, state, mask)


def new_maps(plan: Plan, chunks: Chunks, segment: int) -> Any:
    sizes = chunks.geometry
    return plan.new("maps", (chunks.tile_ids(segment), chunks.heads, sizes.values + sizes.keys, sizes.keys))


def stitch(plan: Plan, chunks: Chunks, maps: Any, first: Any, segment: int, backwards: bool) -> Any:
    """From the segments' maps and the state that opens each sequence, the state that opens each segment."""
    # Fetching maps ahead pays on long chains. A packed batch has many short ones, which it would crowd out.
    stages = 3 if chunks.cu_seqlens is None and plan.gpu.hopper else 1
    cfg = _Config(**chunks.geometry.sizes(), precision="tf32x3" if plan.gpu.vendor == "cuda" else "ieee", stages=stages)
    starts = plan.new("starts", (maps.shape[0], chunks.heads, cfg.key_size, cfg.value_size))
    plan.launch(
        _stitch, chunks.sequences * chunks.heads * (cfg.values // cfg.value_block), cfg, maps=maps, first=first,
        starts=starts, segment=segment, backwards=int(backwards), **chunks.layout,
    )  # fmt: skip
    return starts
