"""Running a workload: check the result, then time seqmix and its peers. docs/performance.md describes the records."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from seqmix.bench import peers, timing
from seqmix.bench.floors import least_bytes, least_flops, step_work
from seqmix.bench.inputs import Workload
from seqmix.bench.workloads import CPU_WORKLOADS, DECODING_WORKLOADS, SWEEPS, WORKLOADS
from seqmix.verify import compare, full, steps
from seqmix.verify.cases import Case, Maker

FORMAT = 1
PASSES = ("forward", "forward_backward")
# By how much lengths are divided on a CPU, and for the check of the reference against the slow definition.
_CPU_SHRINK, _CHECK_SHRINK = 32, 128


def workloads(device: torch.device, sweeps: bool) -> tuple[Workload, ...]:
    return WORKLOADS + DECODING_WORKLOADS + (() if device.type == "cuda" else CPU_WORKLOADS) + SWEEPS * sweeps


def run(
    workload: Workload, device: torch.device, ceilings: timing.Ceilings, backend: str | None, with_peers: bool
) -> Iterator[dict[str, Any]]:
    """One record for seqmix, then one for each peer. Nothing is timed unless the very same call is right."""
    on_gpu = device.type == "cuda"
    dtype = workload.dtype if on_gpu else torch.float32
    case = workload.build(Maker(dtype, device), 1 if on_gpu else _CPU_SHRINK).with_(backend=backend)
    step = workload.as_step and workload.as_step(case)
    errors, label = full.step_errors(case, step) if step else full.errors(case), label_of(workload)
    record: dict[str, Any] = label | {"library": "seqmix", "error": max(e.whole for e in errors.values())}
    if missed := compare.misses(errors, dtype) | compare.misses(_reference_errors(workload, device), torch.float64):
        yield record | {"failure": f"wrong {', '.join(missed)}"}
        return
    if step:
        measured = timing.measure(step, device)
        yield record | {"forward": measured._asdict() | {"floor_ms": ceilings.floor_ms(*step_work(case, step))}}
        return
    sizes, flops = least_bytes(case, case()), least_flops(case)
    floors = [ceilings.floor_ms(*work) for work in zip(sizes, flops)]
    yield record | _timings(case, case, floors, device)
    for name, adapt in peers.installed(case, device).items() if with_peers else ():
        record = label | {"library": name}
        try:
            if (function := adapt(case)) is not None:
                yield record | _timings(function, case, floors, device)
        except Exception as error:  # a peer's refusal or crash is a result too
            yield record | failure_of(error)


def label_of(workload: Workload) -> dict[str, Any]:
    return {"workload": workload.name} | ({"sweep": workload.sweep, "at": workload.at} if workload.sweep else {})


def failure_of(error: Exception) -> dict[str, str]:
    return {"failure": f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"}


def _reference_errors(workload: Workload, device: torch.device) -> dict[str, compare.Error]:
    small = _shortened(workload.build(Maker(torch.float64, device), _CHECK_SHRINK)).with_(backend="eager")
    return (steps if workload.as_step else compare).errors(small)


def _shortened(case: Case) -> Case:
    """A dense case cut to a length at which the token-by-token reference is quick."""
    if case.operator not in ("attention", "delta_rule", "linear_attention") or case["cu_seqlens"] is not None:
        return case
    case = case.with_(**{name: x[:, :256] for name, x in case.floats.items() if x.dim() > 2})
    mask = case.arguments.get("block_mask")
    return case if mask is None else case.with_(block_mask=replace(mask, blocks=mask.blocks[:2, :2]))


def _timings(function: peers.Function, case: Case, floors: list[float], device: torch.device) -> dict[str, Any]:
    leaves = {name: x.detach().requires_grad_() for name, x in case.floats.items()}
    d_out = torch.randn_like(function(**case.floats))
    calls = (
        lambda: function(**case.floats),
        lambda: torch.autograd.grad(function(**leaves), list(leaves.values()), d_out),
    )
    return {
        name: timing.measure(call, device)._asdict() | {"floor_ms": floor}
        for name, call, floor in zip(PASSES, calls, floors)
    }
