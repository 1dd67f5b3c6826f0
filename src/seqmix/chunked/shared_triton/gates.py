"""Beta and the decay inside Triton kernels, with their gradients.

Log decays are in base 2 here. They are cut off at FLOOR, where the decay is already zero in float32, so that one
reset cannot swallow its neighbours in a sum.

A `place` is a chunk's (batch, first token, head, tokens left). With a gate per head, `head` may be a column of heads,
and each then gets a row of the results.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from seqmix.chunked.problem import Problem, Step
from seqmix.chunked.shared_triton.tiles import corner, load_rows, narrow, product
from seqmix.runtime.plans.buffers import Array
from seqmix.runtime.plans.plan import Arguments, Plan
from seqmix.runtime.triton.arithmetic import LOG2_E, softplus
from seqmix.runtime.triton.rows import aligned

FLOOR = tl.constexpr(-160.0)
# A chunk whose decay is no stronger than this can be factored around its middle, within 2^-64 and 2^64.
MILD = tl.constexpr(-128.0)


class UpdateInputs(NamedTuple):
    beta: tl.tensor
    strides: tl.tuple
    scale: tl.tensor  # None unless `beta` holds logits


class GateInputs(NamedTuple):
    log_decay: tl.tensor
    strides: tl.tuple
    A_log: tl.tensor
    dt_bias: tl.tensor
    lower_bound: tl.tensor


class DtInputs(NamedTuple):
    dt: tl.tensor
    strides: tl.tuple
    A: tl.tensor
    dt_bias: tl.tensor
    limit: tl.tuple


class Inputs(NamedTuple):
    """The groups of `seqmix.chunked.gates` as one argument of a kernel.

    A group that a call does not use holds only None. Triton 3.6 cannot compare such a tuple itself with None.
    """

    update: UpdateInputs = UpdateInputs(None, None, None)
    gate: GateInputs = GateInputs(None, None, None, None, None)
    mamba: DtInputs = DtInputs(None, None, None, None, None)


def inputs_of(plan: Plan, p: Problem | Step) -> Inputs:
    update, gate, mamba = p.rule.update, p.rule.gate, p.rule.discretization
    if mamba.dt is not None:
        parameters = {"A": plan.dense(mamba.A), "dt_bias": plan.dense(mamba.dt_bias)}
        return Inputs(mamba=DtInputs(dt=mamba.dt, strides=mamba.dt.stride(), **parameters, limit=mamba.limit))
    inputs = Inputs()
    if update.beta is not None:
        inputs = Inputs(update=UpdateInputs(update.beta, update.beta.stride(), update.beta_scale))
    if gate.log_decay is None:
        return inputs
    log_decay: Array = gate.log_decay
    if gate.kind.gate == "channel":
        log_decay = aligned(plan, log_decay)
    elif gate.kind.formula == "constant":
        log_decay = log_decay.as_strided(p.v.shape[:3], (0, 0, log_decay.stride()[0]))
    of_gate = GateInputs(
        log_decay=log_decay,
        strides=log_decay.stride(),
        A_log=plan.dense(gate.A_log),
        dt_bias=plan.dense(gate.dt_bias),
        lower_bound=gate.lower_bound,
    )
    return inputs._replace(gate=of_gate)


def heads_together(heads: int) -> Arguments:
    """A program's heads and warps, for a kernel that reads only numbers per token and head.

    Those of one head lie apart, each in its own sector.
    """
    together = next(n for n in (8, 4, 2, 1) if heads % n == 0)
    return {"together": together, "warps": max(together // 2, 1)}


def skip_argument(p: Problem | Step) -> Array | None:
    """D as [heads, V], if there is one."""
    D = p.rule.D
    return D if D is None or D.dim() == 2 else D.as_strided(p.v.shape[2:], (D.stride()[0], 0))


@triton.jit
def load_skip(skip: tl.tensor, strides: tl.tuple, head: tl.tensor, values: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    at = skip + head.to(tl.int64) * strides[0] + values.to(tl.int64) * strides[1]
    return tl.load(at, values < cfg.value_size, other=0.0).to(tl.float32)


@triton.jit
def _per_token(x: tl.tensor, strides: tl.tuple, place: tl.tuple, cfg: tl.constexpr) -> tl.tensor:
    batch, token, head, count = place
    i = tl.arange(0, cfg.chunk)
    first = corner(x, strides, batch, token, head)
    return tl.load(first + i.to(tl.int64) * strides[1], i < count, other=0.0).to(tl.float32)


@triton.jit
def _load_dt(mamba: DtInputs, place: tl.tuple, cfg: tl.constexpr) -> tl.tuple:
    dt, slope = _per_token(mamba.dt, mamba.strides, place, cfg), 1.0
    if mamba.dt_bias is not None:
        dt += tl.load(mamba.dt_bias + place[2]).to(tl.float32)
    if cfg.formula == "softplus_dt":
        dt, slope = softplus(dt), tl.sigmoid(dt)
    if mamba.limit is not None:
        low, high = mamba.limit
        slope = tl.where((dt < low) | (dt > high), 0.0, slope)
        dt = tl.where(dt < low, low, tl.where(dt > high, high, dt))
    inside = tl.arange(0, cfg.chunk) < place[3]
    return tl.where(inside, dt, 0.0), tl.where(inside, slope, 0.0)


@triton.jit
def load_beta(inputs: Inputs, place: tl.tuple, cfg: tl.constexpr) -> tl.tuple:
    """Beta or dt, which is zero past the sequence's end, and its derivative by what was loaded."""
    inside, slope = tl.arange(0, cfg.chunk) < place[3], 1.0
    if inputs.mamba.dt is not None:
        beta, slope = _load_dt(inputs.mamba, place, cfg)
    elif inputs.update.beta is None:
        beta = tl.where(inside, 1.0, 0.0)
    else:
        beta = _per_token(inputs.update.beta, inputs.update.strides, place, cfg)
        if inputs.update.scale is not None:
            logits = beta
            beta = tl.where(inside, inputs.update.scale * tl.sigmoid(logits), 0.0)
            slope = beta * tl.sigmoid(-logits)
    return beta, slope


