"""The order of the Hopper kernels' work tiles, and the calls that Triton runs faster.

`scripts/fit attention-order` and `scripts/fit attention-routes` fit them on an H100.
"""

from seqmix.ops.attention.hopper.tiling import Tiles
from seqmix.ops.attention.problem import Problem
from seqmix.runtime import hardware, sequences
from seqmix.runtime.plans.symbols import sym_max, sym_min

# The bytes that the work tiles of one section of heads may share in the L2 cache, and the fewest key heads in a
# section.
_L2_BYTES, _LEAST_SWIZZLE = 2**25, 4
_MOST_ORDERED_KEYS, _FAR_KEYS = 2048, 2048
_LEAST_MULTICAST_WAVES = 2
NEVER_ORDERED, ALWAYS_ORDERED = -(2**31), 2**31 - 1


def l2_swizzle(p: Problem, keys: int, tiles: Tiles) -> int:
    """The batch-heads that run together. `keys` is the length of their time axis."""
    size, value_size, by_key = p.q.shape[3], p.v.shape[3], tiles.by_key
    channels = size + value_size + (2 * size if by_key else 0)  # the backward also adds to dq, in float32
    streamed = 2 * (p.q.shape[1] if by_key else keys) * channels
    per_key_head = 1 if by_key else p.q.shape[2] // p.k.shape[2] // tiles.packed_heads
    return sym_max(_L2_BYTES // sym_max(streamed, 1), _LEAST_SWIZZLE) * per_key_head


def wave(p: Problem, tiles: Tiles) -> int:
    """The `wave` of `BlockRange`. A packed batch keeps in step less well, so there it pays only with grouped heads.

    Work tiles that add dQ in order must all go one way. With waves, dK's and dV's order of sums depends on the batch.
    """
    pays = p.window.right == 0 and (p.cu_seqlens is None or p.q.shape[2] > p.k.shape[2])
    clusters = hardware.describe(p.q.device).processors // tiles.cluster
    return clusters if pays and ordered_keys(p) == NEVER_ORDERED else 0


def _keys_seen(p: Problem) -> float:
    """By a query, roughly."""
    return sym_min(_mean_length(p, p.k.shape[1]), p.window.left + p.window.right + 1)


def ordered_keys(p: Problem) -> int:
    """The most keys that a tile of queries may span for the work tiles to take turns at its dQ.

    Turns spare two passes over dQ, which long chains of them outweigh. Under a block mask, work tiles advance unevenly
    and would wait for each other. What `key_ranges` span is known only on the device.
    """
    if p.deterministic or (p.mask.blocks is None and _keys_seen(p) <= _MOST_ORDERED_KEYS):
        return ALWAYS_ORDERED
    return _MOST_ORDERED_KEYS if p.mask.blocks is None and p.mask.key_ranges is not None else NEVER_ORDERED


def has_long_rows(p: Problem) -> bool:
    """Whether each query sees enough keys for taller forward tiles. A deterministic call must keep to one kernel."""
    return not p.deterministic and p.mask.blocks is None and _keys_seen(p) >= _FAR_KEYS


def multicasts(p: Problem, tiles: Tiles) -> bool:
    """Whether work tiles of twice the rows waste little: every query sees every key, and they still fill the GPU."""
    is_plain = p.cu_seqlens is None and not p.mask.ranged and sym_min(p.window.left, p.window.right) >= p.k.shape[1] - 1
    if tiles.cluster > 1 or p.q.shape[3] <= 64 or not is_plain or not has_long_rows(p):
        return False
    return (p.q.shape[1] - 1) // tiles.outer % 2 == 1 and _waves(p, False) >= _LEAST_MULTICAST_WAVES


def _waves(p: Problem, by_key: bool) -> float:
    """Work tiles per processor."""
    (batch, length, heads, _), bounds = (p.k if by_key else p.q).shape, p.cu_seqlens
    return heads * sequences.tile_ids(batch, length, bounds, 128) / hardware.describe(p.q.device).processors


def _mean_length(p: Problem, total: int) -> float:
    return total / sym_max(sequences.count(1, p.cu_seqlens), 1)


def slower(p: Problem, direction: str) -> str | None:
    is_slower = _forward_is_slower if direction == "forward" else _backward_is_slower
    return "Triton is faster on so small a call" if is_slower(p) else None


def _forward_is_slower(p: Problem) -> bool:
    """For heads of 64, Triton's tiles are half as tall, and several share a processor."""
    if p.q.shape[3] > 64 or p.deterministic:  # which must keep to one kernel, whatever the batch
        return False
    return _mean_length(p, p.q.shape[1]) <= 64 or _waves(p, False) <= 1


def _backward_is_slower(p: Problem) -> bool:
    """Triton's narrower tiles fill an idle GPU better, and waste less on very short sequences."""
    size, group = p.q.shape[3], p.q.shape[2] // p.k.shape[2]
    if p.deterministic or max(size, p.v.shape[3]) > 256:
        return False
    idle = _waves(p, True) <= (1 if size <= 64 else 0.5 if group > 1 else 0)
    return idle or _mean_length(p, p.k.shape[1]) <= 64
