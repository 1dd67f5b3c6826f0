"""The Hopper kernels' sizes, how they split time, and the calls that Triton's run faster.

`scripts/fit recurrence-segments` and `scripts/fit recurrence-routes` fit the constants on an H100.
"""

import math

import torch

from seqmix.chunked import course
from seqmix.chunked.geometry import Geometry
from seqmix.chunked.problem import Problem, Step, gate_kind
from seqmix.runtime import sequences
from seqmix.runtime.plans.symbols import arithmetic
from seqmix.runtime.triton.launch import ceil_div

KEYS, VALUES, CHUNK = 128, 128, 64  # of a block's state, and of a step
# Costs, against one chunk of a walk: a chunk of a map, stitching one segment, and the launches of a split.
_MAP, _STITCH, _SPLIT = 0.8, 0.55, 1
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
def segment_length(processors: int, count: int, tokens: int, tracks: int, packed: bool, gate: str) -> int:
    """The tokens per segment if splitting time may fill the GPU better, else 0."""
    if packed and count > 1:
        return course.packed_segment(processors, count, tokens, tracks, CHUNK)
    rows = max(count * tracks, 1)
    chunks, most = ceil_div(tokens // max(count, 1), CHUNK), processors // rows
    if min(chunks, most) < 2:
        return 0

    def cost(pieces: int) -> float:
        # n pieces need 2 n - 3 blocks for their maps. In long ones, a gate per head often rules out half of those.
        length = ceil_div(chunks, pieces)
        forgets = gate == "head" and length >= _FORGETTING_CHUNKS
        waves = 1 if forgets else ceil_div(rows * (2 * pieces - 3), processors)
        return length * (1 + _MAP * waves) + _STITCH * pieces + _SPLIT

    balanced = math.isqrt(3 * chunks)  # between walking and stitching
    pieces = min(min(balanced, most), min(balanced, (most + 3) // 2, most), key=cost)
    return ceil_div(chunks, pieces) * CHUNK if cost(pieces) < chunks else 0


def slower(p: Problem | Step, direction: str) -> str | None:
    """The same for both directions, as each back end saves its own layout."""
    if isinstance(p, Step) and (reason := course.slower_step(p)):
        return reason
    if p.q.shape[3] * p.v.shape[3] < _LEAST_STATE:
        return "Triton is faster on such small heads"
    if gate_kind(p).gate != "channel" or getattr(p, "deterministic", False):  # which must keep to one kernel
        return None
    batch, length, heads, _ = p.v.shape
    if batch * length * heads >= _KDA_SMALL[p.v.dtype]:
        return None
    short = _KDA_SHORT_CHUNKS * CHUNK * sequences.count(batch, p.cu_seqlens)
    return "Triton is faster on so small a call" if p.v.dtype == torch.float16 or batch * length > short else None
