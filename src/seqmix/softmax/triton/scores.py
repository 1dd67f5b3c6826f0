"""`seqmix.softmax.scores` in Triton, with scores in base 2. A configuration needs the field `terms`."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from seqmix.runtime.plans.plan import Plan
from seqmix.runtime.triton.arithmetic import LOG2_E
from seqmix.softmax.scores import Scores


class ScoreInputs(NamedTuple):
    """`Scores` as one argument of a kernel, without the sinks."""

    scale: tl.tensor
    softcap: tl.tensor
    slopes: tl.tensor
    slopes_stride: tl.tensor  # per sequence


def inputs_of(plan: Plan, scores: Scores, q: Tensor) -> ScoreInputs:
    slopes = scores.alibi_slopes
    return ScoreInputs(
        scale=scores.scale_for(q),
        softcap=0.0 if scores.softcap is None else scores.softcap,
        slopes=plan.dense(slopes),
        slopes_stride=0 if slopes is None or slopes.shape[0] == 1 else q.shape[2],
    )


class HeadScores(NamedTuple):
    """The same for the heads of a tile's rows, times log2 e."""

    scale: tl.tensor
    softcap: tl.tensor
    slope: tl.tensor


@triton.jit
def of_head(
    inputs: ScoreInputs, scale: tl.tensor, sequence: tl.tensor, head: tl.tensor, cfg: tl.constexpr
) -> HeadScores:
    """`scale` is that of `inputs`, times any of the operands' own."""
    slope = 0.0
    if cfg.terms.alibi:
        slope = tl.load(inputs.slopes + sequence * inputs.slopes_stride + head).to(tl.float32) * LOG2_E
    return HeadScores(scale * LOG2_E, inputs.softcap * LOG2_E, slope)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    square = x * x
    series = x + x * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
    return tl.where(square < 0.09, series, 1.0 - 2.0 / (tl.exp2(x * (2 * LOG2_E)) + 1.0))  # that cancels near zero


@triton.jit
def distances(query: tl.tensor, key: tl.tensor) -> tl.tensor:
    return tl.abs(query.to(tl.float32) - key.to(tl.float32))


@triton.jit
def score(products: tl.tensor, head: HeadScores, query: tl.tensor, key: tl.tensor, cfg: tl.constexpr) -> tl.tuple:
    """The scores, and their derivative by the scaled products.

    `query` and `key` are positions that broadcast against the tile. They count from its first key, so that float32
    holds their difference exactly.
    """
    if cfg.terms.softcap:
        capped = tanh(products * (head.scale / head.softcap))
        scores, derivative = capped * head.softcap, 1.0 - capped * capped
    else:
        scores, derivative = products * head.scale, 1.0
    if cfg.terms.alibi:
        scores -= head.slope * distances(query, key)
    return scores, derivative
