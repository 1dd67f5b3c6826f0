"""The route by block of keys, with a CUDA kernel for the forward's GEMMs."""

import functools
from pathlib import Path

import torch

from seqmix.ops.sparse.problem import Problem
from seqmix.ops.sparse.triton import by_block
from seqmix.ops.sparse.triton.by_block import backward as backward
from seqmix.ops.sparse.triton.by_block.inverting import Config
from seqmix.runtime.hopper.launch import FORMATS, Kernel
from seqmix.runtime.hopper.structs import Struct
from seqmix.runtime.plans.buffers import Array
from seqmix.runtime.plans.plan import Arguments, Plan
from seqmix.runtime.plans.symbols import Size
from seqmix.softmax.hopper import INCLUDE, gathering
from seqmix.softmax.scores import CUDA_SCORES, Terms

_ARGUMENTS = Struct(
    "Arguments",
    **dict.fromkeys("qkv", gathering.ROWS),
    entries="const Entry*",
    work_tiles="const WorkTile*",
    counters="const int*",
    partials="Vector*",
    partial_lse="float*",
    scores=CUDA_SCORES,
    **dict.fromkeys(("turn", "size", "picks", "tokens", "heads"), "int"),
    key_group="int",  # the heads for each key head
    sets="int",  # the CTAs for each work tile, which each take GROUP heads
)


@functools.cache
def forward_kernel(dtype: torch.dtype, cfg: Config) -> Kernel:
    macros = {"FORMAT": FORMATS[dtype], "QK_SIZE": cfg.key_size, "V_SIZE": cfg.value_size, **Terms().macros()}
    macros |= {"KEYS": cfg.inner, "GROUP": cfg.group, "OCCUPANCY": 2 if max(cfg.keys, cfg.values) <= 128 else 1}
    path = Path(__file__).parent / "block_forward.cu"
    return Kernel("seqmix_sparse_attention_hopper_block_forward", path, _ARGUMENTS, macros, (INCLUDE,))


def forward(plan: Plan, p: Problem, out: Array, lse: Array) -> None:
    rows = {name: gathering.rows(plan, x) for name, x in zip("qkv", (p.q, p.k, p.values))}

    def attend(plan: Plan, p: Problem, programs: Size, cfg: Config, arguments: Arguments) -> None:
        inverse, heads = arguments.pop("inverse"), p.q.shape[2]
        lists = {name: getattr(inverse, name) for name in ("entries", "work_tiles", "counters", "size", "picks")}
        plan.launch(
            forward_kernel(p.q.dtype, cfg), programs, **rows, **lists, **arguments, key_group=heads // p.k.shape[2],
            sets=heads // inverse.groups // cfg.group, scores=p.scores.cuda_arguments(p.q),
        )  # fmt: skip

    by_block.forward(plan, p, out, lse, attend)
