"""The backward that gathers each query's keys, and scatters their gradients with atomics."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
import triton.language as tl

from seqmix.ops.attention.triton import parameters
from seqmix.ops.sparse.hopper.gathered import KEY_LISTS, key_lists
from seqmix.ops.sparse.problem import Problem
from seqmix.runtime import checks, sequences
from seqmix.runtime.hopper.launch import FORMATS, Kernel
from seqmix.runtime.hopper.structs import Struct
from seqmix.runtime.plans.buffers import Array, Arrays
from seqmix.runtime.plans.plan import Arguments, Plan
from seqmix.runtime.plans.symbols import sym_max, sym_min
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
    squares="Square*",  # [chunk, key tiles, 2], between two kernels
    scale="float",
    chunk="int",  # the work tiles of a turn
    turn="int",
    by_part="int",  # whether input_gradients.cu takes one part of the channels after another
    **dict.fromkeys(("tokens", "heads", "key_heads", "group", "blocks"), "int"),
)
_LINES = tl.constexpr(64)  # of 32 channels, that a program converts
_PART_SLABS = 3  # of 64 channels, in a CTA of input_gradients.cu
_L2_BYTES = 2**26  # Larger totals miss the L2 cache so often that taking one part of them at a time pays.
_MOST_SQUARE_BYTES = 5 * 2**27


@dataclass(frozen=True)
class _Config:
    size: int
    warps: int = 4
    stages: int = 1


def serves(p: Problem) -> bool:
    return not p.has_own_values and not p.deterministic and p.q.shape[3] > 64


@functools.cache
def backward_kernel(name: str, dtype: torch.dtype, key_size: int, value_size: int) -> Kernel:
    macros = {
        "FORMAT": FORMATS[dtype],
        "QK_SIZE": key_size,
        "V_SIZE": value_size,
        "SHARES_VALUES": True,
    }
    macros["PART_SLABS"] = _PART_SLABS
    path = Path(__file__).parent / f"{name}.cu"
    return Kernel(f"seqmix_sparse_attention_hopper_{name}", path, _ARGUMENTS, macros, (INCLUDE,))


@kernel("seqmix_sparse_attention_finish_keys", "lines")
def _finish(totals: tl.tensor, d_k: tl.tensor, lines: tl.tensor, cfg: tl.constexpr) -> None:
    """The channel with the bits (a b c c d) has the place (a c c b d) in its line, as in a thread's accumulators."""
    per_row: tl.constexpr = (cfg.size + 31) // 32
    line, column = tl.program_id(0).to(tl.int64) * _LINES + tl.arange(0, _LINES)[:, None], tl.arange(0, 32)[None, :]
    x = tl.load(totals + line * 32 + column, line < lines)
    x = tl.reshape(tl.permute(tl.reshape(x, [_LINES, 2, 4, 2, 2]), [0, 1, 3, 2, 4]), [_LINES, 32])
    channel = line % per_row * 32 + column
    tl.store(d_k + line // per_row * cfg.size + channel, x, (line < lines) & (channel < cfg.size))


def _launch(plan: Plan, p: Problem, arguments: Arguments) -> None:
    """Atomics bound the backward. So where work tiles come in pairs, two kernels first sum each pair's dK."""
    of_group, processors = ceil_div(p.group, 64), plan.gpu.processors
    work_tiles, form = math.prod(p.q.shape[:3]) // p.group * of_group, (p.q.dtype, int(p.q.shape[3]), int(p.value_size))
    checks.check_programs(work_tiles)
    arguments["by_part"] = int(4 * p.k.numel() > _L2_BYTES * sym_max(sequences.count(p.k.shape[0], p.cu_seqlens), 1))
    if of_group % 2:
        blocks = sym_min(work_tiles, processors)
        plan.launch(
            backward_kernel("backward", *form),
            blocks,
            **arguments,
            squares=None,
            chunk=work_tiles,
            turn=0,
            blocks=blocks,
        )
        return
    width = arguments["keys"]["width"]
    fitting = sym_max(_MOST_SQUARE_BYTES // sym_max(512 * width, 1), 1)  # pairs
    chunk = sym_min(2 * (fitting // processors * processors if fitting > processors else fitting), work_tiles)
    blocks, squares = sym_min(chunk, processors), plan.new("squares", (chunk, width, 2, 64), p.q.dtype)
    with plan.repeated(ceil_div(work_tiles, chunk)) as turn:
        own = arguments | {"squares": squares, "chunk": chunk, "turn": turn, "blocks": blocks}
        plan.launch(backward_kernel("score_gradients", *form), blocks, **own)
        plan.launch(backward_kernel("input_gradients", *form), chunk // 2 * ceil_div(form[1], 64 * _PART_SLABS), **own)


def backward(plan: Plan, p: Problem, kept: Sequence[Array], grads: Gradients[Array]) -> Arrays:
    found: Arrays = {name: p.new_gradient(name) for name in "qk"}
    (_, tokens, heads, size), lse = p.q.shape, plan.dense(kept[1])
    lines = p.k.shape[0] * p.k.shape[1] * p.k.shape[2] * ceil_div(int(size), 32)
    fill(plan, 0, totals := plan.new("totals", (lines, 32)))
    delta = None if p.scores.sinks is None else plan.new("delta", lse.shape)
    rows = {name: gathering.rows(plan, x) for name, x in (("q", p.q), ("out", kept[0]), ("d_out", grads[0]))}
    arguments: Arguments = rows | {
        "keys": key_lists(plan, p),
        "lse": lse,
        "d_lse": plan.dense(grads[1]),
        "delta": delta,
    }
    arguments |= {"d_q": found["q"], "totals": totals, "scale": p.scores.scale_for(p.q), "group": p.group}
    if lse.numel() > 0:
        _launch(plan, p, arguments | {"tokens": tokens, "heads": heads, "key_heads": p.k.shape[2]})
    plan.launch(_finish, ceil_div(lines, _LINES.value), _Config(int(size)), totals=totals, d_k=found["k"], lines=lines)
    if delta is not None:
        found["sinks"] = parameters.sink_gradient(plan, p.on_all_keys(p.k, p.values), lse, delta)
    return found
