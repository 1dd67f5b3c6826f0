"""For the delta rule and linear attention: seqmix.chunked, and each one's `hopper.config`."""

from collections.abc import Iterator
from itertools import product

from seqmix.verify.operators import delta_rule
from tools.fit.trials import NAMED, Trial


def stream_k() -> Iterator[Trial]:
    """Stream-K against one whole state pass for each CTA."""
    for name in (
        "gdn-train",
        "gdn-packed",
        "gdn-sft",
        "gdn-wave",
        "gdn-27b",
        "kda-layer",
        "ssd-nemotron",
        "ssd-granite",
    ):
        for label, limit in (("data-parallel", 0), ("Stream-K", 99)):
            yield Trial(
                NAMED[name], label, {f"chunked.hopper.scheduler.{x}": limit for x in ("_BUSY", "_MOST_PACKED_TILES")}
            )


def segments() -> Iterator[Trial]:
    """Into how many segments a long sequence is cut."""
    few = dict.fromkeys(("gdn-long", "gdn-8k", "gdn-2k", "kda-8k", "kda-long"), (3, 4))
    for name, counts in (few | {"gdn-fewheads": (9, 16), "ssd-8k": (2, 8)}).items():
        yield Trial(NAMED[name], "as fitted", {})
        target = f"ops.{'linear' if name.startswith('ssd') else 'delta'}.hopper.config.segment_length"
        for count in counts:
            length = lambda _, __, tokens, *rest, count=count: -(-int(tokens) // (128 * count)) * 128  # noqa: E731
            yield Trial(NAMED[name], f"{count} segments", {target: length})


def routes() -> Iterator[Trial]:
    """Small calls and small heads on both back ends."""
    calls = [delta_rule.workload(f"kda 1x{n} 8", 1, n, (8, 8), "channel", "raw") for n in (256, 1024, 4096)]
    calls += [delta_rule.workload(f"gdn size {n}", 8, 4096, (32, 32), "head", "layer", (n, n)) for n in (32, 48, 64)]
    for workload, backend in product(calls, ("hopper", "triton")):
        yield Trial(workload, backend, {}, {"backend": backend})


def steps() -> Iterator[Trial]:
    """The block of a state that a decoding program holds."""
    for name, (size, warps) in product(("16", "128", "128-bf16"), ((16384, 8), (4096, 1), (2048, 1), (1024, 1))):
        patches = {"chunked.shared_triton.decoding._ROWS": (size, warps)}
        yield Trial(NAMED[f"gdn-decode-{name}"], f"{size} bytes, {warps} warps", patches)


def deferred() -> Iterator[Trial]:
    """The value channels and registers of a program on deferred states."""
    for name, values, registers in product(("gdn", "kda", "ssd"), (32, 64, 128), (128, 168)):
        settings = {"_MOST_VALUES": values, "_REGISTERS": registers}
        patches = {f"chunked.shared_triton.deferred.{key}": x for key, x in settings.items()}
        yield Trial(NAMED[f"deferred-{name}-256"], f"{values} values, {registers} registers", patches)


EXPERIMENTS = stream_k, segments, routes, steps, deferred
