"""The selective scan's tiles, and whether time is split."""

from dataclasses import dataclass, replace

from seqmix.ops.selective.problem import Problem, Step
from seqmix.runtime.hardware import Gpu
from seqmix.runtime.plans.symbols import sym_max
from seqmix.runtime.triton.launch import ceil_div, power_of_two

CHUNK = 64  # the tokens between the states that a forward saves
BACKWARD_TOKENS = 4  # of a tile of the backward, which holds its states in registers
_WARP_ELEMENTS = 512  # of the state, so 16 for each thread
_LEAST_SEGMENT, _MOST_SEGMENTS = 2 * CHUNK, 64


@dataclass(frozen=True)
class Config:
    rows: int  # N, rounded up to a power of two
    channels: int
    tokens: int  # of a tile, whose loop is unrolled
    softplus: bool
    reverse: bool = False  # for the transitions: those of the state's gradient
    deterministic: bool = False
    registers: int | None = None
    warps: int = 1
    stages: int = 1


def choose(p: Problem | Step, least_rows: int) -> Config:
    """Up to N = 16, a thread holds one channel's whole state."""
    rows = max(power_of_two(int(p.A.shape[1])), least_rows)
    return Config(rows=rows, channels=min(_WARP_ELEMENTS // rows, 32), tokens=8, softplus=p.dt_softplus)


def with_all_registers(gpu: Gpu, cfg: Config) -> Config:
    """Otherwise NVIDIA's assembler spares some by loading B and C just before their use, and the one warp waits."""
    return replace(cfg, registers=255) if gpu.vendor == "cuda" else cfg


def blocks(p: Problem | Step, cfg: Config) -> int:
    """Of channels. None straddles two groups."""
    return p.B.shape[2] * ceil_div(p.x.shape[2] // p.B.shape[2], cfg.channels)


def segment_length(gpu: Gpu, p: Problem | Step, cfg: Config) -> int | None:
    """None unless time is split. That takes each exponential twice, so it pays only if most schedulers would idle."""
    programs, schedulers = sym_max(p.count * blocks(p, cfg), 1), 4 * gpu.processors
    if (isinstance(p, Problem) and p.deterministic) or 3 * programs > schedulers:
        return None
    wanted = p.x.shape[0] * p.x.shape[1] * blocks(p, cfg) // (2 * schedulers)
    length = ceil_div(sym_max(sym_max(wanted, p.x.shape[1] // _MOST_SEGMENTS), _LEAST_SEGMENT), CHUNK) * CHUNK
    return length if 3 * length <= p.x.shape[1] else None
