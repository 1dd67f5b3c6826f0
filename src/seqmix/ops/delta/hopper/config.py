"""The Hopper kernels' sizes, how they split time, and the calls that Triton's run faster.

`scripts/fit recurrence-segments` and `scripts/fit recurrence-routes` fit the constants on an H100.
"""

import math

import torch

from seqmix.chunked.geometry import Geometry
from seqmix.chunked.hopper import scheduler
from seqmix.chunked.problem import Problem, Step, gate_kind
from seqmix.runtime import sequences
from seqmix.runtime.plans.symbols import arithmetic
from seqmix.runtime.triton.launch import ceil_div

KEYS, VALUES, CHUNK = 128, 128, 64  # of a block's state, and of a step
# Costs, against one chunk of a state pass: a chunk of a transition, scanning one segment, and the launches of a split.
_TRANSITION, _SEGMENT_SCAN, _SPLIT = 0.8, 0.55, 1
PREPARED_GROUP = 4  # value heads that must share a key head for `head_prepare` to pay
MOST_PREPARED_BYTES = 2**31  # of scratch for KDA's prepared chunks, which take 4 times the memory of v
_FORGETTING_CHUNKS = 32  # over which a gate per head often decays a state to nothing
# Triton prepares KDA's chunks in parallel, which wins below so many tokens x heads. In bfloat16, sequences must also
# average more than so many chunks.
_KDA_SMALL = {torch.bfloat16: 2**14, torch.float16: 2**15}
_KDA_SHORT_CHUNKS = 4
_LEAST_STATE = 64 * 64  # K x V. Smaller heads would be mostly padding.


def geometry(p: Problem | Step) -> Geometry:
    key_size, value_size = int(p.q.shape[3]), int(p.v.shape[3])
    slices = ceil_div(value_size, VALUES)
    return Geometry(key_size=key_size, value_size=value_size, keys=KEYS, values=VALUES, chunk=CHUNK, slices=slices)


@arithmetic
def segment_length(processors: int, count: int, tokens: int, state_tiles: int, packed: bool, gate: str) -> int:
    """The tokens per segment if splitting time may fill the GPU better, else 0."""
    if packed and count > 1:
        return scheduler.packed_segment(processors, count, tokens, state_tiles, CHUNK)
    rows = max(count * state_tiles, 1)
    chunks, most = ceil_div(tokens // max(count, 1), CHUNK), processors // rows
    if min(chunks, most) < 2:
        return 0

    def cost(segments: int) -> float:
        # n segments need 2 n - 3 blocks for their transitions. In long ones, a gate per head often rules out half of
        # those.
        length = ceil_div(chunks, segments)
        forgets = gate == "head" and length >= _FORGETTING_CHUNKS
        waves = 1 if forgets else ceil_div(rows * (2 * segments - 3), processors)
        return length * (1 + _TRANSITION * waves) + _SEGMENT_SCAN * segments + _SPLIT

    balanced = math.isqrt(3 * chunks)  # between the state pass and the scan of segments
    segments = min(min(balanced, most), min(balanced, (most + 3) // 2, most), key=cost)
    return ceil_div(chunks, segments) * CHUNK if cost(segments) < chunks else 0


def slower(p: Problem | Step, direction: str) -> str | None:
    """The same for both directions, as each back end saves its own layout."""
    if isinstance(p, Step) and (reason := scheduler.slower_step(p)):
        return reason
    if p.exact or getattr(p, "deterministic", False):  # which must keep to one kernel
        return None
    if p.q.shape[3] * p.v.shape[3] < _LEAST_STATE:
        return "Triton is faster on such small heads"
    if gate_kind(p.rule).gate != "channel":
        return None
    batch, length, heads, _ = p.v.shape
    if batch * length * heads >= _KDA_SMALL[p.v.dtype]:
        return None
    short = _KDA_SHORT_CHUNKS * CHUNK * sequences.count(batch, p.cu_seqlens)
    return "Triton is faster on so small a call" if p.v.dtype == torch.float16 or batch * length > short else None
