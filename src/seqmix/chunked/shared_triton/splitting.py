"""Splitting time, so that a few long sequences fill the GPU.

A segment is taken as the affine transition S' = F S + H. A first state pass finds H from a zero state. For the delta
rule it finds F from the identity with zero values, as extra value channels. For linear attention F is diagonal: the
segment's whole decay. `scan_segments` chains the transitions, and a second state pass starts each segment from its true
state.

A transition holds H^T [values, keys], and then F^T [keys, keys] or one row with F's diagonal.
"""

from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl

from seqmix.chunked.geometry import Chunks, Geometry
from seqmix.chunked.shared_triton.states import load_state, store_state
from seqmix.runtime.plans.buffers import Array
from seqmix.runtime.plans.plan import Arguments, Plan
from seqmix.runtime.triton.launch import kernel
from seqmix.runtime.triton.sequences import first_tile_id, span
from seqmix.runtime.triton.slots import own_slots


@dataclass(frozen=True, kw_only=True)
class _Config(Geometry):
    is_delta: bool
    precision: str
    stages: int
    value_block: int
    warps: int = 8


@triton.jit
def transition_at(transitions: tl.tensor, index: tl.tensor, rows: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    """Rows of the transition of one slice of one head."""
    height: tl.constexpr = cfg.values + (cfg.keys if cfg.is_delta else 1)
    return transitions + (index * height + rows[:, None]) * cfg.keys + tl.arange(0, cfg.keys)[None, :]


@kernel("seqmix_chunked_scan_segments", "sequences", "total", "heads", "segment_tokens", "backwards", "pool_size")
def _scan_segments(
    transitions: tl.tensor, first: tl.tensor, first_strides: tl.tuple, starts: tl.tensor, starts_strides: tl.tuple,
    slots: tl.tensor, initial_slots: tl.tensor, pool_size: tl.tensor, segment_tokens: tl.tensor, backwards: tl.tensor,
    cu_seqlens: tl.tensor, sequences: tl.tensor, total: tl.tensor, heads: tl.tensor, cfg: tl.constexpr,
) -> None:  # fmt: skip
    """Chain a sequence's transitions from the state `first`, in full precision, and store where each segment starts."""
    blocks: tl.constexpr = cfg.slices * cfg.values // cfg.value_block
    layout, program = (cu_seqlens, sequences, total), tl.program_id(0)
    sequence, head, first_value = (
        program // blocks // heads,
        program // blocks % heads,
        program % blocks * cfg.value_block,
    )
    values, rows = first_value + tl.arange(0, cfg.value_block), first_value % cfg.values + tl.arange(0, cfg.value_block)
    _, _, length = span(layout, sequence)
    slot, _ = own_slots((slots, initial_slots, pool_size), sequence, length)
    state = load_state(first, first_strides, slot, head, values, cfg)
    segments, direction = tl.maximum(tl.cdiv(length, segment_tokens), 1), 1 - 2 * backwards
    opening = first_tile_id(layout, sequence, segment_tokens).to(tl.int64) + backwards * (segments - 1)
    for step in range(segments - 1):
        segment = opening + step * direction
        store_state(starts, starts_strides, segment, head, values, state, cfg)
        index = (segment * heads + head) * cfg.slices + first_value // cfg.values
        added = tl.load(transition_at(transitions, index, rows, cfg))
        if cfg.is_delta:
            carry = tl.load(transition_at(transitions, index, cfg.values + tl.arange(0, cfg.keys), cfg))
            state = tl.dot(state, carry, input_precision=cfg.precision) + added
        else:
            state = state * tl.load(transition_at(transitions, index, cfg.values + tl.arange(0, 1), cfg)) + added
    store_state(starts, starts_strides, opening + (segments - 1) * direction, head, values, state, cfg)


def new_transitions(plan: Plan, chunks: Chunks, segment_tokens: int, is_delta: bool) -> Array:
    sizes = chunks.geometry
    height = sizes.values + (sizes.keys if is_delta else 1)
    return plan.new("transitions", (chunks.tile_ids(segment_tokens), chunks.heads, sizes.slices, height, sizes.keys))


def scan_segments(
    plan: Plan, chunks: Chunks, transitions: Array, first: Array | None, pool: Arguments, *, segment_tokens: int,
    is_delta: bool, backwards: bool,
) -> Any:  # fmt: skip
    """From the segments' transitions and the state that opens each sequence, the state that opens each segment."""
    # Fetching transitions ahead pays on long chains. A packed batch has many short ones, which it would crowd out.
    stages = 3 if chunks.cu_seqlens is None and plan.gpu.hopper else 1
    precision = "tf32x3" if plan.gpu.vendor == "cuda" else "ieee"
    # A program that fetches the delta rule's transitions ahead fills a processor, so taller blocks can spare a second
    # wave.
    sizes = chunks.geometry
    rows = chunks.sequences * chunks.heads * sizes.slices * sizes.values
    block = 32 if is_delta and stages > 1 and sizes.values % 32 == 0 and rows > 16 * plan.gpu.processors else 16
    cfg = _Config(**sizes.sizes(), is_delta=is_delta, precision=precision, stages=stages, value_block=block)
    starts = plan.new("starts", (transitions.shape[0], chunks.heads, cfg.key_size, cfg.value_size))
    plan.launch(
        _scan_segments, rows // block, cfg, transitions=transitions, first=first, starts=starts, **pool,
        segment_tokens=segment_tokens, backwards=int(backwards), **chunks.layout,
    )  # fmt: skip
    return starts
