"""How the Hopper kernels split time, and the calls that Triton's run faster, fitted on an H100."""

import math

import torch

from seqmix.chunked.gates import gate_kind
from seqmix.chunked.geometry import Geometry
from seqmix.ops.delta.problem import Problem
from seqmix.runtime import sequences
from seqmix.runtime.plans.symbols import arithmetic
from seqmix.runtime.triton.launch import ceil_div

GEOMETRY = Geometry(key_size=128, value_size=128, keys=128, values=128, chunk=64)
# Costs, against one chunk of a walk: a chunk of a map, stitching one segment, and the launches of a split.
_MAP, _STITCH, _SPLIT = 0.8, 0.55, 1
# A packed batch's lengths are not known on the host, so only a sequence that is so much longer than a processor's share
# of the work is cut, into pieces of at least so many chunks, and only among so many walks for each processor.
_PACKED_EXCESS, _PACKED_LEAST_CHUNKS, _PACKED_MOST_WALKS = 1.25, 8, 8
_FORGETTING_CHUNKS = 32  # over which a gate per head often decays a state to nothing
# Triton prepares KDA's chunks in parallel, which wins below so many tokens x heads. In bfloat16, sequences must also
# average more than so many chunks.
_KDA_SMALL = {torch.bfloat16: 2**14, torch.float16: 2**15}
_KDA_SHORT_CHUNKS = 4


@arithmetic
def segment_length(processors: int, count: int, tokens: int, heads: int, packed: bool, gate: str) -> int:
    """The tokens per segment if splitting time may fill the GPU better, else 0."""
    rows, chunk = max(count * heads, 1), GEOMETRY.chunk
    if packed and count > 1:
        share = int(_PACKED_EXCESS * tokens * heads) // processors
        segment = max(ceil_div(share, chunk), _PACKED_LEAST_CHUNKS) * chunk
        return segment if rows <= _PACKED_MOST_WALKS * processors and tokens >= 2 * segment - chunk else 0
    chunks, most = ceil_div(tokens // max(count, 1), chunk), processors // rows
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
    return ceil_div(chunks, pieces) * chunk if cost(pieces) < chunks else 0


def slower(p: Problem, direction: str) -> str | None:
    """The same for both directions, as each back end saves its own layout."""
    if gate_kind(p).gate != "channel" or p.deterministic:  # which must keep to one kernel, whatever the batch
        return None
    batch, length, heads, _ = p.v.shape
    if batch * length * heads >= _KDA_SMALL[p.v.dtype]:
        return None
    short = _KDA_SHORT_CHUNKS * GEOMETRY.chunk * sequences.count(batch, p.cu_seqlens)
    return "Triton is faster on so small a call" if p.v.dtype == torch.float16 or batch * length > short else None
