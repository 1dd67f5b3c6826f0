"""Beta and the decay inside Triton kernels, with their gradients.

Log decays are in base 2 here. They are cut off at FLOOR, where the decay is already zero in float32, so that one
reset cannot swallow its neighbours in a sum.

A `gate` is the tuple (pointer to the chunk's first log decay, its time stride, A_log, dt_bias, lower bound, head).
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from seqmix.chunked.tiles import load_rows, narrow, product
from seqmix.runtime.plans.plan import Plan
from seqmix.runtime.triton.rows import aligned

LOG2_E = tl.constexpr(1.4426950408889634)
FLOOR = tl.constexpr(-160.0)
# A chunk whose decay is no stronger than this can be factored around its middle, within 2^-64 and 2^64.
MILD = tl.constexpr(-128.0)


class GateKind(NamedTuple):
    """A configuration's fields of these names."""

    gate: str  # "none", "head" or "channel"
    formula: str  # of the log decay: "given", "softplus" or "bounded"


def gate_kind(p: Any) -> GateKind:
    """`p` has the fields `log_decay`, `A_log` and `lower_bound`."""
    gate = "none" if p.log_decay is None else "head" if p.log_decay.dim() == 3 else "channel"
    return GateKind(gate, "given" if p.A_log is None else "softplus" if p.lower_bound is None else "bounded")


def gate_arguments(plan: Plan, p: Any) -> dict[str, Any]:
    """The fields of `p` that kernels take under the same names."""
    return {
        "beta": p.beta,
        "beta_scale": p.beta_scale,
        "log_decay": aligned(plan, p.log_decay) if gate_kind(p).gate == "channel" else p.log_decay,
        "A_log": plan.dense(p.A_log),
        "dt_bias": plan.dense(p.dt_bias),
        "lower_bound": p.lower_bound,
    }


@triton.jit
def load_beta(first: tl.tensor, stride: tl.tensor, count: tl.tensor, scale: tl.tensor, cfg: tl.constexpr) -> tl.tuple:
    """Beta, which is zero past the sequence's end, and its derivative by what was loaded."""
    i = tl.arange(0, cfg.chunk)
    beta = tl.load(first + i.to(tl.int64) * stride, i < count, other=0.0).to(tl.float32)
    slope = 1.0
    if scale is not None:
        logits = beta
        beta = tl.where(i < count, scale * tl.sigmoid(logits), 0.0)
        slope = beta * tl.sigmoid(-logits)
    return beta, slope


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    e = tl.exp(-tl.abs(x))
    series = e * (1.0 - e * (1 / 2 - e * (1 / 3 - e / 4)))  # 1 + e would round a small e away
    return tl.maximum(x, 0.0) + tl.where(e < 0.03, series, tl.log(1.0 + e))


@triton.jit
def load_gates(gate: tl.tuple, count: tl.tensor, keys: tl.tensor, cfg: tl.constexpr) -> tl.tuple:
    """The log decays [C] or [C, keys], zero outside the data; and the natural log decay's derivatives by the value
    loaded and by A_log."""
    first, stride, A_log, dt_bias, lower_bound, head = gate
    i = tl.arange(0, cfg.chunk)
    if cfg.gate == "head":
        inside = i < count
        g = tl.load(first + i.to(tl.int64) * stride, inside, other=0.0).to(tl.float32)
        if dt_bias is not None:
            g += tl.load(dt_bias + head).to(tl.float32)
    else:
        inside = (i[:, None] < count) & (keys[None, :] < cfg.key_size)
        g = load_rows(first, stride, count, keys, cfg.key_size, cfg).to(tl.float32)
        if dt_bias is not None:
            g += tl.load(dt_bias + head * cfg.key_size + keys, keys < cfg.key_size, other=0.0).to(tl.float32)[None, :]
    by_raw, by_rate = 1.0, 0.0
    if cfg.formula != "given":
        raw, rate = g, tl.exp(tl.load(A_log + head).to(tl.float32))
        if cfg.formula == "softplus":
            g = -rate * _softplus(raw)
            by_raw, by_rate = -rate * tl.sigmoid(raw), g
        else:
            g = lower_bound * tl.sigmoid(rate * raw)
            by_raw = g * rate * tl.sigmoid(-rate * raw)
            by_rate = tl.where(by_raw == 0, 0.0, by_raw * raw)
        g = tl.where(inside, g, 0.0)
    g *= LOG2_E
    live = inside & ~(g < FLOOR)
    return tl.where(g < FLOOR, FLOOR, g), tl.where(live, by_raw, 0.0), tl.where(live, by_rate, 0.0)


@triton.jit
def store_sums(
    sums: tl.tensor, entry: tl.tensor, at: tl.tensor, d_rate: tl.tensor, d_raw: tl.tensor, width: tl.constexpr
) -> None:
    """A chunk's shares of the gradients of A_log and dt_bias."""
    if sums is not None:
        tl.store(sums + entry * (2 * width) + at, tl.sum(d_rate, 0))
        tl.store(sums + entry * (2 * width) + width + at, tl.sum(d_raw, 0))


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
