"""The scan's tiles, fitted on an H100."""

from dataclasses import dataclass

from seqmix.runtime.hardware import Gpu
from seqmix.runtime.triton.launch import ceil_div


@dataclass(frozen=True)
class Config:
    axis: int  # of time in a tile: 1 if tokens are neighbours in memory, else 0
    tokens: int
    channels: int
    window: int  # 0: a program walks a whole sequence. Else it takes one tile, and looks back over this many.
    warps: int
    stages: int
    backwards: bool  # the direction in which this kernel walks
    log_gates: bool
    scalar: bool = False  # load no vectors, so that alignment cannot change the order in which a tile is summed


def _may_chain(gpu: Gpu) -> bool:
    """Looking back has been tried only on NVIDIA GPUs."""
    return gpu.vendor == "cuda"


def invariant(gpu: Gpu, time_last: bool, backwards: bool, log_gates: bool) -> Config:
    """Tiles that depend on no size, so that a sequence is summed in one order whatever its batch."""
    if time_last:
        return Config(1, 512, 1, 128 * _may_chain(gpu), 4, 1, backwards, log_gates, True)
    return Config(0, 32, 2 * gpu.lanes, 4 * _may_chain(gpu), 1, 1, backwards, log_gates)


def choose(
    gpu: Gpu, time_last: bool, rows: int, length: int, channels: int, backwards: bool, log_gates: bool
) -> Config:
    """`rows` counts the independent [length, channels] planes. `length` bounds the longest."""
    may_chain = _may_chain(gpu)
    if time_last:
        tokens = 64 if length <= 64 else 256 if length <= 256 else 1024 if length <= 1024 else 4096
        width = max(1024 // tokens, 1) if channels > 1 else 1
        if may_chain and length > tokens and rows * channels < 8 * gpu.processors:
            return Config(1, tokens, width, 128, 4, 1, backwards, log_gates)
        return Config(1, tokens, width, 0, 8 if tokens == 4096 else 4, 1, backwards, log_gates)
    # One warp across the channels and none across time, so that each thread scans in its own registers.
    width = min(2 * gpu.lanes, 16 if channels <= 16 else 32 if channels <= 32 else 64 if channels <= 64 else 128)
    if may_chain and length > 128:
        # A longer window costs more reads, and a shorter one more waits in a row.
        share = rows * ceil_div(channels, width) // gpu.processors
        return Config(0, 32, width, 2 if share >= 2 else 4 if share >= 1 else 16, 1, 1, backwards, log_gates)
    return Config(0, 16, width, 0, 1, 4, backwards, log_gates)
