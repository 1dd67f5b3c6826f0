"""Scores in base 2 and dropout, on tiles [outer, inner].

`seqmix.ops.attention.dropout` defines the mask.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from seqmix.ops.attention import dropout
from seqmix.softmax.triton import scores

MIX_0, MIX_1 = tl.constexpr(dropout.MIX[0]), tl.constexpr(dropout.MIX[1])
QUERY_STEP, KEY_STEP = tl.constexpr(dropout.QUERY_STEP), tl.constexpr(dropout.KEY_STEP)


class DropoutInputs(NamedTuple):
    """`Dropout` as one argument of a kernel."""

    seed: tl.tensor
    threshold: tl.tensor
    keep_scale: tl.tensor


class Rule(NamedTuple):
    """What shapes the weights of one head of one sequence."""

    head: scores.HeadScores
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
    score_inputs: scores.ScoreInputs, drops: DropoutInputs, offset: tl.tensor, sequence: tl.tensor, heads: tl.tensor,
    head: tl.tensor, cfg: tl.constexpr,
) -> Rule:  # fmt: skip
    own, query_salt, key_salt = scores.of_head(score_inputs, score_inputs.scale, sequence, head, cfg), 0, 0
    if cfg.dropout:
        query_salt = _mix(tl.load(drops.seed).to(tl.uint32) ^ _mix((sequence * heads + head + 1).to(tl.uint32)))
        key_salt = _mix(tl.load(drops.seed + 1).to(tl.uint32) ^ query_salt)
    return Rule(own, offset, query_salt, key_salt, drops.threshold, drops.keep_scale)


@triton.jit
def _positions(first: tl.tensor, token: tl.tensor, cfg: tl.constexpr) -> tl.tuple:
    """The queries' and the keys' positions in a tile."""
    outer, inner = first + tl.arange(0, cfg.outer)[:, None], token + tl.arange(0, cfg.inner)[None, :]
    return (inner, outer) if cfg.by_key else (outer, inner)


@triton.jit
def distances(rule: Rule, first: tl.tensor, token: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    query, key = _positions(first - token, 0, cfg)
    return scores.distances(query + rule.offset, key)


@triton.jit
def score(products: tl.tensor, rule: Rule, first: tl.tensor, token: tl.tensor, cfg: tl.constexpr) -> tl.tuple:
    """The scores, and their derivative by the scaled products."""
    query, key = _positions(first - token, 0, cfg)
    return scores.score(products, rule.head, query + rule.offset, key, cfg)


@triton.jit
def kept(rule: Rule, first: tl.tensor, token: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    query, key = _positions(first, token, cfg)
    row, column = rule.query_salt + query.to(tl.uint32) * QUERY_STEP, rule.key_salt + key.to(tl.uint32) * KEY_STEP
    x = (row ^ column).to(tl.uint64) * MIX_0
    x = (x.to(tl.uint32) ^ (x >> 32).to(tl.uint32) ^ rule.key_salt) * MIX_1 + row
    return x.to(tl.int32, bitcast=True) >= rule.threshold
