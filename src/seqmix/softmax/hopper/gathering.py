"""What the kernels that gather their keys are compiled for, their arguments, and combining their split keys."""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from seqmix.runtime.hopper.launch import FORMATS, NUMBERS, TMA_ALIGNMENT, Kernel, numbers
from seqmix.runtime.hopper.structs import Struct
from seqmix.runtime.plans.buffers import Array
from seqmix.runtime.plans.plan import Arguments, Plan
from seqmix.runtime.plans.symbols import Size, sym_min
from seqmix.softmax.hopper import INCLUDE
from seqmix.softmax.kv_cache import KVCache
from seqmix.softmax.scores import CUDA_SCORES, Scores, Terms

ROWS = Struct("Rows", data="const char*", batch_stride="i64", token_stride="i64", head_stride="i64")
SCALE = Struct("Scale", values=NUMBERS, stride="int", factor="float")  # which serves if there are no values
RESULTS = Struct(
    "Results",
    out="Vector*",  # [batch, tokens, heads, V_SIZE]
    lse="float*",
    partials="float*",  # [pieces, piece_rows, V_SIZE]
    partial_lse="float*",
    sinks=NUMBERS,
    k_scale=SCALE,  # these two only if QUANTIZED
    v_scale=SCALE,
    scores=CUDA_SCORES,
    tokens="int",
    heads="int",
    group="int",  # the heads in a work tile's rows
    piece_rows="int",
    left="int",  # the window
    right="int",
)
_COMBINE = Struct("Arguments", results=RESULTS, pieces="const Piece*", team="int")
_PIECE_WORDS = 11
_MOST_TEAM = 8
_ROOM, _MOST_STAGES = 27, 6  # in slabs of 8 KiB


@dataclass(frozen=True)
class Variant:
    dtype: torch.dtype
    key_size: int
    value_size: int
    terms: Terms
    quantized: bool = False
    shares_values: bool = True  # which are the keys' first channels

    def fits(self) -> bool:
        """Whether rows are whole vectors, and three stages and Q's registers have room."""
        vector = 16 if self.quantized else 8
        if self.shares_values:
            return self.key_size % vector == 0 and self.value_size % 8 == 0
        return all(size % vector == 0 and size <= 256 for size in (self.key_size, self.value_size))

    def macros(self) -> dict[str, Any]:
        half, others = -(-self.value_size // 128), -(-self.key_size // 64)  # in slabs
        if self.shares_values:
            half, others = max(half, others // 2), 1
        stages = min((_ROOM - half * self.shares_values) // (2 * half + others), _MOST_STAGES)
        return {
            "FORMAT": FORMATS[self.dtype],
            "QK_SIZE": self.key_size,
            "V_SIZE": self.value_size,
            **self.terms.macros(),
            "QUANTIZED": self.quantized,
            "SHARES_VALUES": self.shares_values,
            "OTHER_SLABS": others,
            "HALF_SLABS": half,
            "STAGES": max(stages, 3),
            "EARLY_STAGES": stages,
            "PIECE_WORDS": _PIECE_WORDS,
        }


def can_gather(x: Array) -> bool:
    """Whether cp.async can read the rows of `x` [batch, time, heads, channels] in place."""
    *strides, channel = x.stride()
    return (
        channel == 1 and (x.data_ptr() | (strides[0] | strides[1] | strides[2]) * x.element_size()) % TMA_ALIGNMENT == 0
    )


def rows(plan: Plan, x: Array) -> Arguments:
    """The value of ROWS, for a copy if need be."""
    x = x if can_gather(x) else plan.copy(x)
    batch, token, head, _ = (stride * x.element_size() for stride in x.stride())
    return {"data": x, "batch_stride": batch, "token_stride": token, "head_stride": head}


def scales(plan: Plan, cache: KVCache) -> Arguments:
    """Those of RESULTS."""
    return {
        name: {"values": numbers(plan, x), "stride": int(x is not None and x.shape[0] != 1), "factor": factor}
        for name, (x, factor) in (("k_scale", cache.key_scale), ("v_scale", cache.value_scale))
    }


def results(plan: Plan, q: Tensor, scores: Scores, out: Array, lse: Array, group: Size) -> Arguments:
    """The value of RESULTS, with no pieces, scales or window."""
    own = {"out": out, "lse": lse, "sinks": numbers(plan, scores.sinks), "scores": scores.cuda_arguments(q)}
    return RESULTS.zeros() | own | {"tokens": q.shape[1], "heads": q.shape[2], "group": group}


def launch_with_split_keys(
    plan: Plan,
    kernel: Kernel,
    variant: Variant,
    usual_rows: Size,
    most_rows: Size,
    results: Arguments,
    **arguments: Any,
) -> None:
    """Launch a kernel that has `pieces`, `team` and `teams` as split_keys.cuh means them, and then combine.cu.

    The rows are those of a sequence and key head.
    """
    work_tiles = (usual_rows + 63) // 64
    team = next(n for n in range(_MOST_TEAM, 0, -1) if work_tiles % n == 0)
    teams = max(plan.gpu.processors // team, 1)
    count, piece_rows = 2 * teams * team, sym_min(most_rows, 64)
    pieces = plan.new("pieces", (count, _PIECE_WORDS), torch.int32)
    results = results | {
        "partials": plan.new("partials", (count, piece_rows, variant.value_size)),
        "partial_lse": plan.new("partial_lse", (count, piece_rows)),
        "piece_rows": piece_rows,
    }
    plan.launch(kernel, teams * team, results=results, pieces=pieces, team=team, teams=teams, **arguments)
    plan.launch(combine_kernel(variant.dtype, variant.value_size), count, results=results, pieces=pieces, team=team)


@functools.cache
def combine_kernel(dtype: torch.dtype, value_size: int) -> Kernel:
    macros = Variant(dtype, value_size, value_size, Terms()).macros()
    return Kernel("seqmix_attention_hopper_combine", Path(__file__).parent / "combine.cu", _COMBINE, macros, (INCLUDE,))