@triton.jit
def _formula(gate: GateInputs, raw: tl.tensor, head: tl.tensor, cfg: tl.constexpr) -> tl.tuple:
    """The natural log decay, and its derivatives by the raw gate and by A_log."""
    rate = tl.exp(tl.load(gate.A_log + head).to(tl.float32))
    if cfg.formula == "softplus":
        g = -rate * softplus(raw)
        by_raw, by_rate = -rate * tl.sigmoid(raw), g
    else:
        g = gate.lower_bound * tl.sigmoid(rate * raw)
        by_raw = g * rate * tl.sigmoid(-rate * raw)
        by_rate = tl.where(by_raw == 0, 0.0, by_raw * raw)
    return g, by_raw, by_rate


@triton.jit
def load_gates(inputs: Inputs, place: tl.tuple, keys: tl.tensor, cfg: tl.constexpr) -> tl.tuple:
    """The log decays [C] or [C, keys], zero outside the data. Then the natural log decay's derivatives by the value
    loaded, or by dt, and by the head's own number: A_log, A, or a constant log decay."""
    batch, token, head, count = place
    inside, by_raw, by_rate = tl.arange(0, cfg.chunk) < count, 1.0, 1.0
    if inputs.mamba.dt is not None:
        by_raw, by_rate = tl.load(inputs.mamba.A + head).to(tl.float32), _load_dt(inputs.mamba, place, cfg)[0]
        g = tl.where(inside, by_raw * by_rate, 0.0)
    elif inputs.gate.log_decay is not None:
        if cfg.gate == "head":
            g = _per_token(inputs.gate.log_decay, inputs.gate.strides, place, cfg)
            if inputs.gate.dt_bias is not None:
                g += tl.load(inputs.gate.dt_bias + head).to(tl.float32)
        else:
            inside = inside[:, None] & (keys[None, :] < cfg.key_size)
            first = corner(inputs.gate.log_decay, inputs.gate.strides, batch, token, head)
            g = load_rows(first, inputs.gate.strides[1], count, keys, cfg.key_size, cfg).to(tl.float32)
            if inputs.gate.dt_bias is not None:
                bias = tl.load(inputs.gate.dt_bias + head * cfg.key_size + keys, keys < cfg.key_size, other=0.0)
                g += bias.to(tl.float32)[None, :]
        if inputs.gate.A_log is not None:
            g, by_raw, by_rate = _formula(inputs.gate, g, head, cfg)
            g = tl.where(inside, g, 0.0)
    g *= LOG2_E
    live = inside & ~(g < FLOOR)
    return tl.where(g < FLOOR, FLOOR, g), tl.where(live, by_raw, 0.0), tl.where(live, by_rate, 0.0)


