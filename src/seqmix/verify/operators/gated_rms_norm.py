"""The gated RMS norm, for checks, tests and the benchmark."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from seqmix.ops.norm import reference
from seqmix.verify.cases import Case, Maker
from seqmix.verify.random_cases import SIZES, Draw
from seqmix.verify.registry import Check, Entry
from seqmix.verify.workloads import (
    Workload,
)


def case(make: Maker, shape: Sequence[int] = (2, 19, 3, 128), **options: Any) -> Case:
    tensors = {"x": make.normal(*shape), "gate": make.normal(*shape), "weight": make.normal(shape[-1], wide=True)}
    return Case("gated_rms_norm", tensors | options)


def _checks(make: Maker) -> Iterator[Check]:
    yield Check("gated_rms_norm", case(make))


def _random(draw: Draw) -> Case:
    shape = draw.own.randint(1, 3), draw.length(draw.longest), draw.recipe.randint(1, 3), draw.recipe.choice(SIZES)
    return case(draw.make, shape, activation=draw.recipe.choice(["silu", "sigmoid"]))


def _compiled(chip: str, everything: bool) -> Iterator[tuple[str, Case]]:
    yield "heads", case(Maker(torch.bfloat16))
    yield "groups", case(Maker(torch.bfloat16), (9, 1024), group_size=512, norm_before_gate=False)


_WORKLOAD = Workload("norm-train", torch.bfloat16, lambda make, n: case(make, (1, 32768 // n, 64 // min(n, 32), 128)))
ENTRY = Entry(case, reference.gated_rms_norm, _checks, _random, _compiled, (_WORKLOAD,))
