"""`seqmix check`."""

from collections.abc import Iterator

import torch
import typer
from rich.console import Console
from rich.markup import escape
from rich.progress import track
from rich.table import Table

from seqmix.cli import machine
from seqmix.runtime import backends
from seqmix.verify import compare, steps
from seqmix.verify.cases import Case, Maker

_ON_HOPPER = "attention", "attention, sparse", "DeltaNet", "Gated DeltaNet", "KDA"


def _cases(make: Maker) -> Iterator[tuple[str, Case]]:
    bounds = [0, 70, 70, 133]
    yield "attention", make.attention(1, (133, 133), (4, 2), bounds=bounds, causal=True, return_lse=True)
    yield "attention, sparse", make.attention(1, (260, 260), blocks=(128, 128), dropout=0.1, sinks=True, softcap=20.0)
    for name, gate in (("DeltaNet", None), ("Gated DeltaNet", "head"), ("KDA", "channel")):
        yield name, make.delta_rule(1, 133, (1, 2), (128, 128), gate=gate, state=True, bounds=bounds)
    yield "scan", make.scan((2, 100, 24), state=True, log_gates=True)
    yield "beta_sigmoid", make.beta_sigmoid(scale=2.0)
    yield "causal_conv", make.causal_conv((1, 133, 24), state=True, bounds=bounds)
    yield "gated_rms_norm", make.gated_rms_norm()
    yield "attention_step", make.attention(2, (1, 600), (4, 2), causal=True)
    yield "delta_rule_step", make.delta_rule(2, 2, (1, 2), state=True)
    yield "causal_conv_step", make.causal_conv((2, 2, 24), state=True)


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
    console = Console()
    console.print(machine.summary(machine.describe(machine.default_device())), highlight=False)
    table = Table(
        "operator",
        "back end",
        "dtype",
        "output",
        "the rest",
        "bound",
        "",
        box=None,
        caption="relative L2 errors: the rest is the worst gradient or state",
    )
    jobs = [
        ((backend, device, dtype), name, case)
        for backend, device, dtype in _targets()
        for name, case in _cases(Maker(dtype, device))
        if backend != "hopper" or name in _ON_HOPPER
    ]
    failures = 0
    for (backend, device, dtype), name, case in track(jobs, "checking", console=console, transient=True):
        try:
            errors = (steps if name.endswith("_step") else compare).errors(case.with_(backend=backend))
            rest = max(error.whole for result, error in errors.items() if result != "out")
            figures, problem = (
                (f"{errors['out'].whole:.1e}", f"{rest:.1e}"),
                ", ".join(compare.misses(errors, dtype)),
            )
        except Exception as error:  # report it, and still check the rest
            figures, problem = ("", ""), f"{type(error).__name__}: {error}"
        failures += bool(problem)
        table.add_row(
            name, f"{backend}, {device.type}", str(dtype).removeprefix("torch."), *figures,
            f"{compare.TOLERANCES[dtype]:.0e}", f"[red]MISS {escape(problem)}" if problem else "[green]ok",
        )  # fmt: skip
    console.print(table)
    console.print(f"{len(jobs) - failures} passed, {failures} failed", highlight=False)
    raise typer.Exit(1 if failures else 0)
