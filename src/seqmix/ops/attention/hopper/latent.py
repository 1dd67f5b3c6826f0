"""A step on Hopper, for a cache whose values are its keys' first channels."""

import functools
from pathlib import Path

from seqmix.ops.attention.problem import Step
from seqmix.ops.attention.triton import step_config
from seqmix.runtime.hopper.launch import Kernel
from seqmix.runtime.hopper.structs import Struct
from seqmix.runtime.plans.buffers import Array
from seqmix.runtime.plans.plan import Plan
from seqmix.runtime.plans.symbols import sym_max
from seqmix.softmax.hopper import CACHE, INCLUDE, cache_arguments, gathering
from seqmix.softmax.kv_cache import FP8
from seqmix.softmax.triton import kv_cache

_ARGUMENTS = Struct(
    "Arguments",
    q=gathering.ROWS,
    k_cache=gathering.ROWS,
    results=gathering.RESULTS,
    cache=CACHE,
    bounds="const int*",  # null for a dense batch
    pieces="Piece*",
    sequences="int",
    key_heads="int",
    team="int",
    teams="int",
)
_WIDEST_PREFILL = 256  # up to which long sequences are faster on the tall tiles of forward.cu


def serves(p: Step) -> bool:
    cache, size = p.cache, p.q.shape[3]
    if not (cache.values_lie_in_keys and gathering.can_gather(cache.k_cache)):
        return False
    if size * cache.k_cache.element_size() % 16 or p.q.shape[1] * p.q.shape[2] >= 2**31 - 2**16:
        return False
    return size > _WIDEST_PREFILL or cache.k_cache.dtype == FP8 or step_config.most_short(p) is None


@functools.cache
def kernel(variant: gathering.Variant) -> Kernel:
    path = Path(__file__).parent / "latent.cu"
    return Kernel("seqmix_attention_hopper_latent", path, _ARGUMENTS, variant.macros(), (INCLUDE,))


def step(plan: Plan, p: Step, out: Array, lse: Array) -> None:
    cache, (_, tokens, heads, size) = p.cache, p.q.shape
    kv_cache.append(plan, cache, p.cu_seqlens)
    if out.numel() == 0:
        return
    key_heads = cache.k_cache.shape[2]
    group, quantized = heads // key_heads, cache.k_cache.dtype == FP8
    variant = gathering.Variant(p.q.dtype, int(size), int(out.shape[3]), p.scores.terms, quantized)
    results = gathering.results(plan, p.q, p.scores, out, lse, group) | gathering.scales(plan, cache)
    results |= {"left": p.window.left, "right": p.window.right}
    gathering.launch_with_split_keys(
        plan, kernel(variant), variant, sym_max(step_config.usual_queries(p), 1) * group, tokens * group, results,
        q=gathering.rows(plan, p.q), k_cache=gathering.rows(plan, cache.k_cache), bounds=p.cu_seqlens,
        cache=cache_arguments(plan, cache, p.key_mask, p.cu_seqlens is not None, most_short=0),
        sequences=cache.lengths.shape[0], key_heads=key_heads,
    )  # fmt: skip
