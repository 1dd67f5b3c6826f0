"""From products q . k to scores in base 2, and dropout, on tiles [outer, inner].

A `rule` is (scale, softcap and slope, each times log2 e; keys less queries; the dropout's two keys and threshold).
`seqmix.ops.attention.dropout` defines the mask.
"""

import triton
import triton.language as tl

from seqmix.ops.attention import dropout

LOG2_E = tl.constexpr(1.4426950408889634)
MIX_0, MIX_1 = tl.constexpr(dropout.MIX[0]), tl.constexpr(dropout.MIX[1])
QUERY_STEP, KEY_STEP = tl.constexpr(dropout.QUERY_STEP), tl.constexpr(dropout.KEY_STEP)


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ x >> 16) * MIX_0
    x = (x ^ x >> 13) * MIX_1
    return x ^ x >> 16


@triton.jit
def make_rule(
    options: tl.tuple, lengths: tl.tuple, sequence: tl.tensor, heads: tl.tensor, head: tl.tensor, cfg: tl.constexpr
) -> tl.tuple:
    """`options` is (scale, softcap, slopes, their stride per sequence, seed, threshold)."""
    scale, softcap, slopes, slopes_stride, seed, threshold = options
    slope, first, second = 0.0, 0, 0
    if cfg.alibi:
        slope = tl.load(slopes + sequence * slopes_stride + head).to(tl.float32) * LOG2_E
    if cfg.dropout:
        first = _mix(tl.load(seed).to(tl.uint32) ^ _mix((sequence * heads + head + 1).to(tl.uint32)))
        second = _mix(tl.load(seed + 1).to(tl.uint32) ^ first)
    return scale * LOG2_E, softcap * LOG2_E, slope, lengths[1] - lengths[0], first, second, threshold


@triton.jit
def _positions(first: tl.tensor, token: tl.tensor, cfg: tl.constexpr) -> tl.tuple:
    """The queries' and the keys' positions in a tile."""
    outer, inner = first + tl.arange(0, cfg.outer)[:, None], token + tl.arange(0, cfg.inner)[None, :]
    return (inner, outer) if cfg.by_key else (outer, inner)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    square = x * x
    series = x + x * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
    return tl.where(square < 0.09, series, 1.0 - 2.0 / (tl.exp2(x * (2 * LOG2_E)) + 1.0))  # that cancels near zero


@triton.jit
def distances(rule: tl.tuple, first: tl.tensor, token: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    query, key = _positions(first - token, 0, cfg)
    return tl.abs((query + rule[3]).to(tl.float32) - key.to(tl.float32))


@triton.jit
def score(products: tl.tensor, rule: tl.tuple, first: tl.tensor, token: tl.tensor, cfg: tl.constexpr) -> tl.tuple:
    """The scores, and the softcap's derivative."""
    scale, cap, slope = rule[0], rule[1], rule[2]
    if cfg.softcap:
        capped = tanh(products * (scale / cap))
        scores, derivative = capped * cap, 1.0 - capped * capped
    else:
        scores, derivative = products * scale, 1.0
    if cfg.alibi:
        scores -= slope * distances(rule, first, token, cfg)
    return scores, derivative


@triton.jit
def kept(rule: tl.tuple, first: tl.tensor, token: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    first_key, second_key, threshold = rule[4], rule[5], rule[6]
    query, key = _positions(first, token, cfg)
    row, column = first_key + query.to(tl.uint32) * QUERY_STEP, second_key + key.to(tl.uint32) * KEY_STEP
    x = (row ^ column).to(tl.uint64) * MIX_0
    x = (x.to(tl.uint32) ^ (x >> 32).to(tl.uint32) ^ second_key) * MIX_1 + row
    return x.to(tl.int32, bitcast=True) >= threshold
