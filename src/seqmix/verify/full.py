"""Checking a call at its full size, where the definitions would be too slow.

The eager back end stands in for them, in float64 and on a few heads at a time. Check it against them on a small call.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from seqmix.verify import compare, steps
from seqmix.verify.cases import Case

_MOST_PARTS = 8


def errors(case: Case) -> dict[str, compare.Error]:
    """Of a call with one result, and of its gradients. The forward is also run without them, as it may then differ."""
    want = compare.evaluate(case, lambda **arguments: _in_parts(Case(case.operator, arguments)), torch.float32)
    found = {name: compare.error(x, want[name]) for name, x in compare.evaluate(case).items()}
    return found | {"out without gradients": compare.error(compare.seeded(case), want["out"])}


def step_errors(case: Case, step: Case) -> dict[str, compare.Error]:
    want = case(**{name: x.float() for name, x in case.floats.items()}, backend="eager")
    return steps.errors_from(case, step, want)


def _in_parts(case: Case) -> Tensor:
    axis = 1 if case.arguments.get("dim") == 2 else 2  # of heads, or of channels
    axes = {name: axis for name, x in case.floats.items() if x.dim() > 2}
    if case.operator != "gated_rms_norm":  # the others' parameters are for each head or channel
        axes = dict.fromkeys(case.floats, 0) | axes
    # A dropout mask depends on each head's number.
    count = 1 if case.arguments.get("dropout") else math.gcd(_MOST_PARTS, *(case[n].shape[i] for n, i in axes.items()))

    def part(number: int) -> Any:
        own = case.floats | {name: case[name].chunk(count, i)[number] for name, i in axes.items()}
        return case(**{name: x.double() for name, x in own.items()}, backend="eager").float()

    if count == 1:
        return part(0)
    return torch.cat([checkpoint(part, number, use_reentrant=False) for number in range(count)], axis)
