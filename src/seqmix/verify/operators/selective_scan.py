"""The selective scan and its step, for checks, tests and the benchmark."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from seqmix.ops.selective import reference
from seqmix.verify import steps
from seqmix.verify.cases import Case, Maker
from seqmix.verify.oracle import by_sequence
from seqmix.verify.random_cases import Draw
from seqmix.verify.registry import Check, Entry
from seqmix.verify.workloads import Workload, decay_parameters


def case(
    make: Maker, shape: tuple[int, int, int] = (2, 37, 24), size: int = 16, *, groups: int | None = None,
    fused: bool = True, state: bool = False, bounds: Sequence[int] | None = None, restarts: Sequence[int] | None = None,
    time_last: bool = False, **options: Any,
) -> Case:  # fmt: skip
    """If `fused`, it has a skip, a gate, and raw time steps. `restarts` are the tokens at which `seq_idx` changes."""
    batch, length, channels = shape

    def per_token(*rest: int) -> Tensor:
        return make.normal(batch, *rest, length).movedim(-1, 1) if time_last else make.normal(batch, length, *rest)

    projection = (size,) if groups is None else (groups, size)
    arguments = {"x": per_token(channels), "dt": per_token(channels), "B": per_token(*projection)}
    arguments |= {"C": per_token(*projection), "A": -make.normal(channels, size, wide=True).exp()}
    if fused:
        options |= {"D": make.normal(channels, wide=True), "z": per_token(channels), "dt_softplus": True}
        options["dt_bias"] = decay_parameters(make, channels)["dt_bias"]
    else:
        arguments["dt"] = F.softplus(arguments["dt"] - 2)
    if state:
        count = batch if bounds is None else len(bounds) - 1
        options |= {"initial_state": make.normal(count, channels, size, wide=True), "return_state": True}
    if restarts is not None:
        tokens = torch.arange(length, device=make.device) + torch.arange(batch, device=make.device)[:, None]
        options["seq_idx"] = (tokens[..., None] >= tokens.new_tensor(restarts)).sum(2)
    return Case("selective_scan", arguments | options | {"cu_seqlens": make.boundaries(bounds)})


def definition(
    x: Tensor, dt: Tensor, *, B: Tensor, C: Tensor, z: Tensor | None = None, initial_state: Tensor | None = None,
    return_state: bool = False, cu_seqlens: Tensor | None = None, recompute: bool = False, deterministic: bool = False,
    **options: Any,
) -> Any:  # fmt: skip
    results = by_sequence(reference.selective_scan, [x, dt, B, C, z], 1, initial_state, cu_seqlens, options)
    return results if return_state else results[0]


def _checks(make: Maker) -> Iterator[Check]:
    yield Check("selective_scan", case(make, (1, 83, 24), state=True, bounds=[0, 70, 70, 83]), on_hopper=True)
    yield Check("selective_scan_step", case(make, (2, 2, 24), state=True))


def _random(draw: Draw) -> Case:
    (batch, length, bounds), groups = draw.batch(draw.longest), draw.recipe.choice([None, None, 1, 3])
    options: dict[str, Any] = {name: draw.chance() for name in ("fused", "state", "time_last", "deterministic")}
    if draw.chance(0.3) and bounds is None:
        options["restarts"] = draw.boundaries(length, 2)
    size = draw.recipe.choice([1, 3, 8, 16, 16, 11 if draw.on_hopper else 40])
    shape = batch, length, (groups or 1) * draw.recipe.choice([3, 16, 36 + 36 * draw.on_hopper] if size <= 16 else [10])
    return case(draw.make, shape, size, groups=groups, bounds=bounds, recompute=draw.chance(0.3), **options)


def _compiled(chip: str, everything: bool) -> Iterator[tuple[str, Case]]:
    half = Maker(torch.bfloat16)
    yield "split, with time last", case(half, (1, 1024, 64), state=True, restarts=[9], time_last=True)
    yield "packed", case(half, (1, 64, 64), 256, groups=2, fused=False, bounds=[0, 1, 64], deterministic=True)
    yield "a group for each channel", case(half, (1, 1, 4), groups=4, recompute=True)
    yield "prefill", steps.with_every_index(steps.as_step(case(half, (1, 64, 64), 1, state=True)))
    yield "step", steps.as_step(case(half, (2, 1, 64), state=True))


def _workload(name: str, batch: int, length: int, channels: int, **options: Any) -> Workload:
    def build(make: Maker, shrink: int) -> Case:
        shape = max(batch // shrink, 1), max(length // shrink, min(length, 256)), max(channels // shrink, 32)
        return case(make, shape, **options)

    return Workload(name, torch.bfloat16, build, steps.as_step if options.get("state") else None)


_WORKLOADS = (
    _workload("mamba1-jamba", 4, 4096, 8192),
    _workload("mamba1-jamba-time-last", 4, 4096, 8192, time_last=True),
    _workload("mamba1-130m", 8, 2048, 1536),
    _workload("mamba1-130m-time-last", 8, 2048, 1536, time_last=True),
    _workload("mamba1-long", 1, 16384, 1536),
    _workload("mamba1-decode-128", 128, 1, 8192, state=True),
)
ENTRY = Entry(case, definition, _checks, _random, _compiled, _WORKLOADS, on_hopper=True)
