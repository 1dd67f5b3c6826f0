"""`seqmix check`."""

import contextlib
import multiprocessing
import os
import sys
from collections.abc import Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from typing import NamedTuple

import torch
import typer

from seqmix.cli import machine
from seqmix.runtime import backends
from seqmix.verify import compare, registry, steps
from seqmix.verify.cases import Case, Maker

_MOST_WORKERS, _WORKER_BYTES = 16, 2**30  # each holds a context on the GPU
Outcome = tuple[str, str, str]  # the error of the output and of the rest, and what missed
_ROW = "{:32}{:14}{:10}{:9}{:10}{:7}{}"


class _Job(NamedTuple):
    name: str
    backend: str
    device: torch.device
    dtype: torch.dtype

    def case(self) -> Case:
        checks = _checks(Maker(self.dtype, self.device))
        return next(x.case for x in checks if x.name == self.name).with_(backend=self.backend)


def _checks(make: Maker) -> Iterator[registry.Check]:
    return (check for entry in registry.entries().values() for check in entry.checks(make))


def _targets() -> Iterator[tuple[str, torch.device, torch.dtype]]:
    devices = [torch.device("cpu")]
    if (accelerator := torch.accelerator.current_accelerator(check_available=True)) is not None:
        devices.append(accelerator)
    for device in devices:
        for backend in backends.NAMES:
            if backends.unavailable(backend, device) is None:
                # Triton's interpreter has no working bfloat16.
                interpreted = backend == "triton" and device.type == "cpu"
                yield backend, device, torch.float32 if backend == "eager" or interpreted else torch.bfloat16


def check() -> None:
    """Compare every operator and back end with its float64 definition, forward and backward."""
    with contextlib.ExitStack() as stack:
        if torch.cuda.device_count():  # which does not start CUDA
            with _pool(1) as scout:
                summary, jobs, workers = scout.submit(_survey).result()
            pool = _pool(workers)
            stack.callback(pool.shutdown, wait=False, cancel_futures=True)
            compiling_first = sorted(jobs, key=lambda job: job.backend == "eager")
            pending = {job: pool.submit(_outcome, job) for job in compiling_first}
            outcomes = (_awaited(pending[job]) for job in jobs)
        else:
            summary, jobs, _ = _survey()
            outcomes = (_outcome(job) for job in jobs)
        typer.echo(summary)
        typer.echo("Relative L2 errors. The rest is the worst gradient or state.")
        typer.echo(_ROW.format("operator", "back end", "dtype", "output", "the rest", "bound", ""))
        failures = sum(not _report(job, outcome) for job, outcome in zip(jobs, outcomes))
    typer.echo(f"{len(jobs) - failures} passed, {failures} failed")
    raise typer.Exit(1 if failures else 0)


def _survey() -> tuple[str, list[_Job], int]:
    """The machine, its jobs, and how many processes have room on it."""
    checks, device = list(_checks(Maker())), machine.default_device()
    jobs = [_Job(x.name, *target) for target in _targets() for x in checks if target[0] != "hopper" or x.on_hopper]
    room = torch.cuda.mem_get_info()[0] // _WORKER_BYTES - 1 if device.type == "cuda" else 1
    return machine.summary(machine.describe(device)), jobs, max(min(os.cpu_count() or 1, _MOST_WORKERS, room), 1)


def _pool(workers: int) -> ProcessPoolExecutor:
    """On a GPU most of the time is compiling, so jobs run side by side.

    Forking spares each worker the import of PyTorch. It needs a parent that has not started CUDA.
    """
    method = "fork" if sys.platform == "linux" and not torch.cuda.is_initialized() else "spawn"
    return ProcessPoolExecutor(workers, multiprocessing.get_context(method), _start_worker)


def _start_worker() -> None:
    torch.set_num_threads(1)
    torch.autograd.set_multithreading_enabled(False)  # its threads would start with no CUDA context, and warn


def _report(job: _Job, outcome: Outcome) -> bool:
    *figures, problem = outcome
    verdict = typer.style(f"MISS {problem}", fg="red") if problem else typer.style("ok", fg="green")
    where, dtype = f"{job.backend}, {job.device.type}", str(job.dtype).removeprefix("torch.")
    typer.echo(_ROW.format(job.name, where, dtype, *figures, f"{compare.TOLERANCES[job.dtype]:.0e}", verdict))
    return not problem


def _outcome(job: _Job) -> Outcome:
    try:
        case, is_deferred = job.case(), job.name.startswith("deferred")
        errors = steps.errors(case, is_deferred) if job.name.endswith("_step") else compare.errors(case)
    except Exception as error:  # report it, and still check the rest
        return "", "", f"{type(error).__name__}: {error}"
    rest = max((error.whole for result, error in errors.items() if result != "out"), default=None)
    return (
        f"{errors['out'].whole:.1e}",
        "" if rest is None else f"{rest:.1e}",
        ", ".join(compare.misses(errors, job.dtype)),
    )


def _awaited(future: Future[Outcome]) -> Outcome:
    return future.result() if (error := future.exception()) is None else ("", "", f"{type(error).__name__}: {error}")
