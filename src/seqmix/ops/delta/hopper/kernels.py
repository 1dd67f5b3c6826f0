"""The delta rule's CUDA kernels, and their arguments."""

import functools
from pathlib import Path

import torch

from seqmix.chunked import work
from seqmix.chunked.work import CHANNEL_WALK, WALK
from seqmix.ops.delta.hopper.config import GEOMETRY
from seqmix.runtime.hopper.launch import FORMATS, Kernel
from seqmix.runtime.hopper.structs import Struct


def _tensors(names: str) -> dict[str, str]:
    return dict.fromkeys(names.split(), "Tensor")


_ARGUMENTS = {
    "head_forward": Struct("Arguments", **_tensors("q k v out"), walk=WALK),  # out may be absent
    "head_backward": Struct(
        "Arguments",
        **_tensors("q k v d_out d_q d_k d_v"),
        token_sums="TokenGradients*",
        walk=WALK,
        sharing="int",  # value heads that add to one head of d_q and d_k: 1, or 2, whose sum is the same in either order
    ),
    "channel_forward": Struct("Arguments", **_tensors("q k gates v out"), common=CHANNEL_WALK),
    "channel_backward": Struct(
        "Arguments",
        **_tensors("q k gates d_out d_v d_v_operand"),  # the last is written only if SCALED
        d_states="SavedState*",
        d_units="Units*",  # of D and dV
        common=CHANNEL_WALK,
    ),
    "channel_gradients": Struct(
        "Arguments",
        **_tensors("q k gates d_out d_v d_q d_k d_gates"),  # dV is the operand that `channel_backward` wrote
        d_states="const SavedState*",
        d_units="const Units*",
        token_sums="float*",  # [entry, 3, CHUNK], of which the last is beta's gradient
        gate_sums="float*",  # [entry, 2, K]: the shares of the gradients of A_log and dt_bias. Null without a formula.
        common=CHANNEL_WALK,  # whose work has a piece for each chunk id
        entries="int",
        blocks="int",
    ),
}


@functools.cache
def kernel(job: str, dtype: torch.dtype, maps: bool) -> Kernel:
    """With `maps`, a walk finds its piece's affine map instead of its results."""
    macros = {"FORMAT": FORMATS[dtype], "MAPS": maps, **work.macros(GEOMETRY)}
    return Kernel(f"seqmix_delta_{job}", Path(__file__).parent / f"{job}.cu", _ARGUMENTS[job], macros, (work.INCLUDE,))


def family(by_channel: bool, dtype: torch.dtype) -> list[Kernel]:
    """All that a kind of gate may launch."""
    prefix = "channel" if by_channel else "head"
    walks = [kernel(f"{prefix}_{job}", dtype, maps) for job in ("forward", "backward") for maps in (False, True)]
    return [*walks, kernel("channel_gradients", dtype, False)] if by_channel else walks
