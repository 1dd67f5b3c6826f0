"""Which of a step's sequences count as short, and the tiles of each kind. `scripts/fit attention-steps` fits them."""

from dataclasses import dataclass

from seqmix.ops.attention.problem import MAX_VALUE_SIZE, Step
from seqmix.ops.attention.triton import parts
from seqmix.runtime import hardware
from seqmix.runtime.plans.symbols import Size, sym_max, sym_min
from seqmix.runtime.triton.launch import ceil_div
from seqmix.softmax.scores import Terms
from seqmix.softmax.triton.combine import MOST_SPLITS
from seqmix.softmax.triton.kv_cache import Layout

_MOST_SHORT = 16  # queries
_LEAST_SPLIT_KEYS, _PROGRAMS_PER_PROCESSOR = 256, 3
_FP8_PROGRAMS = 8  # for each processor. Widening the keys takes time, which more programs of fewer warps hide.
_TILE_BYTES = 16384  # of keys. A short sequence has twice that where there is room, in two stages.
_LONG_ROWS = 128
_MANY_KEYS = 4096  # which a few tiles of queries visit sooner in splits


@dataclass(frozen=True, kw_only=True)
class Config(Layout):
    first_part: int  # of a key's channels, as in parts.py
    second_part: int
    rows: int
    inner: int
    short: bool  # a tile's rows are the queries of all the heads that share a key head, and keys may be split
    terms: Terms
    precision: str
    has_fp8: bool


def most_short(p: Step) -> int | None:
    """The most queries of a short sequence, or None if all of this step's count as short."""
    batch, queries, heads, _ = p.q.shape
    if p.cu_seqlens is not None:
        return _MOST_SHORT if queries - p.cache.lengths.shape[0] >= _MOST_SHORT else None
    if queries <= _MOST_SHORT:
        return None
    idle = 2 * batch * heads * ceil_div(queries, _LONG_ROWS) < hardware.describe(p.q.device).processors
    return None if idle and p.cache.capacity > _MANY_KEYS else _MOST_SHORT


def usual_queries(p: Step) -> Size:
    """Of a short sequence. Beside long ones, most are taken to be decoding."""
    if p.cu_seqlens is None:
        return p.q.shape[1]
    mean = ceil_div(p.q.shape[1], sym_max(p.cache.lengths.shape[0], 1))
    return mean if mean <= _MOST_SHORT else 1


def splits(gpu: hardware.Gpu, p: Step, programs: Size) -> Size:
    wanted = _FP8_PROGRAMS if p.cache.k_cache.element_size() == 1 else _PROGRAMS_PER_PROCESSOR
    filling = ceil_div(wanted * gpu.processors, sym_max(programs, 1))
    shortest = sym_min(p.cache.capacity, p.q.shape[1] + p.window.left) // _LEAST_SPLIT_KEYS
    # The shortest splits pay only while all of them run at once. Beyond that, they are twice as long.
    worthwhile = sym_max(shortest // 2, sym_min(shortest, 2 * gpu.processors // sym_max(programs, 1)))
    return sym_max(sym_min(filling, worthwhile, MOST_SPLITS), 1)


def choose(gpu: hardware.Gpu, p: Step, short: bool) -> Config:
    layout, itemsize = Layout.fields(p.cache), p.q.element_size()
    in_parts = layout["shared"] or layout["keys"] > MAX_VALUE_SIZE
    first, second = parts.widths(layout["key_size"]) if in_parts else (layout["keys"], 0)
    size, group = max(first, layout["values"]), p.q.shape[2] // p.cache.k_cache.shape[2]
    rows, warps = 16 if itemsize == 4 or (short and usual_queries(p) * group <= 16) else 32, 4
    if not short and itemsize == 2 and size <= 256:
        rows, warps = (_LONG_ROWS, 8) if gpu.roomy else (64, 4)
    if rows == 16 and size <= 128 and p.cache.k_cache.element_size() == 1:
        warps = 2
    fitting = _TILE_BYTES // (size * itemsize)
    staged = gpu.roomy and fitting >= 16  # a product needs 16 keys, even where they pass the tile's bytes
    doubled = short and staged
    inner = min(64, max(fitting, 16)) * (1 + doubled)
    return Config(
        **layout, first_part=first, second_part=second, rows=rows, inner=inner, short=short, terms=p.scores.terms,
        precision=hardware.fp32_products(gpu) if itemsize == 4 else "ieee", has_fp8=gpu.arch >= 89, warps=warps,
        stages=1 if not staged else 2 if doubled else 3,
    )  # fmt: skip
