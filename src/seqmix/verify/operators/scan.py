"""The scan, for checks, tests and the benchmark."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from seqmix.ops.scan import reference
from seqmix.verify.cases import Case, Maker
from seqmix.verify.oracle import by_sequence
from seqmix.verify.random_cases import Draw
from seqmix.verify.registry import Check, Entry
from seqmix.verify.workloads import (
    LENGTHS,
    Workload,
    sweep,
)


def case(
    make: Maker, shape: Sequence[int] = (2, 37, 5), *, dim: int = 1, state: bool = False,
    bounds: Sequence[int] | None = None, log_gates: bool = False, **options: Any,
) -> Case:  # fmt: skip
    logs = F.logsigmoid(make.normal(*shape, wide=True) + 2)
    arguments = {"inputs": make.normal(*shape), "gates": (logs if log_gates else logs.exp()).to(make.dtype)}
    if state:
        sizes = [size for i, size in enumerate(shape) if i != dim % len(shape)]
        sizes = sizes if bounds is None else [len(bounds) - 1, *sizes[1:]]
        options = {"initial_state": make.normal(*sizes, wide=True), "return_state": True, **options}
    options = {"dim": dim, "log_gates": log_gates, "cu_seqlens": make.boundaries(bounds), **options}
    return Case("scan", arguments | options)


def definition(
    gates: Tensor, inputs: Tensor, *, dim: int = 1, initial_state: Tensor | None = None, return_state: bool = False,
    cu_seqlens: Tensor | None = None, deterministic: bool = False, **options: Any,
) -> Any:  # fmt: skip
    tensors, options = [gates.expand_as(inputs), inputs], {"dim": dim, **options}
    results = by_sequence(reference.scan, tensors, dim % inputs.dim(), initial_state, cu_seqlens, options)
    return results if return_state else results[0]


def _checks(make: Maker) -> Iterator[Check]:
    yield Check("scan", case(make, (2, 100, 24), state=True, log_gates=True))


def _random(draw: Draw) -> Case:
    batch, length, bounds = draw.batch(draw.longest * 2)
    channels = draw.recipe.choice([(1,), (5,), (64,), (200,), (2, 48)])
    shape, dim = ((batch, *channels, length), -1) if draw.chance() else ((batch, length, *channels), 1)
    options: dict[str, Any] = {name: draw.chance() for name in ("state", "log_gates", "reverse", "deterministic")}
    return case(draw.make, shape, dim=dim, bounds=bounds, **options)


def _compiled(chip: str, everything: bool) -> Iterator[tuple[str, Case]]:
    yield "time in the middle", case(Maker(torch.bfloat16), (64, 64, 1024), log_gates=True, state=True)
    yield "chained", case(Maker(torch.float32), (1, 1, 2**16), dim=2, bounds=[0, 1, 2**16])


def _workload(
    name: str, dtype: torch.dtype, shape: tuple[int, int, int], dim: int, log_gates: bool = False
) -> Workload:
    def build(make: Maker, shrink: int) -> Case:
        sizes = [max(n // shrink, 1) for n in shape]
        sizes[dim] = shape[dim] if shrink == 1 else min(shape[dim], 2**16 // shrink)
        return case(make, sizes, dim=dim, log_gates=log_gates)

    return Workload(name, dtype, build)


_WORKLOADS = (
    _workload("scan-wide", torch.float32, (8, 1536, 4096), 2),
    _workload("scan-long", torch.float32, (1, 64, 1048576), 2),
    _workload("scan-short", torch.float32, (2048, 128, 256), 2),
    _workload("scan-channels-last", torch.bfloat16, (8, 4096, 2560), 1, log_gates=True),
    _workload("scan-narrow", torch.bfloat16, (1, 262144, 512), 1, log_gates=True),
    *sweep("scan-length", LENGTHS, lambda name, n: _workload(name, torch.bfloat16, (2**18 // n, n, 512), 1, True)),
)
ENTRY = Entry(case, definition, _checks, _random, _compiled, _WORKLOADS, weight=2)
