"""Beta and the decay inside Triton kernels, with their gradients.

Log decays are in base 2 here. They are cut off at FLOOR, where the decay is already zero in float32, so that one
reset cannot swallow its neighbours in a sum.

A kernel gathers the `gate_arguments` as the tuple `given`: (beta, its strides, log_decay, its strides, rate, dt_bias,
beta_scale, lower_bound, dt_limit). A `place` is a chunk's (batch, first token, head, tokens left). With a gate
per head, `head` may be a column of heads, and each then gets a row of the results.
"""

from typing import Any

import triton
import triton.language as tl

from seqmix.chunked.problem import gate_kind
from seqmix.chunked.shared_triton.tiles import corner, load_rows, narrow, product
from seqmix.runtime.plans.plan import Plan
from seqmix.runtime.triton.arithmetic import LOG2_E
from seqmix.runtime.triton.rows import aligned

FLOOR = tl.constexpr(-160.0)
# A chunk whose decay is no stronger than this can be factored around its middle, within 2^-64 and 2^64.
MILD = tl.constexpr(-128.0)


def gate_arguments(plan: Plan, p: Any) -> dict[str, Any]:
    """`rate` is A_log or A."""
    (gate, formula), log_decay = gate_kind(p), p.log_decay
    if gate == "channel":
        log_decay = aligned(plan, log_decay)
    elif formula == "constant":
        log_decay = log_decay.as_strided(p.v.shape[:3], (0, 0, log_decay.stride()[0]))
    return {
        "beta": p.beta,
        "log_decay": log_decay,
        "rate": plan.dense(p.A_log if p.A is None else p.A),
        "dt_bias": plan.dense(p.dt_bias),
        "beta_scale": p.beta_scale,
        "lower_bound": p.lower_bound,
        "dt_limit": None if p.least_dt is None else (p.least_dt, p.most_dt),
    }


def heads_together(heads: int) -> dict[str, Any]:
    """A program's heads and warps, for a kernel that reads only numbers per token and head.

    Those of one head lie apart, each in its own sector.
    """
    together = next(n for n in (8, 4, 2, 1) if heads % n == 0)
    return {"together": together, "warps": max(together // 2, 1)}


def skip_argument(p: Any) -> Any:
    """D as [heads, V], if there is one."""
    return p.D if p.D is None or p.D.dim() == 2 else p.D.as_strided(p.v.shape[2:], (p.D.stride()[0], 0))


@triton.jit
def load_skip(skip: tl.tensor, strides: tl.tuple, head: tl.tensor, values: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    at = skip + head.to(tl.int64) * strides[0] + values.to(tl.int64) * strides[1]
    return tl.load(at, values < cfg.value_size, other=0.0).to(tl.float32)


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    e = tl.exp(-tl.abs(x))
    series = e * (1.0 - e * (1 / 2 - e * (1 / 3 - e / 4)))  # 1 + e would round a small e away
    return tl.maximum(x, 0.0) + tl.where(e < 0.03, series, tl.log(1.0 + e))


@triton.jit
def _per_token(x: tl.tensor, strides: tl.tuple, place: tl.tuple, cfg: tl.constexpr) -> tl.tensor:
    batch, token, head, count = place
    i = tl.arange(0, cfg.chunk)
    first = corner(x, strides, batch, token, head)
    return tl.load(first + i.to(tl.int64) * strides[1], i < count, other=0.0).to(tl.float32)


@triton.jit
def load_beta(given: tl.tuple, place: tl.tuple, cfg: tl.constexpr) -> tl.tuple:
    """Beta, which is zero past the sequence's end, and its derivative by what was loaded."""
    raw, strides, _, _, _, dt_bias, scale, _, dt_limit = given
    inside, slope = tl.arange(0, cfg.chunk) < place[3], 1.0
    if raw is None:
        beta = tl.where(inside, 1.0, 0.0)
    else:
        beta = _per_token(raw, strides, place, cfg)
    if scale is not None:
        logits = beta
        beta = tl.where(inside, scale * tl.sigmoid(logits), 0.0)
        slope = beta * tl.sigmoid(-logits)
    if cfg.formula == "step" or cfg.formula == "soft_step":
        if dt_bias is not None:
            beta += tl.load(dt_bias + place[2]).to(tl.float32)
        if cfg.formula == "soft_step":
            beta, slope = _softplus(beta), tl.sigmoid(beta)
        if dt_limit is not None:
            least, most = dt_limit
            slope = tl.where((beta < least) | (beta > most), 0.0, slope)
            beta = tl.where(beta < least, least, tl.where(beta > most, most, beta))
        beta, slope = tl.where(inside, beta, 0.0), tl.where(inside, slope, 0.0)
    return beta, slope


@triton.jit
def load_gates(given: tl.tuple, place: tl.tuple, keys: tl.tensor, cfg: tl.constexpr) -> tl.tuple:
    """The log decays [C] or [C, keys], zero outside the data. Then the natural log decay's derivatives by the value
    loaded, or by Mamba's step, and by the head's own number: A_log, A, or a constant log decay."""
    _, _, log_decay, strides, rates, dt_bias, _, lower_bound, _ = given
    batch, token, head, count = place
    inside, by_raw, by_rate = tl.arange(0, cfg.chunk) < count, 1.0, 1.0
    if cfg.formula == "step" or cfg.formula == "soft_step":
        by_raw, by_rate = tl.load(rates + head).to(tl.float32), load_beta(given, place, cfg)[0]
        g = tl.where(inside, by_raw * by_rate, 0.0)
    elif cfg.gate == "head":
        g = _per_token(log_decay, strides, place, cfg)
        if dt_bias is not None:
            g += tl.load(dt_bias + head).to(tl.float32)
    else:
        inside = inside[:, None] & (keys[None, :] < cfg.key_size)
        first = corner(log_decay, strides, batch, token, head)
        g = load_rows(first, strides[1], count, keys, cfg.key_size, cfg).to(tl.float32)
        if dt_bias is not None:
            g += tl.load(dt_bias + head * cfg.key_size + keys, keys < cfg.key_size, other=0.0).to(tl.float32)[None, :]
    if cfg.formula == "softplus" or cfg.formula == "bounded":
        raw, rate = g, tl.exp(tl.load(rates + head).to(tl.float32))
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
