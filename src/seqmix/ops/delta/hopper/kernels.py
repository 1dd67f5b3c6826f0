"""The delta rule's CUDA kernels, and their arguments."""

import functools
from pathlib import Path

import torch

from seqmix.chunked import course, work
from seqmix.ops.delta.hopper.config import CHUNK, KEYS, VALUES
from seqmix.runtime.hopper.launch import FORMATS, Kernel
from seqmix.runtime.hopper.structs import Struct

FORMULAS = "given", "softplus", "bounded"  # in the order of `Formula`
FACTORS_PER_TOKEN = 8

WALK = Struct(
    "Walk",
    course=course.COURSE,
    factors="Factors*",  # these two for each chunk id and head
    inverses="Box*",
    states="SavedState*",  # these two also for each slice. Null if the forward saves nothing.
    units="Units*",  # null unless SCALED
    normalize="int",
    scale="float",
)
CHANNEL_WALK = Struct(
    "ChannelWalk",
    errors="Box*",  # E transposed, two boxes for each chunk id and head. Null if the forward saves nothing.
    parameters="const GateParameters*",  # for each head, or null if the formula is GIVEN
    walk=WALK,
    formula="enum Formula",
    wide_gates="int",  # float32, and else bfloat16
    lower_bound="float",
)


def _tensors(names: str) -> dict[str, str]:
    return dict.fromkeys(names.split(), "Tensor")


_ARGUMENTS = {
    "head_forward": Struct("Arguments", **_tensors("q k v out"), walk=WALK),  # out may be absent
    "head_backward": Struct(
        "Arguments",
        **_tensors("q k v d_out d_q d_k d_v"),  # d_q and d_k have a head for each team
        token_sums="TokenGradients*",
        walk=WALK,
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
def kernel(job: str, dtype: torch.dtype, form: course.Form, formula: str | None = None) -> Kernel:
    """With `formula` it has no other's code, for a kernel that would outgrow the instruction cache."""
    macros = course.macros(CHUNK, form) | {
        "FORMAT": FORMATS[dtype],
        "KEY_SIZE": KEYS,
        "VALUE_SIZE": VALUES,
        "FACTORS_BYTES": 4 * FACTORS_PER_TOKEN * CHUNK,
        "UNITS_BYTES": 4 * work.UNIT_FLOATS.value,
        "GATE_PARAMETERS_BYTES": 4 * (KEYS + work.FORMULA_TAIL.value),
    }
    if formula is not None:
        macros["ONLY_FORMULA"] = FORMULAS.index(formula)
    path = Path(__file__).parent / f"{job}.cu"
    return Kernel(f"seqmix_delta_{job}", path, _ARGUMENTS[job], macros, (course.INCLUDE,))


def family(by_channel: bool, dtype: torch.dtype, formula: str = "softplus") -> list[Kernel]:
    """The usual ones of a kind of gate."""
    prefix = "channel" if by_channel else "head"
    walks = [kernel(f"{prefix}_{job}", dtype, form) for job in ("forward", "backward") for form in course.USUAL_FORMS]
    return [*walks, kernel("channel_gradients", dtype, "plain", formula)] if by_channel else walks
