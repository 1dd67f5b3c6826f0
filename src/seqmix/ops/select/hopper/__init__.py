"""The Hopper back end of `select_keys`: a radix top-k, after scores from CUDA where that is faster than Triton."""

import functools
from pathlib import Path

import torch

from seqmix.ops.select import triton
from seqmix.ops.select.problem import Problem
from seqmix.ops.select.triton import chunks, scores
from seqmix.ops.select.triton.chunks import Chunks, Stage
from seqmix.runtime import sequences
from seqmix.runtime.hopper.launch import FORMATS, InRows, Kernel, for_tma
from seqmix.runtime.hopper.structs import Struct
from seqmix.runtime.plans.buffers import Array
from seqmix.runtime.plans.plan import Arguments, Loop, Plan
from seqmix.runtime.plans.symbols import sym_min
from seqmix.runtime.triton.launch import ceil_div, power_of_two

_CHUNKS = Struct(
    "Chunks",
    spans="const Span*",
    ranks="int*",
    **dict.fromkeys(("queries", "size", "groups", "width", "most_unscored"), "int"),
)
_SCORES = Struct(
    "Arguments",
    q="Tensor",  # [queries of the batch, heads, groups, D]
    k="Tensor",
    weights="const float*",  # or null
    chunks=_CHUNKS,
    turn="int",
    heads="int",
    blocks="int",  # in the grid
)
_TOP_K = Struct(
    "Arguments",
    chunks=_CHUNKS,
    faults="const int*",  # for each row of ranks, or null
    out="int*",
    **dict.fromkeys(("turn", "pool", "count", "first_forced", "last_forced"), "int"),
)
_COLUMNS, _STAGE_KEYS, _RUN = 256, 128, 1024  # of a work tile's product, and its keys
# For a CTA's threads: the room in its shortlist, and the CTAs on a processor.
_TOP_K_FORMS = {128: (1024, 10), 256: (4608, 5), 512: (6144, 3), 1024: (8192, 1)}


def unsupported(p: Problem) -> str | None:
    return f"it needs bfloat16 or float16, got {p.q.dtype}" if p.q.dtype not in FORMATS else triton.unsupported(p)


def step(plan: Plan, p: Problem, out: Array) -> None:
    chunks.select(plan, p, out, _scorer if _has_cuda_scores(p) else scores.scorer, _choose)


def _has_cuda_scores(p: Problem) -> bool:
    """Other calls have so few heads or queries that their products do not bound them."""
    if p.pool != 1 or p.pages is not None or p.q.shape[3] % 8 or p.q.shape[3] > 128 or not 8 <= p.heads <= 64:
        return False
    return p.k.shape[1] > 0 and p.q.shape[0] * p.q.shape[1] > sequences.count(p.q.shape[0], p.cu_seqlens)


@functools.cache
def scores_kernel(dtype: torch.dtype, size: int, padded_heads: int, relu: bool) -> Kernel:
    macros = {"FORMAT": FORMATS[dtype], "SIZE": size, "HEADS": padded_heads, "RELU": relu}
    macros |= {"COLUMNS": _COLUMNS, "STAGE_KEYS": _STAGE_KEYS, "RUN": _RUN}
    return Kernel("seqmix_select_hopper_scores", Path(__file__).parent / "scores.cu", _SCORES, macros)


@functools.cache
def top_k_kernel(threads: int) -> Kernel:
    shortlist, occupancy = _TOP_K_FORMS[threads]
    macros = {"CTA_THREADS": threads, "INVALID_PICK": sequences.INVALID, "SHORTLIST": shortlist}
    macros["OCCUPANCY"] = occupancy
    return Kernel("seqmix_select_hopper_top_k", Path(__file__).parent / "top_k.cu", _TOP_K, macros)


def _scorer(plan: Plan, p: Problem, found: Chunks) -> Stage:
    padded_heads = power_of_two(int(p.heads))
    q = plan.merged(for_tma(plan, p.q), 2, 1, 1)
    (queries, _, size), (token, head, _) = q.shape, q.stride()
    q = q.as_strided((queries, p.heads, p.groups, size), (token, head, p.heads * head, 1))
    work_tiles = ceil_div(found.size, _COLUMNS // padded_heads) * p.groups * ceil_div(found.width, _RUN)
    blocks, kernel = sym_min(work_tiles, plan.gpu.processors), scores_kernel(p.q.dtype, int(size), padded_heads, p.relu)
    arguments: Arguments = {
        "q": InRows(q, padded_heads),
        "k": InRows(for_tma(plan, p.k), _STAGE_KEYS),
        "chunks": found._asdict(),
    }
    arguments |= {"weights": plan.dense(p.weights, torch.float32), "heads": p.heads, "blocks": blocks}
    return lambda turn: plan.launch(kernel, blocks, **arguments, turn=turn)


def _choose(plan: Plan, p: Problem, found: Chunks, turn: Loop, faults: Array | None, out: Array) -> None:
    few_rows = found.size * p.groups <= 2 * plan.gpu.processors
    threads = (
        128 if found.width <= 2048 else 1024 if few_rows or found.width > 2**17 else 512 if found.width > 2**14 else 256
    )
    plan.launch(
        top_k_kernel(threads), found.size * p.groups, chunks=found._asdict(), faults=faults, out=out, turn=turn,
        pool=p.pool, count=p.choice.count, first_forced=p.choice.first, last_forced=p.choice.last,
    )  # fmt: skip
