"""The scan's tiles. `scripts/fit scan-tiles` fits them on an H100."""

from dataclasses import dataclass, replace

from seqmix.runtime.hardware import Gpu
from seqmix.runtime.triton.launch import ceil_div


@dataclass(frozen=True, kw_only=True)
class Config:
    axis: int  # of time in a tile: 1 if tokens are neighbours in memory, else 0
    tokens: int
    channels: int
    runs: int = 1  # into which a tile's tokens are cut. More than one needs a window.
    window: int = 0  # 0: a program walks a whole sequence. Else it takes one tile, and looks back over this many.
    warps: int = 4
    stages: int = 1
    registers: int = 0
    backwards: bool = False  # the direction in which this kernel walks
    log_gates: bool = False
    scalar: bool = False  # load no vectors, so that alignment cannot change the order in which a tile is summed


def _may_chain(gpu: Gpu) -> bool:
    """Looking back has been tried only on NVIDIA GPUs."""
    return gpu.vendor == "cuda"


def _side_by_side(width: int, warps: int, run: int, window: int) -> Config:
    """A thread takes two channels of one run."""
    runs = warps * 64 // width
    return Config(axis=0, tokens=runs * run, channels=width, runs=runs, window=window, warps=warps)


def invariant(gpu: Gpu, time_last: bool) -> Config:
    """Tiles that depend on no size, so that a sequence is summed in one order whatever its batch."""
    if time_last:
        return Config(axis=1, tokens=512, channels=1, window=128 * _may_chain(gpu), scalar=True)
    return _side_by_side(64, 4, 16, 16) if _may_chain(gpu) else Config(axis=0, tokens=32, channels=128, warps=1)


def choose(gpu: Gpu, time_last: bool, rows: int, length: int, channels: int, gradients: bool) -> Config:
    """`rows` counts the independent [length, channels] planes. `length` bounds the longest."""
    may_chain = _may_chain(gpu)
    if time_last:
        tokens = 64 if length <= 64 else 256 if length <= 256 else 1024 if length <= 1024 else 4096
        width = max(1024 // tokens, 1) if channels > 1 else 1
        if may_chain and length > tokens and rows * channels < 8 * gpu.processors:
            longer = tokens == 4096 and length > 4 * tokens and not gradients
            return Config(axis=1, tokens=tokens * (1 + longer), channels=width, window=128)
        return Config(axis=1, tokens=tokens, channels=width)
    width = min(2 * gpu.lanes, 16 if channels <= 16 else 32 if channels <= 32 else 64 if channels <= 64 else 128)
    if may_chain and length > 128:
        # A longer window costs more reads, and a shorter one more waits in a row.
        crowded = rows * ceil_div(channels, width) >= gpu.processors
        if crowded:
            return _side_by_side(width, 4, 16, 4 * 64 // width)
        # The backward has no registers for taller tiles.
        narrow = min(width, 32)
        cfg = _side_by_side(narrow, 4 if gradients else 8, 16, 16)
        return cfg if gradients else replace(cfg, registers=128)
    return Config(axis=0, tokens=16, channels=width, warps=1, stages=4)
