"""The selective scan's CUDA kernels: their arguments, and what they are compiled for."""

import functools
from pathlib import Path
from typing import NamedTuple

import torch

from seqmix.ops.selective.triton.config import CHUNK
from seqmix.runtime.hopper.launch import FORMATS, INTEGERS, NUMBERS, Kernel
from seqmix.runtime.hopper.structs import Struct
from seqmix.runtime.triton.slots import PADDING

ROWS, CHANNELS = 16, 64  # of a CTA's state
# For each direction: a tile's tokens, and the CTAs on a processor.
_TILING = {"forward": (16, 4), "backward": (8, 2)}

STRIDED = Struct("Strided", data="void*", batch_stride="i64", token_stride="i64", channel_stride="i64")
STATES = Struct("States", numbers=NUMBERS, slot_stride="i64", channel_stride="i64", row_stride="i64")
_SCAN = Struct(
    "Scan",
    **dict.fromkeys(("x", "dt", "z"), STRIDED),
    **dict.fromkeys(("A", "D", "dt_bias"), NUMBERS),
    seq_idx=INTEGERS,
    segments="const Segment*",
    projections="const float*",  # B and C, as projections.py packs them
    transitions="const Quad*",  # of splitting.py, or null if time is not split
    checkpoints="Quad*",  # or null
    total="int",  # the length of the time axis
    width="int",  # the channels of a group
    size="int",  # N
    groups="int",
    segment_length="int",
)
_ARGUMENTS = {
    "forward": Struct("Arguments", scan=_SCAN, out=STRIDED, initial=STATES, final=STATES),
    "backward": Struct(
        "Arguments",
        scan=_SCAN,
        d_out=STRIDED,
        d_x=STRIDED,
        d_dt="void*",  # with the strides of d_x, like d_z
        d_z="void*",
        d_final=STATES,
        d_initial=STATES,
        totals="float*",  # the gradient of `projections`
        copy_size="i64",  # if not 0, each CTA of a group has a copy of `totals` to itself
        shares="float*",  # [segments, N + 1, channels], for A and then D
        bias_shares="float*",
    ),
}


class Form(NamedTuple):
    """Of a tensor like x."""

    dtype: torch.dtype
    in_runs: bool  # time is contiguous and aligned, so a thread moves its run of tokens as a vector


class Variant(NamedTuple):
    x: Form
    dt: Form
    z: Form
    out: Form  # or its gradient
    result_in_runs: bool  # of what the kernel writes
    gated: bool
    softplus: bool
    restarts: bool  # there is a `seq_idx`


@functools.cache
def kernel(direction: str, variant: Variant) -> Kernel:
    tile, occupancy = _TILING[direction]
    macros: dict[str, object] = {"ROWS": ROWS, "CHANNELS": CHANNELS, "CHUNK": CHUNK, "TILE": tile}
    macros |= {"OCCUPANCY": occupancy, "PADDING_SLOT": PADDING.value}
    for name, x in variant._asdict().items():
        if isinstance(x, Form):
            macros |= {f"{name.upper()}_FORMAT": FORMATS.get(x.dtype, "FP32"), f"{name.upper()}_IN_RUNS": x.in_runs}
        else:
            macros[name.upper()] = x
    path = Path(__file__).parent / f"{direction}.cu"
    return Kernel(f"seqmix_selective_scan_hopper_{direction}", path, _ARGUMENTS[direction], macros)
