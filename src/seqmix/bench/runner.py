"""Running a workload: check the result, then time seqmix and its peers. docs/performance.md describes the records."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch

from seqmix.bench import peers, timing
from seqmix.bench.floors import least_bytes, least_flops, step_work
from seqmix.verify import compare, full, registry
from seqmix.verify.cases import Case, Maker
from seqmix.verify.workloads import Workload

FORMAT = 1
PASSES = ("forward", "forward_backward")
# By how much lengths are divided on a CPU, and for the check of the reference against the slow definition.
_CPU_SHRINK, _CHECK_SHRINK = 32, 128


def workloads(device: torch.device, sweeps: bool) -> tuple[Workload, ...]:
    """Training, then decoding, then the sweeps."""
    found = [x for entry in registry.entries().values() for x in entry.workloads]
    wanted = [x for x in found if (sweeps or x.sweep is None) and not (x.for_cpu and device.type == "cuda")]
    return tuple(sorted(wanted, key=lambda x: (x.sweep is not None, x.for_cpu, x.as_step is not None)))


def run(
    workload: Workload, device: torch.device, ceilings: timing.Ceilings, backend: str | None, with_peers: bool
) -> Iterator[dict[str, Any]]:
    """One record for seqmix, then one for each peer. Nothing is timed unless the very same call is right."""
    case, step = inputs_of(workload, device, backend)
    record = label_of(workload) | {"library": "seqmix"} | checked(workload, case, step)
    if "failure" in record:
        yield record
        return
    yield record | timings(case, step, None, ceilings)
    for peer in peers.installed(step or case, device) if with_peers else ():
        record = label_of(workload) | {"library": peer.name}
        try:
            if measured := timings(case, step, peer, ceilings):
                yield record | measured
        except Exception as error:  # a peer's refusal or crash is a result too
            yield record | failure_of(error)


def inputs_of(workload: Workload, device: torch.device, backend: str | None) -> tuple[Case, Case | None]:
    """The case, and the step as which it is timed, if any."""
    dtype, shrink = (workload.dtype, 1) if device.type == "cuda" else (torch.float32, _CPU_SHRINK)
    case = workload.build(Maker(dtype, device), shrink).with_(backend=backend)
    return case, workload.as_step(case) if workload.as_step else None


def checked(workload: Workload, case: Case, step: Case | None) -> dict[str, Any]:
    errors, like = full.step_errors(case, step) if step else full.errors(case), next(iter(case.floats.values()))
    missed = compare.misses(errors, like.dtype) | compare.misses(
        _reference_errors(workload, like.device), torch.float64
    )
    return {"error": max(e.whole for e in errors.values())} | (
        {"failure": f"wrong {', '.join(missed)}"} if missed else {}
    )


def timings(case: Case, step: Case | None, peer: peers.Peer | None, ceilings: timing.Ceilings) -> dict[str, Any]:
    """Of seqmix or of a peer, with the `distance` of the peer's output from seqmix's. Empty if it lacks a feature."""
    function = (step or case) if peer is None else peer.adapt(step or case)
    if function is None:
        return {}
    calls: list[Callable[[], Any]] = [function]
    if step is None:
        calls = [lambda: function(**case.floats)]
        (given, leaves), out = compare.with_leaves(case), case()
        work = list(zip(least_bytes(case, out), least_flops(case)))
        if leaves and (peer is None or peer.has_backward):
            d_out = torch.randn_like(out)
            calls.append(lambda: torch.autograd.grad(function(**given), list(leaves.values()), d_out))
    else:
        work, out = (
            [step_work(case, step)],
            step(**{"state": step["state"].clone()} if "state" in step.arguments else {}),
        )
    found: dict[str, Any] = {}
    if peer is not None and not case.arguments.get("dropout"):
        found["distance"] = _distance(calls[0](), out)
    device = out.device
    del out
    for name, call, least in zip(PASSES, calls, work):
        found[name] = timing.measure(call, device)._asdict() | {"floor_ms": ceilings.floor_ms(*least)}
    return found


def _distance(theirs: torch.Tensor, ours: torch.Tensor) -> float:
    """Relative. For lists of picks, in any order, it is the share of ours that they lack."""
    if ours.is_floating_point():
        return compare.error(theirs, ours).whole
    theirs = theirs.sort().values
    nearest = theirs.gather(-1, torch.searchsorted(theirs, ours).clamp(max=theirs.shape[-1] - 1))
    return (nearest != ours)[ours >= 0].float().mean().item()


def label_of(workload: Workload) -> dict[str, Any]:
    return {"workload": workload.name} | ({"sweep": workload.sweep, "at": workload.at} if workload.sweep else {})


def failure_of(error: Exception) -> dict[str, str]:
    return {"failure": f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"}


def _reference_errors(workload: Workload, device: torch.device) -> dict[str, compare.Error]:
    small = _shortened(workload.build(Maker(torch.float64, device), _CHECK_SHRINK)).with_(backend="eager")
    return compare.errors(small)


def _shortened(case: Case) -> Case:
    """A dense case cut to a length at which the token-by-token reference is quick."""
    if case.operator not in ("attention", "delta_rule", "linear_attention") or case["cu_seqlens"] is not None:
        return case
    case = case.with_(**{name: x[:, :256] for name, x in case.floats.items() if x.dim() > 2 and "state" not in name})
    if "key_ranges" in case.arguments:
        return case.with_(key_ranges=case["key_ranges"][:, :256])
    mask = case.arguments.get("block_mask")
    return case if mask is None else case.with_(block_mask=replace(mask, blocks=mask.blocks[:2, :2]))
