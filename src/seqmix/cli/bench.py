"""`seqmix bench`."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.markup import escape
from rich.progress import Progress
from rich.table import Table

from seqmix.bench import runner, timing
from seqmix.cli import machine


def bench(
    only: Annotated[
        list[str] | None, typer.Option("--filter", "-k", help="Run the workloads whose name contains this. Repeatable.")
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--json", dir_okay=False, help="Write the results to this file.")
    ] = None,
    backend: Annotated[str | None, typer.Option(help="Force a back end.")] = None,
    peers: Annotated[bool, typer.Option(help="Also time the peers that are installed.")] = True,
) -> None:
    """Check, then time, the standard workloads: at full size on a GPU, and small on a CPU."""
    device = machine.default_device()
    known = runner.workloads(device)
    chosen = [workload for workload in known if not only or any(part in workload.name for part in only)]
    if not chosen:
        names = ", ".join(workload.name for workload in known)
        raise typer.BadParameter(f"{only} matches none of {names}", param_hint="--filter")
    if output is not None and not output.parent.is_dir():
        raise typer.BadParameter(f"the folder {output.parent} does not exist", param_hint="--json")

    console, ceilings = Console(), timing.ceilings(device)
    console.print(machine.summary(device), highlight=False)
    console.print(
        f"copies {ceilings.bytes_per_second / 1e9:.0f} GB/s, multiplies at {ceilings.flops / 1e12:.3g} TFLOP/s",
        highlight=False,
    )
    records: list[dict[str, Any]] = []
    with Progress(console=console, transient=True) as progress:
        task = progress.add_task("", total=len(chosen))
        for workload in chosen:
            progress.update(task, description=workload.name)
            try:
                records += runner.run(workload, device, ceilings, backend, peers)
            except ValueError as error:
                if backend is None:
                    raise
                raise typer.BadParameter(str(error), param_hint="--backend") from error
            progress.advance(task)
    console.print(_table(records, device.type == "cuda"))
    if output is not None:
        report = {"format": runner.FORMAT, "machine": machine.describe(device), "ceilings": ceilings._asdict()}
        output.write_text(json.dumps(report | {"results": records}, indent=1) + "\n")
    raise typer.Exit(int(any("failure" in record and record["library"] == "seqmix" for record in records)))


def _table(records: list[dict[str, Any]], on_gpu: bool) -> Table:
    table = Table("workload", "library", box=None, caption="forward / forward + backward")
    for title in ["kernel ms"] * on_gpu + ["wall ms", "floor %"] + ["host us", "peak MiB"] * on_gpu + ["error"]:
        table.add_column(title, justify="right")
    for record in records:
        cells = [record["workload"] if record["library"] == "seqmix" else "", record["library"]]
        if "failure" in record:
            table.add_row(*cells, f"[red]{escape(record['failure'])}")
            continue
        both = [record[name] for name in runner.PASSES if name in record]
        for key in ["kernel_ms"] * on_gpu + ["wall_ms"]:
            cells.append(" / ".join(f"{t[key]:.3g}" if t[key] < 1000 else f"{t[key]:.0f}" for t in both))
        cells.append(" / ".join(f"{100 * t['floor_ms'] / (t['kernel_ms'] or t['wall_ms']):.0f}" for t in both))
        cells += [f"{both[0]['host_us']:.0f}", f"{both[-1]['peak_mib']:.0f}"] if on_gpu else []
        table.add_row(*cells, f"{record['error']:.1e}" if "error" in record else "")
    return table
