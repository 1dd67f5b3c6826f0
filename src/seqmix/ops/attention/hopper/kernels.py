"""Attention's CUDA kernels, and their arguments."""

import functools
from pathlib import Path
from typing import NamedTuple

import torch

from seqmix.ops.attention import dropout
from seqmix.runtime.hopper.launch import FORMATS, Kernel
from seqmix.runtime.hopper.structs import Struct

# The queries or the keys.
SIDE = Struct(
    "Side",
    bounds="const void*",  # null for a dense batch
    bounds_are_wide="int",  # int64, and else int32
    total="int",  # the length of the time axis
    window="int",  # how many tokens of the other side one of these sees before its own position
    mask_size="int",  # in blocks
    mask_stride="int",
    block_size="int",
)
COMMON = Struct(
    "Common",
    outer=SIDE,  # of which a job owns a tile
    inner=SIDE,  # which it walks
    counter="int*",  # of the jobs taken. It starts at zero, or is null if each block has one job.
    blocks="const unsigned char*",  # the block mask, or null
    seed="const i64*",
    ranges="const QueryRanges*",  # these three only if RANGED
    query_tiles="const QueryTile*",
    key_tiles="const KeyTile*",
    sequences="int",
    heads="int",
    group="int",
    slots="int",
    tracks="int",  # a track is a head with all its slots: of a packed batch, or of one dense sequence
    section="int",  # the tracks that run together
    mask_planes="int",
    mask_heads="int",
    threshold="int",
    cap_scale="float",  # a score in base 2 is to_base_2 (q . k), or to_base_2 tanh(cap_scale (q . k))
    to_base_2="float",
    keep_scale="float",
)
_FORWARD = Struct(
    "Arguments",
    **dict.fromkeys(("q", "k", "v", "out"), "Tensor"),
    lse="float*",
    sinks="const void*",  # or null
    common=COMMON,
    sink_format="enum Format",
)
_BACKWARD = Struct(
    "Arguments",
    **dict.fromkeys(("q", "k", "v", "d_out", "d_k", "d_v"), "Tensor"),
    statistics="const Statistics*",  # [heads][query slots]
    d_q="Sums*",  # [heads][query slots][QK_BOXES]
    common=COMMON,
    query_slots="int",
    scale="float",
    wave="int",  # the jobs that run at once, if they are to keep in step, and else 0
)


class Variant(NamedTuple):
    """What the kernels are compiled for."""

    dtype: torch.dtype
    key_size: int
    value_size: int
    softcap: bool
    dropout: bool
    ranged: bool


@functools.cache
def kernel(direction: str, variant: Variant) -> Kernel:
    macros = {
        "FORMAT": FORMATS[variant.dtype],
        "QK_SIZE": variant.key_size,
        "V_SIZE": variant.value_size,
        "SOFTCAP": variant.softcap,
        "DROPOUT": variant.dropout,
        "RANGED": variant.ranged,
        "MIX_0": hex(dropout.MIX[0]),
        "MIX_1": hex(dropout.MIX[1]),
        "QUERY_STEP": hex(dropout.QUERY_STEP),
        "KEY_STEP": hex(dropout.KEY_STEP),
    }
    arguments = _FORWARD if direction == "forward" else _BACKWARD
    return Kernel(f"seqmix_attention_hopper_{direction}", Path(__file__).parent / f"{direction}.cu", arguments, macros)
