"""The table from which each CTA of the Hopper kernels reads its segment."""

from dataclasses import dataclass

import torch
import triton.language as tl

from seqmix.ops.selective.triton import tiles
from seqmix.runtime.plans.buffers import Array
from seqmix.runtime.plans.plan import Arguments, Plan
from seqmix.runtime.triton.launch import kernel
from seqmix.runtime.triton.slots import own_slots

_INTS = tl.constexpr(9)  # of a `Segment` in scan.cuh
_LAYOUT, _POOL = ("cu_seqlens", "sequences", "total", "segment"), ("slots", "initial_slots", "pool_size")


@dataclass(frozen=True)
class _Config:
    channels: int = 1
    warps: int = 1
    stages: int = 1


@kernel("seqmix_selective_scan_segments", "sequences", "total", "segment", "pool_size")
def _list_segments(
    records: tl.tensor, cu_seqlens: tl.tensor, sequences: tl.tensor, total: tl.tensor, segment: tl.tensor,
    slots: tl.tensor, initial_slots: tl.tensor, pool_size: tl.tensor, cfg: tl.constexpr,
) -> None:  # fmt: skip
    one = tl.full([], 1, tl.int32)
    w = tiles.assign(tl.program_id(0), (cu_seqlens, sequences, total), one, one, segment, cfg)
    first_slot, own_slot = own_slots((slots, initial_slots, pool_size), w.sequence, w.length)
    record = w.sequence, w.batch, w.start, w.length, w.first, w.end, w.first_chunk, tl.maximum(first_slot, -1), own_slot
    for i in tl.static_range(_INTS):
        tl.store(records + tl.program_id(0).to(tl.int64) * _INTS + i, record[i])


def table(plan: Plan, count: int, given: Arguments) -> Array:
    """`given` has the arguments of the Triton kernel that a Hopper one replaces."""
    records = plan.new("segments", (count, _INTS.value), torch.int32)
    plan.launch(_list_segments, count, _Config(), records=records, **{x: given.get(x) for x in _LAYOUT + _POOL})
    return records