@triton.jit
def store_sums(
    sums: tl.tensor, entry: tl.tensor, at: tl.tensor, d_rate: tl.tensor, d_raw: tl.tensor, width: tl.constexpr,
    axis: tl.constexpr = 0,
) -> None:  # fmt: skip
    """A chunk's shares of the gradients of the heads' own numbers and of dt_bias.

    `axis` is that of the tokens. It is 1 for a column of entries.
    """
    if sums is not None:
        tl.store(sums + entry * (2 * width) + at, tl.sum(d_rate, axis, keep_dims=axis == 1))
        tl.store(sums + entry * (2 * width) + width + at, tl.sum(d_raw, axis, keep_dims=axis == 1))


@triton.jit
def head_sums(g: tl.tensor, cfg: tl.constexpr) -> tl.tuple:
    """For one gate per head, G as a sum of two parts, and likewise G_C.

    Differences of G must keep float32's digits when the operands do. The coarse part sums without rounding.
    """
    if cfg.dtype == tl.float32:
        coarse = tl.floor(g * 512.0 + 0.5) / 512.0
        sums = tl.cumsum(coarse, 0), tl.cumsum(g - coarse, 0), tl.sum(coarse), tl.sum(g - coarse)
    else:
        sums = tl.cumsum(g, 0), tl.zeros_like(g), tl.sum(g), tl.zeros([], tl.float32)
    return sums


@triton.jit
def edge_decays(sums: tl.tuple) -> tl.tuple:
    """e^G, e^(G_C - G) and e^(G_C), from `head_sums`."""
    coarse, fine, coarse_end, fine_end = sums
    return tl.exp2(coarse + fine), tl.exp2(coarse_end - coarse + (fine_end - fine)), tl.exp2(coarse_end + fine_end)


@triton.jit
def pair_exponents(sums: tl.tuple, cfg: tl.constexpr) -> tl.tensor:
    """G_i - G_j, from `head_sums`."""
    coarse, fine, _, _ = sums
    exponents = coarse[:, None] - coarse[None, :]
    if cfg.dtype == tl.float32:
        exponents += fine[:, None] - fine[None, :]
    return exponents


@triton.jit
def summable(g: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    """Gates per channel as the operand of `span_sums`. Times 256, they fill float16's range."""
    return (g * 256.0).to(tl.float16) if cfg.dtype == tl.bfloat16 else narrow(g * 256.0, cfg)


@triton.jit
def span_sums(chosen: tl.tensor, gates: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    """For each row, the sum of the `summable` gates that it chooses. Tensor cores add these faster than a scan."""
    ones = tl.where(chosen, 1.0, 0.0).to(gates.dtype)
    return tl.dot(ones, gates, input_precision=cfg.precision) * (1 / 256)


@triton.jit
def level_factors(gates: tl.tensor, level: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    """For pairs i > j whose highest differing bit is `level`, the decay from j to i is factors[i] * factors[j].

    Such a pair straddles the middle of a block. Each factor covers one side of it, so none exceeds 1.
    """
    row, column = tl.arange(0, cfg.chunk)[:, None], tl.arange(0, cfg.chunk)[None, :]
    middle = (row >> level | 1) << level
    return tl.exp2(
        span_sums((column >= tl.minimum(middle, row + 1)) & (column < tl.maximum(middle, row + 1)), gates, cfg)
    )


@triton.jit
def suffix_sums(x: tl.tensor, add: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    """`add` plus the sum of each row and those below it. The rows cancel, so each enters as two operands."""
    row, column = tl.arange(0, cfg.chunk)[:, None], tl.arange(0, cfg.chunk)[None, :]
    ones, high = tl.where(column >= row, 1.0, 0.0), narrow(x, cfg)
    return add + product(ones, high, cfg) + product(ones, narrow(x - high.to(tl.float32), cfg), cfg)
