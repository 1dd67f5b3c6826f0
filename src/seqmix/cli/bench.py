"""`seqmix bench`."""

import importlib.util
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

Report = dict[str, Any]


def bench(
    only: Annotated[
        list[str] | None, typer.Option("--filter", "-k", help="Run the workloads whose name contains this. Repeatable.")
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--json", dir_okay=False, help="Write the results to this file.")
    ] = None,
    plot: Annotated[
        Path | None, typer.Option(file_okay=False, help="Draw the results into this folder. Implies --sweeps.")
    ] = None,
    sweeps: Annotated[bool, typer.Option("--sweeps", help="Also run the series of lengths, heads and masks.")] = False,
    load: Annotated[
        Path | None,
        typer.Option(exists=True, dir_okay=False, help="Show the results in this file instead of measuring."),
    ] = None,
    backend: Annotated[str | None, typer.Option(help="Force a back end.")] = None,
    peers: Annotated[bool, typer.Option(help="Also time the peers that are installed.")] = True,
) -> None:
    """Check, then time, the standard workloads: at full size on a GPU, and small on a CPU."""
    for option, path in (("--json", output), ("--plot", plot)):
        if path is not None and not path.parent.is_dir():
            raise typer.BadParameter(f"the folder {path.parent} does not exist", param_hint=option)
    if plot is not None and importlib.util.find_spec("matplotlib") is None:
        raise typer.BadParameter("it needs matplotlib, which the extra seqmix[plot] brings", param_hint="--plot")
    console = Console(highlight=False)
    report = _loaded(load, only) if load else _measured(console, only, sweeps or plot is not None, backend, peers)
    records, ceilings = report["results"], timing.Ceilings(**report["ceilings"])
    console.print(machine.summary(report["machine"]))
    console.print(
        f"copies {ceilings.bytes_per_second / 1e9:.0f} GB/s, multiplies at {ceilings.flops / 1e12:.3g} TFLOP/s"
    )
    console.print(_table(records))
    if output is not None:
        output.write_text(json.dumps(report, indent=1) + "\n")
    if plot is not None:
        plot.mkdir(exist_ok=True)
        for path in importlib.import_module("seqmix.bench.plots").draw(report, plot):
            console.print(f"drew {escape(str(path))}")
    raise typer.Exit(int(any("failure" in record and record["library"] == "seqmix" for record in records)))


def _chosen(names: list[str], only: list[str] | None) -> list[str]:
    chosen = [name for name in names if not only or any(part in name for part in only)]
    if only and not chosen:
        raise typer.BadParameter(f"{only} matches none of {', '.join(dict.fromkeys(names))}", param_hint="--filter")
    return chosen


def _measured(console: Console, only: list[str] | None, sweeps: bool, backend: str | None, peers: bool) -> Report:
    device = machine.default_device()
    known = {workload.name: workload for workload in runner.workloads(device, sweeps)}
    chosen, ceilings = _chosen(list(known), only), timing.ceilings(device)
    records: list[dict[str, Any]] = []
    with Progress(console=console, transient=True) as progress:
        task = progress.add_task("", total=len(chosen))
        for name in chosen:
            progress.update(task, description=name)
            try:
                records += runner.run(known[name], device, ceilings, backend, peers)
            except ValueError as error:
                if backend is None:
                    raise
                raise typer.BadParameter(str(error), param_hint="--backend") from error
            progress.advance(task)
    setting = {"format": runner.FORMAT, "machine": machine.describe(device), "ceilings": ceilings._asdict()}
    return setting | {"results": records}


def _loaded(path: Path, only: list[str] | None) -> Report:
    try:
        report = json.loads(path.read_bytes())
        if report["format"] != runner.FORMAT:
            raise ValueError(f"its format is {report['format']}, and this version reads {runner.FORMAT}")
        machine.summary(report["machine"]), timing.Ceilings(**report["ceilings"]), _table(report["results"])
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise typer.BadParameter(f"{path} is not a report of --json: {error!r}", param_hint="--load") from error
    chosen = _chosen([record["workload"] for record in report["results"]], only)
    return report | {"results": [record for record in report["results"] if record["workload"] in chosen]}


def _table(records: list[dict[str, Any]]) -> Table:
    on_gpu = any(record["forward"]["kernel_ms"] is not None for record in records if "forward" in record)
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
