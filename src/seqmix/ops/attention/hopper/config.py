"""The Hopper kernels' tiles, and the calls that Triton's run faster, fitted on an H100."""

from seqmix.ops.attention.problem import Problem
from seqmix.runtime import sequences
from seqmix.runtime.triton import hardware


def tile(p: Problem, by_key: bool) -> int:
    """The tokens in a job: QUERIES of forward.cu, or KEYS of backward.cu."""
    return 64 if by_key and p.q.shape[3] > 128 else 128


def wave(p: Problem) -> int:
    """`wave` of backward.cu. In a packed batch, jobs keep in step less well, which pays only with grouped heads."""
    pays = p.right == 0 and (p.cu_seqlens is None or p.q.shape[2] > p.k.shape[2])
    return hardware.describe(p.q.device).processors if pays else 0


def _jobs(p: Problem, by_key: bool) -> float:
    """Jobs per processor."""
    (batch, length, heads, _), bounds = (p.k if by_key else p.q).shape, p.cu_seqlens
    return heads * sequences.slots(batch, length, bounds, tile(p, by_key)) / hardware.describe(p.q.device).processors


def _mean_length(p: Problem, total: int) -> float:
    return total / max(sequences.count(1, p.cu_seqlens), 1)


def forward_is_slower(p: Problem) -> bool:
    """For heads of 64, Triton's tiles are half as tall, and several share a processor."""
    if p.q.shape[3] > 64 or p.deterministic:  # which must keep to one kernel, whatever the batch
        return False
    return _mean_length(p, p.q.shape[1]) <= 64 or _jobs(p, False) <= 1


def backward_is_slower(p: Problem) -> bool:
    size, group = p.q.shape[3], p.q.shape[2] // p.k.shape[2]
    keys = _mean_length(p, p.k.shape[1])
    if size > 128:
        return size == 256 and p.right != 0 and keys <= 512
    # Short walks do not pay for zeroing and converting those sums, and Triton's narrower tiles fill an idle GPU better.
    idle = _jobs(p, True) <= (1 if size == 64 else 0.5 if group > 1 else 0)
    return idle or min(keys, p.left + p.right + 1) < 512
