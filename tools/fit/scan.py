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
    for name, window in (("scan-wide", 0), ("scan-long", 128)):
        yield Trial(NAMED[name], "as fitted", {})
        for tokens, warps, registers in ((4096, 4, 96), (8192, 8, 0), (8192, 4, 0)):
            cfg = config.Config(axis=1, tokens=tokens, channels=1, window=window, warps=warps, registers=registers)
            yield with_config(name, cfg)
    # Channels, warps, tokens of a run, the window, and a cap on registers.
    candidates = {
        "scan-channels-last": (
            (128, 2, 32, 2, 0),
            (128, 4, 16, 4, 0),
            (128, 2, 16, 2, 0),
            (64, 1, 32, 2, 0),
            (256, 4, 32, 2, 0),
            (64, 2, 16, 4, 0),
        ),
        "scan-narrow": (
            (32, 8, 16, 16, 128),
            (32, 4, 16, 16, 0),
            (32, 8, 16, 32, 0),
            (16, 8, 16, 32, 128),
            (16, 4, 16, 32, 0),
        ),
    }
    for name, choices in candidates.items():
        yield Trial(NAMED[name], "as fitted", {})
        for *sizes, registers in choices:
            yield with_config(name, replace(config._side_by_side(*sizes), registers=registers))


EXPERIMENTS = (tiles,)
