"""Checking a call at its full size, where the definitions would be too slow.

The eager back end stands in for them, in float64 and on a few heads at a time. Check it against them on a small call.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from seqmix.verify import compare, registry, steps
from seqmix.verify.cases import Case

_MOST_PARTS = 8
_NEIGHBOURS = 256  # tokens: about the length on which the tolerances were set


def errors(case: Case) -> dict[str, compare.Error]:
    """Of a call with one result, and of its gradients. The forward is also run without them, as it may then differ."""
    if registry.entry(case.operator).judged is not None:
        picks = compare.evaluate(case.with_(backend="eager"), dtype=torch.float32)
        return {"out": compare.error(compare.evaluate(case)["out"], picks["out"])}
    want = compare.evaluate(case, lambda **arguments: _in_parts(Case(case.operator, arguments)), torch.float32)
    got = compare.evaluate(case)
    found = {name: compare.error(x, want[name]) for name, x in got.items()}
    if case.operator in steps.ON_CACHES:
        found["d_q"] = found["d_q"]._replace(row=worst_row_among_neighbours(got["d_q"], want["d_q"]))
    return found | {"out without gradients": compare.error(compare.seeded(case), want["out"])}


def worst_row_among_neighbours(got: Tensor, want: Tensor) -> float:
    """`Error.row`, with the typical row taken from nearby tokens.

    A query's gradient shrinks with the number of keys that it sees, and so does its rounding error. Beside a long
    sequence's typical row, the first tokens' error would count as wrong, and a fault in the last ones might not.
    """
    return max(compare.error(*run).row for run in zip(got.split(_NEIGHBOURS, 1), want.split(_NEIGHBOURS, 1)))


def step_errors(case: Case, step: Case) -> dict[str, compare.Error]:
    want = case(**{name: x.float() for name, x in case.floats.items()}, backend="eager")
    return steps.errors_from(case, step, want)


def _in_parts(case: Case) -> Tensor:
    if "indices" in case.arguments:  # the eager back end takes a band of queries at a time, and heads share picks
        return case(**{name: x.double() for name, x in case.floats.items()}, backend="eager").float()
    axis = 1 if case.arguments.get("dim") == 2 else 2  # of heads, or of channels
    axes = {name: axis for name, x in case.floats.items() if x.dim() > 2}
    if case.operator != "gated_rms_norm":  # the others' parameters are for each head or channel
        axes = dict.fromkeys(case.floats, 0) | axes
    if case.operator == "selective_scan":  # whose channels share B and C, unless these have groups
        axes = {name: i for name, i in axes.items() if name not in ("B", "C") or case[name].dim() == 4}
    # A dropout mask depends on each head's number.
    count = 1 if case.arguments.get("dropout") else math.gcd(_MOST_PARTS, *(case[n].shape[i] for n, i in axes.items()))

    def part(number: int) -> Any:
        own = case.floats | {name: case[name].chunk(count, i)[number] for name, i in axes.items()}
        return case(**{name: x.double() for name, x in own.items()}, backend="eager").float()

    if count == 1:
        return part(0)
    return torch.cat([checkpoint(part, number, use_reentrant=False) for number in range(count)], axis)
