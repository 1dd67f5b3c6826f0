"""For seqmix.ops.scan.triton.config."""

from collections.abc import Iterator
from dataclasses import replace

from seqmix.ops.scan.triton import config
from tools.fit.trials import NAMED, Trial


def with_config(name: str, cfg: config.Config) -> Trial:
    label = f"{cfg.tokens}x{cfg.channels} runs={cfg.runs} window={cfg.window} warps={cfg.warps} regs={cfg.registers}"
    return Trial(NAMED[name], label, {"ops.scan.triton.config.choose": lambda *sizes: cfg})


def tiles() -> Iterator[Trial]:
    """Tiles for time last and for channels last."""
    for name in ("scan-wide", "scan-long"):
        yield Trial(NAMED[name], "as fitted", {})
        for tokens, warps in ((2048, 4), (2048, 8), (4096, 4), (4096, 8)):
            yield with_config(
                name, config.Config(axis=1, tokens=tokens, channels=1, window=128 * (name == "scan-long"), warps=warps)
            )
    for name, windows in (("scan-channels-last", (8,)), ("scan-narrow", (32, 128))):
        yield Trial(NAMED[name], "as fitted", {})
        for width, warps, run, registers in (
            (64, 4, 16, 0),
            (64, 4, 16, 128),
            (64, 4, 8, 0),
            (64, 8, 8, 0),
            (64, 8, 16, 128),
            (128, 8, 16, 128),
            (128, 8, 8, 0),
            (32, 8, 16, 128),
        ):
            for window in windows:
                yield with_config(
                    name,
                    replace(
                        config._side_by_side(width, warps, run, max(window, warps * 64 // width)), registers=registers
                    ),
                )


EXPERIMENTS = (tiles,)
