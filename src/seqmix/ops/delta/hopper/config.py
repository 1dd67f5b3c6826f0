"""How the Hopper kernels split time, and the calls that Triton's run faster, fitted on an H100."""

import math

import torch

from seqmix.ops.delta.problem import Problem
from seqmix.ops.delta.triton.call import gate_kinds
from seqmix.runtime import sequences
from seqmix.runtime.triton.launch import ceil_div

CHUNK, SIZE = 64, 128
# Costs, against one chunk of a walk: a chunk of a map, stitching one segment, and the launches of a split.
_MAP, _STITCH, _SPLIT = 0.8, 0.55, 1


def segment_length(processors: int, count: int, tokens: int, heads: int, packed: bool, gate: str) -> int:
    """The tokens per segment if splitting time may fill the GPU better, else 0."""
    rows = max(count * heads, 1)
    if packed and count > 1:
        # The lengths are not known here, so only sequences well beyond a processor's share of the work are cut.
        segment = max(ceil_div(5 * tokens * heads // (4 * processors), CHUNK), 8) * CHUNK
        return segment if rows <= 8 * processors and tokens >= 2 * segment - CHUNK else 0
    chunks, most = ceil_div(tokens // max(count, 1), CHUNK), processors // rows
    if min(chunks, most) < 2:
        return 0

    def cost(pieces: int) -> float:
        # n pieces need 2 n - 3 blocks for their maps. In long ones, a gate per head often rules out half of those.
        length = ceil_div(chunks, pieces)
        waves = 1 if gate == "head" and length >= 32 else ceil_div(rows * (2 * pieces - 3), processors)
        return length * (1 + _MAP * waves) + _STITCH * pieces + _SPLIT

    balanced = math.isqrt(3 * chunks)  # between walking and stitching
    pieces = min(min(balanced, most), min(balanced, (most + 3) // 2, most), key=cost)
    return ceil_div(chunks, pieces) * CHUNK if cost(pieces) < chunks else 0


def is_slower(p: Problem) -> bool:
    """Triton prepares KDA's chunks in parallel, which wins while they fit the GPU a few times over."""
    if gate_kinds(p)[0] != "channel" or p.deterministic:  # which must keep to one kernel, whatever the batch
        return False
    batch, length, heads, _ = p.v.shape
    if p.v.dtype == torch.float16:
        return batch * length * heads < 2**15
    return batch * length * heads < 2**14 and batch * length > 4 * CHUNK * sequences.count(batch, p.cu_seqlens)
