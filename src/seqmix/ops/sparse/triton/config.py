"""The tiles of the kernels that gather keys. A tile's rows are one query's heads that share their keys."""

from dataclasses import dataclass

import triton
import triton.language as tl

from seqmix.ops.attention.triton import parts
from seqmix.ops.sparse.problem import Problem, Queries
from seqmix.picks.triton.listing import KeyLists
from seqmix.runtime import hardware
from seqmix.runtime.plans.plan import Arguments
from seqmix.runtime.triton.launch import power_of_two
from seqmix.softmax.kv_cache import FP8

SIZES = "queries", "heads", "groups", "key_heads", "length"


@dataclass(frozen=True, kw_only=True)
class Config:
    """The fields before `group` are those that `seqmix.ops.attention.triton.gathered` reads."""

    key_size: int
    value_size: int
    first_part: int
    second_part: int
    values: int
    shared: bool
    quantized: bool
    has_fp8: bool
    group: int
    rows: int
    inner: int
    precision: str
    warps: int
    stages: int
    phase: str = ""  # of a backward


def fits(gpu: hardware.Gpu, p: Problem) -> bool:
    return gpu.roomy or p.q.element_size() == 2 or max(p.q.shape[3], p.value_size) <= 128


def choose(gpu: hardware.Gpu, p: Queries, backward: bool) -> Config:
    key_size, value_size, itemsize = int(p.q.shape[3]), int(p.values.shape[3]), p.q.element_size()
    (first, second), values = parts.widths(key_size), power_of_two(value_size, 16)
    row_bytes = max(first, values) * itemsize
    rows = min(power_of_two(p.group, 16), 32 if itemsize == 2 and gpu.roomy else 16)
    inner = min(max((2**14 if backward or not gpu.roomy else 2**15) // row_bytes, 16), 64)
    # The tensor cores' float32 products keep each operand twice, which the widest heads' backward has no room for.
    precision = hardware.fp32_products(gpu) if itemsize == 4 and not (backward and row_bytes > 1024) else "ieee"
    return Config(
        key_size=key_size, value_size=value_size, first_part=first, second_part=second, values=values,
        shared=p.values_lie_in_keys, quantized=p.keys.dtype == FP8, has_fp8=gpu.arch >= 89, group=p.group, rows=rows,
        inner=inner, precision=precision,
        warps=8 if backward and row_bytes > 512 else 4, stages=3 if gpu.roomy and itemsize == 2 else 1,
    )  # fmt: skip


def programs(p: Queries, cfg: Config) -> int:
    return p.q.shape[0] * p.q.shape[1] * (p.q.shape[2] // cfg.group) * -(-cfg.group // cfg.rows)


def arguments(p: Queries, lists: KeyLists) -> Arguments:
    """Those that all kernels have."""
    sizes = p.q.shape[1], p.q.shape[2], p.indices.shape[2], p.keys.shape[2], p.keys.shape[1]
    return {
        "q": p.q,
        "key_lists": lists.rows,
        "counts": lists.counts,
        "width": lists.rows.shape[1],
        **dict(zip(SIZES, sizes)),
    }


@triton.jit
def assign(program: tl.tensor, sizes: tl.tuple, cfg: tl.constexpr) -> tl.tuple:
    """A program's batch index and token, its heads [rows, 1] and which of them exist, its key head and its key list."""
    queries, heads, groups, key_heads = sizes
    tiles: tl.constexpr = (cfg.group + cfg.rows - 1) // cfg.rows
    member = program % tiles * cfg.rows + tl.arange(0, cfg.rows)[:, None]
    first_head = program // tiles % (heads // cfg.group) * cfg.group
    query = (program // tiles // (heads // cfg.group)).to(tl.int64)
    key_head, number = first_head // (heads // key_heads), query * groups + first_head // (heads // groups)
    head = (first_head + member).to(tl.int64)
    return query // queries, query % queries, head, member < cfg.group, key_head.to(tl.int64), number
