"""Which route is fastest, from a call's shapes alone. All give the same results, so each direction takes its own.

The rates were measured on an H100.
"""

from seqmix.ops.sparse.problem import Problem
from seqmix.runtime import hardware, sequences
from seqmix.runtime.plans.symbols import sym_max, sym_min
from seqmix.runtime.triton.launch import power_of_two

GATHERED, BY_BLOCK, MASKED = "gathered", "by block", "masked"
_MOST_MASK_BYTES = 2**30
_FEWEST_QUERIES = 64  # of a sequence, below which most rows of a tile of several queries would be empty
# The forward's products in a second, in each direction.
_MASKED_FLOPS, _BLOCK_FLOPS = {"forward": 600e12, "backward": 215e12}, {"forward": 400e12, "backward": 100e12}
_KEY_SECONDS, _CHANNEL_SECONDS = 90e-12, 0.11e-12  # of the gathering forward, for up to 64 heads
_MEMORY_BYTES = 2.6e12  # in a second, also for atomics


def choose(p: Problem, direction: str, routes: tuple[str, ...]) -> str:
    """A deterministic call must keep to one route, whatever its batch."""
    count = sym_max(sequences.count(1, p.cu_seqlens), 1)
    queries, keys = p.q.shape[1] / count, p.k.shape[1] / count
    if p.deterministic or queries < _FEWEST_QUERIES:
        return GATHERED
    seen = sym_max(keys - queries / 2, keys / 2) if p.causal or p.key_ranges is not None else keys
    best, least = GATHERED, _seconds(p, GATHERED, direction, seen)
    for route in routes:
        if serves(p, route) and (seconds := _seconds(p, route, direction, seen)) < least:
            best, least = route, seconds
    return best


def serves(p: Problem, route: str) -> bool:
    (batch, total, groups, picks), total_k = p.indices.shape, p.k.shape[1]
    if not p.has_own_values or batch * total * picks * total_k == 0:
        return False
    if route == MASKED:
        return sequences.tile_ids(batch, total, p.cu_seqlens, 64) * 8 * groups * total_k <= _MOST_MASK_BYTES
    # A block of K and V must fit in shared memory, and under `key_ranges` the queries' blocks do not line up.
    channels = power_of_two(int(p.q.shape[3]), 16) + power_of_two(int(p.value_size), 16)
    fits = power_of_two(int(p.block), 16) * channels <= (2**15 if hardware.describe(p.q.device).roomy else 2**14)
    is_packable = 8 < p.block <= 128 and picks <= 2**13  # into an entry's bits
    return fits and channels <= 512 and is_packable and p.q.element_size() == 2 and p.key_ranges is None


def _seconds(p: Problem, route: str, direction: str, seen: float) -> float:
    """For one query that sees so many keys."""
    heads, block, channels = int(p.q.shape[2]), int(p.block), int(p.q.shape[3]) + int(p.value_size)
    picked = sym_min(seen, p.indices.shape[3] * block)
    if route == MASKED:
        return seen * heads * 2 * channels / _MASKED_FLOPS[direction]
    if route == BY_BLOCK:
        table = 4 * p.indices.shape[2] * p.k.shape[0] * p.k.shape[1] / block
        partials = picked / block * heads * channels  # which a second kernel reads
        return picked * heads * 2 * channels / _BLOCK_FLOPS[direction] + (table + partials) / _MEMORY_BYTES
    if direction == "forward":
        return picked * (heads // p.group * -(-p.group // 64) * (_KEY_SECONDS + _CHANNEL_SECONDS * channels))
    return picked * (heads // p.group * -(-p.group // 32) * 4 * channels / _MEMORY_BYTES)
