"""Attention's CUDA kernels, and their arguments."""

import functools
from pathlib import Path
from typing import NamedTuple

import torch

from seqmix.ops.attention import dropout
from seqmix.ops.attention.hopper.tiling import Tiles
from seqmix.runtime.hopper.launch import FORMATS, NUMBERS, Kernel
from seqmix.runtime.hopper.structs import Struct
from seqmix.runtime.plans.plan import Arguments
from seqmix.softmax.hopper import CACHE, INCLUDE
from seqmix.softmax.scores import CUDA_SCORES, Terms

# The queries or the keys.
SIDE = Struct(
    "Side",
    bounds="const int*",  # null for a dense batch
    total="int",  # the length of the time axis
    window="int",  # how many tokens of the other side one of these sees before its own position
    mask_size="int",  # in blocks
    mask_stride="int",
    block_size="int",
)
COMMON = Struct(
    "Common",
    outer=SIDE,  # of which a work tile owns a tile
    inner=SIDE,  # over which its main loop goes
    cache=CACHE,  # only if PAGED
    counter="int*",  # [by query, by key]: the tickets taken, from zero. If it is null, a cluster's ticket is its index.
    blocks="const unsigned char*",  # the block mask, or null
    aligned="int",  # inner tiles start at multiples of their size
    seed="const i64*",
    ranges="const QueryRanges*",  # these three only if RANGED
    query_tiles="const QueryTile*",
    key_tiles="const KeyTile*",
    picked="const PickedWords*",  # only if PICKED: [query tile ids, groups, picked_words]
    picked_words="int",
    picked_groups="int",
    picked_step="i64",  # a head times this, over 2^32, is its group
    sequences="int",
    heads="int",
    group="int",
    tile_ids="int",  # of the outer side, in one batch-head
    batch_heads="int",  # a batch-head is a head with all its tiles: of a packed batch, or of one dense sequence
    l2_swizzle="int",  # the batch-heads that run together
    clusters="int",  # in the grid
    query_tile_ids="int",  # for tiles of 64, in the whole batch
    wave="int",  # by key: the work tiles that run at once, if they are to keep in step, and else 0
    ordered_keys="int",  # by key: see config.py
    mask_planes="int",
    mask_heads="int",
    threshold="int",
    scores=CUDA_SCORES,
    keep_scale="float",
)
RESULT = Struct("Result", data="Vector*", tokens="int", heads="int")
_BACKWARD_INPUTS: Arguments = {
    **dict.fromkeys(("q", "k", "v", "d_out"), "Tensor"),
    "statistics": "const Statistics*",  # [heads][query tile ids]
    "common": COMMON,
    "scale": "float",
}
_BACKWARD = Struct("BackwardArguments", **_BACKWARD_INPUTS, d_k=RESULT, d_v=RESULT)
_ARGUMENTS = {
    "forward": Struct(
        "Arguments",
        **dict.fromkeys("qkv", "Tensor"),
        out=RESULT,
        lse="float*",
        sinks=NUMBERS,
        common=COMMON,
    ),
    "backward": Struct(
        "Arguments",
        backward=_BACKWARD,
        d_q=RESULT,
        sums="Sums*",  # these two [heads][query tile ids]
        dq_semaphore="int*",  # the last that has been taken. They start at zero.
    ),
    "key_gradients": Struct("Arguments", backward=_BACKWARD),
    "query_gradients": Struct("Arguments", **_BACKWARD_INPUTS, d_q=RESULT),
}


class Variant(NamedTuple):
    """What all kernels of a call are compiled for."""

    dtype: torch.dtype
    key_size: int
    value_size: int
    terms: Terms
    dropout: bool
    ranged: bool
    page_rows: int = 0  # on a cache: the keys that TMA moves at a time
    picked: bool = False  # a bit for each pair of a query and a key says whether it counts


@functools.cache
def kernel(variant: Variant, tiles: Tiles) -> Kernel:
    macros = {
        "FORMAT": FORMATS[variant.dtype],
        "QK_SIZE": variant.key_size,
        "V_SIZE": variant.value_size,
        **variant.terms.macros(),
        "DROPOUT": variant.dropout,
        "RANGED": variant.ranged,
        "PICKED": variant.picked,
        "PAGE_ROWS": variant.page_rows,
        "MIX_0": hex(dropout.MIX[0]),
        "MIX_1": hex(dropout.MIX[1]),
        "QUERY_STEP": hex(dropout.QUERY_STEP),
        "KEY_STEP": hex(dropout.KEY_STEP),
        "BY_KEY": tiles.by_key,
        **{name.upper(): value for name, value in vars(tiles).items()},
    }
    path = Path(__file__).parent / f"{tiles.kernel_name}.cu"
    return Kernel(
        f"seqmix_attention_hopper_{tiles.kernel_name}", path, _ARGUMENTS[tiles.kernel_name], macros, (INCLUDE,)
    )
