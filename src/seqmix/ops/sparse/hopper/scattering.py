"""The backward that gathers each query's keys, and scatters their gradients with atomics."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
import triton.language as tl

from seqmix.ops.attention.triton import parameters
from seqmix.ops.sparse.hopper.gathered import KEY_LISTS, key_lists
from seqmix.ops.sparse.problem import Problem
from seqmix.runtime.hopper.launch import FORMATS, Kernel
from seqmix.runtime.hopper.structs import Struct
from seqmix.runtime.plans.buffers import Array, Arrays
from seqmix.runtime.plans.plan import Plan
from seqmix.runtime.plans.symbols import sym_min
from seqmix.runtime.protocols import Gradients
from seqmix.runtime.triton.fills import fill
from seqmix.runtime.triton.launch import ceil_div, kernel
from seqmix.softmax.hopper import INCLUDE, gathering

_ARGUMENTS = Struct(
    "Arguments",
    **dict.fromkeys(("q", "out", "d_out"), gathering.ROWS),
    keys=KEY_LISTS,
    lse="const float*",
    d_lse="const float*",  # these two may be null
    delta="float*",
    d_q="Vector*",
    totals="Quad*",  # of dK, [keys, key heads, channels rounded up to 32]. They start at zero.
    scale="float",
    **dict.fromkeys(("tokens", "heads", "key_heads", "group", "blocks"), "int"),
)
_LINES = tl.constexpr(64)  # of 32 channels, that a program converts
TUNING = {"NO_LOADS": 0, "NO_ADDS": 0, "HALF": 0}


@dataclass(frozen=True)
class _Config:
    size: int
    warps: int = 4
    stages: int = 1


def serves(p: Problem) -> bool:
    return not p.has_own_values and not p.deterministic and p.q.shape[3] > 64


@functools.cache
def backward_kernel(dtype: torch.dtype, key_size: int, value_size: int) -> Kernel:
    macros = {"FORMAT": FORMATS[dtype], "QK_SIZE": key_size, "V_SIZE": value_size, "SHARES_VALUES": True, **TUNING}
    path = Path(__file__).parent / "backward.cu"
    return Kernel("seqmix_sparse_attention_hopper_backward", path, _ARGUMENTS, macros, (INCLUDE,))


@kernel("seqmix_sparse_attention_finish_keys", "lines")
def _finish(totals: tl.tensor, d_k: tl.tensor, lines: tl.tensor, cfg: tl.constexpr) -> None:
    """The channel with the bits (a b c c d) has the place (a c c b d) in its line, as in a thread's accumulators."""
    per_row: tl.constexpr = (cfg.size + 31) // 32
    line, column = tl.program_id(0).to(tl.int64) * _LINES + tl.arange(0, _LINES)[:, None], tl.arange(0, 32)[None, :]
    x = tl.load(totals + line * 32 + column, line < lines)
    x = tl.reshape(tl.permute(tl.reshape(x, [_LINES, 2, 4, 2, 2]), [0, 1, 3, 2, 4]), [_LINES, 32])
    channel = line % per_row * 32 + column
    tl.store(d_k + line // per_row * cfg.size + channel, x, (line < lines) & (channel < cfg.size))


def backward(plan: Plan, p: Problem, kept: Sequence[Array], grads: Gradients[Array]) -> Arrays:
    found: Arrays = {name: p.new_gradient(name) for name in "qk"}
    (_, tokens, heads, size), lse = p.q.shape, plan.dense(kept[1])
    lines = p.k.shape[0] * p.k.shape[1] * p.k.shape[2] * ceil_div(int(size), 32)
    fill(plan, 0, totals := plan.new("totals", (lines, 32)))
    delta = None if p.scores.sinks is None else plan.new("delta", lse.shape)
    blocks = sym_min(lse.numel() // p.group * ceil_div(p.group, 64), plan.gpu.processors)
    rows = {name: gathering.rows(plan, x) for name, x in (("q", p.q), ("out", kept[0]), ("d_out", grads[0]))}
    plan.launch(
        backward_kernel(p.q.dtype, int(size), int(p.value_size)), blocks, **rows, keys=key_lists(plan, p), lse=lse,
        d_lse=plan.dense(grads[1]), delta=delta, d_q=found["q"], totals=totals, scale=p.scores.scale_for(p.q),
        tokens=tokens, heads=heads, key_heads=p.k.shape[2], group=p.group, blocks=blocks,
    )  # fmt: skip
    plan.launch(_finish, ceil_div(lines, _LINES.value), _Config(int(size)), totals=totals, d_k=found["k"], lines=lines)
    if delta is not None:
        found["sinks"] = parameters.sink_gradient(plan, p.on_all_keys(p.k, p.values), lse, delta)
    return found
