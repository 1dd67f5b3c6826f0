"""The causal convolution and its step, for checks, tests and the benchmark."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from seqmix.ops.conv import reference
from seqmix.verify import steps
from seqmix.verify.cases import Case, Maker
from seqmix.verify.oracle import by_sequence
from seqmix.verify.random_cases import Draw
from seqmix.verify.registry import Check, Entry
from seqmix.verify.workloads import (
    Workload,
    on_pool,
)


def case(
    make: Maker, shape: tuple[int, int, int] = (2, 37, 24), width: int = 4, *, bias: bool = True, state: bool = False,
    bounds: Sequence[int] | None = None, activation: str | None = "silu", dilation: int = 1,
) -> Case:  # fmt: skip
    batch, _, channels = shape
    options = {"activation": activation, "cu_seqlens": make.boundaries(bounds), "dilation": dilation}
    arguments: dict[str, Any] = {"x": make.normal(*shape), "weight": make.normal(channels, width) / 2}
    if bias:
        arguments["bias"] = make.normal(channels, wide=True)
    if state:
        count = batch if bounds is None else len(bounds) - 1
        arguments |= {"initial_state": make.normal(count, (width - 1) * dilation, channels), "return_state": True}
    return Case("causal_conv", arguments | options)


def definition(
    x: Tensor, *, initial_state: Tensor | None = None, return_state: bool = False, cu_seqlens: Tensor | None = None,
    **options: Any,
) -> Any:  # fmt: skip
    results = by_sequence(reference.causal_conv, [x], 1, initial_state, cu_seqlens, options)
    return results if return_state else results[0]


def _checks(make: Maker) -> Iterator[Check]:
    yield Check("causal_conv", case(make, (1, 133, 24), state=True, bounds=[0, 70, 70, 133]))
    yield Check("causal_conv_step", case(make, (2, 2, 24), state=True))


def _random(draw: Draw) -> Case:
    batch, length, bounds = draw.batch(draw.longest)
    shape, width = (batch, length, draw.recipe.choice([3, 64, 130, 768])), draw.recipe.randint(2, 8)
    options: dict[str, Any] = {
        "bias": draw.chance(),
        "state": draw.chance(),
        "activation": draw.recipe.choice([None, "silu"]),
    }
    return case(draw.make, shape, width, bounds=bounds, dilation=draw.recipe.choice([1, 1, 3]), **options)


def _compiled(chip: str, everything: bool) -> Iterator[tuple[str, Case]]:
    half, numbers = Maker(torch.bfloat16), torch.zeros(1, 64, dtype=torch.int32)
    yield "packed", case(half, (1, 64, 512), state=True, bounds=[0, 1, 64])
    yield "dilated", case(half, (1, 64, 512), 8, dilation=3).with_(seq_idx=numbers)
    yield "prefill", steps.with_every_index(steps.as_step(case(half, (1, 64, 512), state=True)))
    yield "step", steps.as_step(case(half, state=True))
    drafts = steps.as_step(case(half, (2, 4, 512), state=True)).with_(slots=numbers[0, :2])
    yield "step on slots", drafts.with_(initial_slots=numbers[0, :2].long())
    yield "step on drafts", drafts.with_(token_slots=numbers[0, :8].view(2, 4))


_TRAINING = Workload("conv-train", torch.bfloat16, lambda make, n: case(make, (1, 32768 // n, 8192 // n)))
_WORKLOADS = (
    _TRAINING,
    on_pool("conv-prefill", _TRAINING),
    Workload(
        "conv-decode-128", torch.bfloat16, lambda make, n: case(make, (128 // n, 1, 8192), state=True), steps.as_step
    ),
)
ENTRY = Entry(case, definition, _checks, _random, _compiled, _WORKLOADS)
