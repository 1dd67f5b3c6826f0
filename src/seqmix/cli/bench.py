"""`seqmix bench`."""

import importlib.util
import json
import tempfile
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.markup import escape
from rich.progress import Progress
from rich.table import Table

from seqmix.bench import runner, timing
from seqmix.cli import machine
from seqmix.runtime import backends

Report = dict[str, Any]
_INTERRUPTED = 130  # the exit status after Ctrl-C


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
    _check_writable("--json", output)
    _check_writable("--plot", plot)
    if plot is not None and importlib.util.find_spec("matplotlib") is None:
        raise typer.BadParameter("it needs matplotlib, which the extra seqmix[plot] brings", param_hint="--plot")
    console = Console(highlight=False)
    report, interrupted = _loaded(load, only) if load else _new_report(backend), False
    if not load:
        try:
            _measure(report, console, only, sweeps or plot is not None, backend, peers)
        except KeyboardInterrupt:
            interrupted = True
            console.print("interrupted: these are the results so far")
    records = report["results"]
    console.print(_heading(report))
    console.print(_table(records))
    if output is not None:
        output.write_text(json.dumps(report, indent=1) + "\n")
    if plot is not None:
        plot.mkdir(exist_ok=True)
        for path in importlib.import_module("seqmix.bench.plots").draw(report, plot):
            console.print(f"drew {escape(str(path))}")
    failed = any("failure" in record and record["library"] == "seqmix" for record in records)
    raise typer.Exit(_INTERRUPTED if interrupted else int(failed))


def _check_writable(option: str, path: Path | None) -> None:
    """Before the measuring, whose results would otherwise be lost."""
    if path is None:
        return
    try:
        if option == "--plot" and path.is_dir():
            tempfile.TemporaryFile(dir=path).close()
        elif path.exists():
            path.open("a").close()
        else:
            path.touch()
            path.unlink()
    except OSError as error:
        raise typer.BadParameter(f"{path} cannot be written: {error.strerror}", param_hint=option) from error


def _chosen(names: list[str], only: list[str] | None) -> list[str]:
    chosen = [name for name in names if not only or any(part in name for part in only)]
    if only and not chosen:
        raise typer.BadParameter(f"{only} matches none of {', '.join(dict.fromkeys(names))}", param_hint="--filter")
    return chosen


def _new_report(backend: str | None) -> Report:
    device = machine.default_device()
    try:
        forced = backends.requested(backend)
        if forced and (reason := backends.unavailable(forced, device)):
            raise ValueError(f"the {forced} back end cannot run here: {reason}")
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="--backend" if backend else "SEQMIX_BACKEND") from error
    ceilings = timing.ceilings(device)._asdict()
    return {"format": runner.FORMAT, "machine": machine.describe(device), "ceilings": ceilings, "results": []}


def _measure(
    report: Report, console: Console, only: list[str] | None, sweeps: bool, backend: str | None, peers: bool
) -> None:
    """Adds each record to `report` as it comes."""
    device, ceilings = machine.default_device(), timing.Ceilings(**report["ceilings"])
    known = {workload.name: workload for workload in runner.workloads(device, sweeps)}
    chosen = _chosen(list(known), only)
    with Progress(console=console, transient=True) as progress:
        for name in progress.track(chosen):
            progress.update(progress.task_ids[0], description=name)
            try:
                for record in runner.run(known[name], device, ceilings, backend, peers):
                    report["results"].append(record)
            except Exception as error:  # such as running out of memory. The other workloads may still fit.
                report["results"].append(
                    runner.label_of(known[name]) | {"library": "seqmix"} | runner.failure_of(error)
                )


def _loaded(path: Path, only: list[str] | None) -> Report:
    try:
        report = json.loads(path.read_bytes())
        if report["format"] != runner.FORMAT:
            raise ValueError(f"its format is {report['format']}, and this version reads {runner.FORMAT}")
        _heading(report), _table(report["results"])
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise typer.BadParameter(f"{path} is not a report of --json: {error!r}", param_hint="--load") from error
    chosen = _chosen([record["workload"] for record in report["results"]], only)
    return report | {"results": [record for record in report["results"] if record["workload"] in chosen]}


def _figure(x: float | None, form: str = ".0f", unit: float = 1) -> str:
    """A report may lack a figure, as when the profiler saw no kernel."""
    return "-" if x is None else format(x / unit, form)


def _heading(report: Report) -> str:
    copies, multiplies = timing.Ceilings(**report["ceilings"])
    speeds = f"copies {_figure(copies, unit=1e9)} GB/s, multiplies at {_figure(multiplies, '.3g', 1e12)} TFLOP/s"
    return escape(f"{machine.summary(report['machine'])}\n{speeds}")


def _share_of_floor(timed: dict[str, Any]) -> str:
    taken = timed["kernel_ms"] or timed["wall_ms"]
    return _figure(timed["floor_ms"], unit=taken / 100) if taken else "-"


def _table(records: list[dict[str, Any]]) -> Table:
    on_gpu = any(record["forward"]["kernel_ms"] is not None for record in records if "forward" in record)
    table = Table("workload", "library", box=None, caption="forward / forward + backward")
    for title in ["kernel ms"] * on_gpu + ["wall ms", "floor %"] + ["host us", "peak MiB"] * on_gpu + ["error"]:
        table.add_column(title, justify="right", overflow="fold")
    for record in records:
        cells = [record["workload"] if record["library"] == "seqmix" else "", record["library"]]
        if "failure" in record:
            table.add_row(*cells, f"[red]{escape(record['failure'])}")
            continue
        both = [record[name] for name in runner.PASSES if name in record]
        for key in ["kernel_ms"] * on_gpu + ["wall_ms"]:
            cells.append(" / ".join(_figure(t[key], ".3g" if (t[key] or 0) < 1000 else ".0f") for t in both))
        cells.append(" / ".join(map(_share_of_floor, both)))
        if on_gpu:
            cells += [" / ".join(_figure(t["host_us"]) for t in both), _figure(both[-1]["peak_mib"])]
        error = record.get("error", record.get("distance"))
        table.add_row(*cells, "" if error is None else _figure(error, ".1e"))
    return table
