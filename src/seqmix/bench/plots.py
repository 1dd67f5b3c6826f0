"""Pictures of a benchmark report."""

from collections import defaultdict
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullLocator

from seqmix.bench.runner import PASSES

Record = dict[str, Any]
_TITLES = {"forward": "forward", "forward_backward": "forward + backward"}
_PEER_COLOURS = "#E69F00", "#999999", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#F0E442"


def draw(report: dict[str, Any], folder: Path) -> list[Path]:
    """Write whichever of peers.png and sweeps.png the report has results for."""
    timed = [record for record in report["results"] if _is_timed(record, "forward")]
    peers = dict.fromkeys(record["library"] for record in timed if record["library"] != "seqmix")
    colours = {"seqmix": "#0072B2"} | {name: _PEER_COLOURS[i % len(_PEER_COLOURS)] for i, name in enumerate(peers)}
    written = []
    for name, picture, in_sweep in (("peers", _peers, False), ("sweeps", _sweeps, True)):
        if records := [record for record in timed if ("sweep" in record) == in_sweep]:
            figure = picture(records, colours)
            figure.suptitle(f"{report['machine']['device']}, torch {report['machine']['torch']}", fontsize=10)
            figure.savefig(path := folder / f"{name}.png", dpi=110)
            written.append(path)
    return written


def _is_timed(record: Record, which: str) -> bool:
    return which in record and bool(record[which]["floor_ms"] and _milliseconds(record, which))


def _milliseconds(record: Record, which: str) -> float:
    return record[which]["kernel_ms"] or record[which]["wall_ms"]


def _grouped(records: list[Record], key: str) -> dict[str, list[Record]]:
    groups = defaultdict(list)
    for record in records:
        groups[record[key]].append(record)
    return groups


def _peers(records: list[Record], colours: dict[str, str]) -> Figure:
    """seqmix beside the fastest peer. Workloads differ a hundredfold in time, so a bar is its time over the floor."""
    workloads = _grouped(records, "workload")
    figure = Figure((9, 1.1 + 0.33 * len(workloads)), layout="constrained")
    for axes, which in zip(figure.subplots(1, 2, sharey=True), PASSES):
        for place, group in enumerate(workloads.values()):
            timed = sorted((x for x in group if _is_timed(x, which)), key=lambda x: _milliseconds(x, which))
            for ours, offset in ((True, -0.2), (False, 0.2)):
                for record in [x for x in timed if (x["library"] == "seqmix") == ours][:1]:
                    time, library = _milliseconds(record, which), record["library"]
                    bar = axes.barh(place + offset, time / record[which]["floor_ms"], 0.4, color=colours[library])
                    axes.bar_label(bar, [f"{time:.3g} ms  {library}"], padding=2, fontsize=7)
        axes.axvline(1, color="black", linewidth=0.7, linestyle=":")
        axes.set(title=_TITLES[which], xlabel="time / floor (shorter is faster)", ylim=(len(workloads) - 0.4, -0.6))
        axes.set_yticks(range(len(workloads)), list(workloads), fontsize=8)
        axes.margins(x=0.45)
        axes.spines[["top", "right"]].set_visible(False)
    return figure


def _sweeps(records: list[Record], colours: dict[str, str]) -> Figure:
    sweeps = _grouped(records, "sweep")
    columns = min(len(sweeps), 3)
    rows = -(-len(sweeps) // columns)
    figure, handles = Figure((0.8 + 3.2 * columns, 0.9 + 2.6 * rows), layout="constrained"), {}
    for i, (name, group) in enumerate(sweeps.items()):
        axes = figure.add_subplot(rows, columns, i + 1)
        for library, line in _grouped(group, "library").items():
            for which, style in zip(PASSES, ("--", "-")):
                if points := [(x["at"], _milliseconds(x, which)) for x in line if _is_timed(x, which)]:
                    (handles[f"{library}, {_TITLES[which]}"],) = axes.plot(
                        *zip(*points), "." + style, color=colours[library]
                    )
        axes.set(title=name, xlabel=name.rpartition("-")[2], ylabel="ms", xscale="log", yscale="log")
        low, high = axes.get_ylim()
        axes.set_ylim(min(low, high / 20), high)  # so that a flat line looks flat
        places = sorted({record["at"] for record in group})
        places = places[:: 1 + len(places) // 13]
        axes.set_xticks(places, [f"{n // 1024}K" if n >= 1024 else str(n) for n in places], fontsize=7, rotation=60)
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.yaxis.set_major_formatter("{x:g}")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_minor_locator(NullLocator())
        axes.grid(alpha=0.3)
    figure.legend(handles.values(), handles, loc="outside lower center", ncols=columns, frameon=False, fontsize=8)
    return figure
