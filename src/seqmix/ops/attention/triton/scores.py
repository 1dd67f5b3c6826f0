"""From products q . k to scores in base 2, and dropout, on tiles [outer, inner].

`seqmix.ops.attention.dropout` defines the mask.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from seqmix.ops.attention import dropout
from seqmix.runtime.triton.arithmetic import LOG2_E

MIX_0, MIX_1 = tl.constexpr(dropout.MIX[0]), tl.constexpr(dropout.MIX[1])
QUERY_STEP, KEY_STEP = tl.constexpr(dropout.QUERY_STEP), tl.constexpr(dropout.KEY_STEP)


class Options(NamedTuple):
    """A kernel's arguments that shape its scores."""

    scale: tl.tensor
    softcap: tl.tensor
    slopes: tl.tensor
    slopes_stride: tl.tensor  # per sequence
    seed: tl.tensor
    threshold: tl.tensor
    keep_scale: tl.tensor


class Rule(NamedTuple):
    """The same for one head of one sequence. The first three are times log2 e."""

    scale: tl.tensor
    softcap: tl.tensor
    slope: tl.tensor
    offset: tl.tensor  # keys less queries
    query_salt: tl.tensor  # the dropout's two keys
    key_salt: tl.tensor
    threshold: tl.tensor
    keep_scale: tl.tensor


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ x >> 16) * MIX_0
    x = (x ^ x >> 13) * MIX_1
    return x ^ x >> 16


@triton.jit
def make_rule(
    options: Options, offset: tl.tensor, sequence: tl.tensor, heads: tl.tensor, head: tl.tensor, cfg: tl.constexpr
) -> Rule:
    slope, query_salt, key_salt = 0.0, 0, 0
    if cfg.alibi:
        slope = tl.load(options.slopes + sequence * options.slopes_stride + head).to(tl.float32) * LOG2_E
    if cfg.dropout:
        query_salt = _mix(tl.load(options.seed).to(tl.uint32) ^ _mix((sequence * heads + head + 1).to(tl.uint32)))
        key_salt = _mix(tl.load(options.seed + 1).to(tl.uint32) ^ query_salt)
    scale, softcap = options.scale * LOG2_E, options.softcap * LOG2_E
    return Rule(scale, softcap, slope, offset, query_salt, key_salt, options.threshold, options.keep_scale)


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
def distances(rule: Rule, first: tl.tensor, token: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    query, key = _positions(first - token, 0, cfg)
    return tl.abs((query + rule.offset).to(tl.float32) - key.to(tl.float32))


@triton.jit
def score(products: tl.tensor, rule: Rule, first: tl.tensor, token: tl.tensor, cfg: tl.constexpr) -> tl.tuple:
    """The scores, and the softcap's derivative."""
    if cfg.softcap:
        capped = tanh(products * (rule.scale / rule.softcap))
        scores, derivative = capped * rule.softcap, 1.0 - capped * capped
    else:
        scores, derivative = products * rule.scale, 1.0
    if cfg.alibi:
        scores -= rule.slope * distances(rule, first, token, cfg)
    return scores, derivative


@triton.jit
def kept(rule: Rule, first: tl.tensor, token: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    query, key = _positions(first, token, cfg)
    row, column = rule.query_salt + query.to(tl.uint32) * QUERY_STEP, rule.key_salt + key.to(tl.uint32) * KEY_STEP
    x = (row ^ column).to(tl.uint64) * MIX_0
    x = (x.to(tl.uint32) ^ (x >> 32).to(tl.uint32) ^ rule.key_salt) * MIX_1 + row
    return x.to(tl.int32, bitcast=True) >= rule.threshold
