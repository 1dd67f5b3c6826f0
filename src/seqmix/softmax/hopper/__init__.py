"""What the Hopper kernels of the softmax operators share."""

from pathlib import Path

from seqmix.runtime.hopper.launch import INTEGERS, integers
from seqmix.runtime.hopper.structs import Struct
from seqmix.runtime.plans.buffers import Array
from seqmix.runtime.plans.plan import Arguments, Plan
from seqmix.softmax.kv_cache import KVCache

INCLUDE = Path(__file__).parent / "include"
CACHE = Struct(
    "Cache",
    lengths=INTEGERS,
    starts=INTEGERS,
    pages=INTEGERS,
    key_mask="const bool*",  # [sequences, capacity], or null
    width="int",  # of `pages`
    count="int",  # of the cache's pages
    page_size="int",
    capacity="int",
    appended="int",  # to each sequence, or -1 for as many as it has queries
    most_short="int",  # sequences with no more queries count as decoding
)


def cache_arguments(plan: Plan, cache: KVCache, key_mask: Array | None, packed: bool, most_short: int) -> Arguments:
    """The values of CACHE."""
    return {
        **{name: integers(plan, getattr(cache, name)) for name in ("lengths", "starts", "pages")},
        "key_mask": plan.dense(key_mask),
        "width": cache.table_width,
        "count": cache.k_cache.shape[0],
        "page_size": cache.k_cache.shape[1],
        "capacity": cache.capacity,
        "appended": -1 if cache.k is not None and packed else cache.appended,
        "most_short": most_short,
    }
