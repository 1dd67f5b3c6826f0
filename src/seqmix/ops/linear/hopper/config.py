"""The Hopper kernels' sizes, and how they deal out the work. `scripts/fit recurrence-segments` fits it on an H100."""

from seqmix.chunked.geometry import Geometry
from seqmix.chunked.hopper import scheduler
from seqmix.chunked.problem import Problem, Step
from seqmix.runtime.plans.symbols import arithmetic
from seqmix.runtime.triton.launch import ceil_div

KEYS, VALUES, CHUNK = 128, 64, 128  # of a warpgroup's state, and between two states that are kept
_LEAST_SEGMENT = 2 * CHUNK
_FULL = 0.9  # of the processors: so many blocks count as filling the GPU


def geometry(p: Problem | Step) -> Geometry:
    key_size, value_size = int(p.q.shape[3]), int(p.v.shape[3])
    keys, slices = ceil_div(key_size, KEYS) * KEYS, ceil_div(value_size, VALUES)
    return Geometry(key_size=key_size, value_size=value_size, keys=keys, values=VALUES, chunk=CHUNK, slices=slices)


@arithmetic
def segment_length(processors: int, count: int, tokens: int, state_tiles: int, packed: bool) -> int:
    """The tokens per segment if splitting time may fill the GPU better, else 0."""
    if packed and count > 1:
        return scheduler.packed_segment(processors, count, tokens, state_tiles, CHUNK)
    length = tokens // max(count, 1)
    segments = min(processors // max(count * state_tiles, 1), length // _LEAST_SEGMENT)
    return ceil_div(length, segments * CHUNK) * CHUNK if segments > 1 else 0


def halves(processors: int, key_heads: int, passes: int) -> bool:
    """Whether a backward takes half of the heads at a time. That halves the states' gradients that it must hold."""
    return key_heads % 2 == 0 and passes >= 2 * _FULL * processors


@arithmetic
def members(processors: int, chunks: int, v_slices: int) -> int:
    """How many of the `v_slices` that share q and k one work tile sums: all, unless that leaves SMs idle."""
    divisors = [n for n in range(v_slices, 0, -1) if v_slices % n == 0]
    return next((n for n in divisors if chunks * (v_slices // n) >= _FULL * processors), 1)


def slower(p: Problem | Step, direction: str) -> str | None:
    return scheduler.slower_step(p) if isinstance(p, Step) else None
