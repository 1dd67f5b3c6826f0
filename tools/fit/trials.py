"""Timing workloads with some of seqmix's constants or functions replaced."""

import contextlib
import functools
import multiprocessing
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple
from unittest import mock

import torch

from seqmix.bench import timing
from seqmix.runtime.plans import executor
from seqmix.verify import compare, registry
from seqmix.verify.cases import Case, Maker
from seqmix.verify.workloads import Workload
from tools.fit.compiling import compile_case

NAMED = {workload.name: workload for entry in registry.entries().values() for workload in entry.workloads}


class Trial(NamedTuple):
    workload: Workload
    label: str
    patches: dict[str, Any]  # by their names below `seqmix`
    options: dict[str, Any] = {}  # noqa: RUF012


@functools.lru_cache(maxsize=1)
def _case(workload: Workload) -> Case:
    return workload.build(Maker(workload.dtype, "cuda"), 1)


@contextlib.contextmanager
def _applied(trial: Trial) -> Iterator[Case]:
    with contextlib.ExitStack() as stack:
        for name, value in trial.patches.items():
            stack.enter_context(mock.patch(f"seqmix.{name}", value))
        executor.forget()
        case, as_step = _case(trial.workload).with_(**trial.options), trial.workload.as_step
        yield as_step(case) if as_step else case


def _compile(trials: Sequence[Trial]) -> None:
    for trial in trials:
        with contextlib.suppress(Exception), _applied(trial) as case:  # the timing reports it
            compile_case(case)
            case()  # a forward that saves nothing


def compile_all(trials: Sequence[Trial]) -> None:
    """Side by side, into the caches on disk. This process must not have used the GPU yet."""
    context = multiprocessing.get_context("fork")
    count = min(context.cpu_count(), len(trials))
    workers = [context.Process(target=_compile, args=(trials[i::count],)) for i in range(count)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()


def _measure(case: Case) -> tuple[list[torch.Tensor], dict[str, float], dict[str, float]]:
    """The output and gradients, and the kernels' times in a forward, and in a forward and backward."""
    if case.operator.endswith("_step"):
        return [case()], timing.kernel_times(case), {}
    leaves = {name: x.detach().requires_grad_() for name, x in case.floats.items()}
    out = compare.seeded(case.with_(**leaves))
    d_out = Maker(out.dtype, out.device).normal(*out.shape)
    inputs = list(leaves.values())
    results = [out.detach(), *torch.autograd.grad(out, inputs, d_out)]
    return (
        results,
        timing.kernel_times(case),
        timing.kernel_times(lambda: torch.autograd.grad(case(**leaves), inputs, d_out)),
    )


def time_all(trials: Sequence[Trial]) -> None:
    """Print a row for each. Its results are compared with those of the workload's first trial."""
    first: dict[str, list[torch.Tensor]] = {}
    print(f"{'workload':20}{'trial':46}forward     both distance  kernels")
    for trial in trials:
        print(f"{trial.workload.name:20}{trial.label:46}", end="", flush=True)
        try:
            with _applied(trial) as case:
                results, *times = _measure(case)
        except Exception as error:  # such as tiles that do not fit
            print(f"{type(error).__name__}: {str(error).partition(chr(10))[0][:100]}")
            continue
        first = {trial.workload.name: first.get(trial.workload.name, results)}
        pairs = zip(results, first[trial.workload.name])
        distance = torch.stack([(x - y).float().norm() / y.float().norm() for x, y in pairs]).max()
        kernels = " ".join(f"{name.rpartition('_')[2][:9]}={ms:.3f}" for name, ms in (times[1] or times[0]).items())
        print(*(f"{sum(part.values()):7.3f} " for part in times), f"{distance:7.1e}  {kernels}", flush=True)
