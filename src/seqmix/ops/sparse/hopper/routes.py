"""Which route is faster, from a call's shapes alone. The rates are those of an H100."""

from seqmix.ops.sparse.problem import Problem
from seqmix.runtime import sequences
from seqmix.runtime.plans.symbols import sym_max, sym_min

_MOST_MASK_BYTES = 2**30
_FLOPS = {"forward": 680e12, "backward": 210e12}  # the forward's products in a second, in each direction
_TILE_SECONDS, _GATHERED_BYTES, _SCATTERED_BYTES = 0.55e-6 / 132, 5.5e12, 2e12
_FEWEST_QUERIES = 64  # of a sequence, below which most rows of a dense tile would be empty


def masks(p: Problem, direction: str) -> bool:
    """A deterministic call must keep to one route, whatever its batch."""
    (batch, total, heads, key_size), total_k = p.q.shape, p.k.shape[1]
    count = sym_max(sequences.count(1, p.cu_seqlens), 1)
    queries, keys, channels = total / count, total_k / count, key_size + p.value_size
    if not p.has_own_values or p.deterministic or queries < _FEWEST_QUERIES or total_k == 0:
        return False
    if sequences.tile_ids(batch, total, p.cu_seqlens, 64) * 8 * p.indices.shape[2] * total_k > _MOST_MASK_BYTES:
        return False
    seen = sym_max(keys - queries / 2, keys / 2) if p.causal or p.key_ranges is not None else keys
    picked, lists = sym_min(seen, p.indices.shape[3] * p.block), heads // p.group
    if direction == "forward":
        for_key = max(_TILE_SECONDS / 64, 2 * int(channels) * max(1 / _GATHERED_BYTES, 64 / _FLOPS[direction]))
        gathering = picked * lists * -(-p.group // 64) * for_key
    else:
        gathering = picked * lists * -(-p.group // 32) * 4 * channels / _SCATTERED_BYTES
    return seen * heads * 2 * channels / _FLOPS[direction] < gathering
