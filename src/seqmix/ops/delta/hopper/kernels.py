"""The delta rule's CUDA kernels, and their arguments."""

import functools
from pathlib import Path

import torch

from seqmix.chunked.gates import CUDA_FORMULAS, CUDA_GATE
from seqmix.chunked.hopper import prepare, scheduler
from seqmix.ops.delta.hopper.config import CHUNK, KEYS, VALUES
from seqmix.runtime.hopper.launch import FORMATS, Kernel
from seqmix.runtime.hopper.structs import Struct

FACTORS_PER_TOKEN = 8
PREPARED_CHUNK_BYTES = 68 * 1024  # of channel_operands.cuh's

STATE_PASS = Struct(
    "StatePass",
    params=scheduler.SCHEDULER_PARAMS,
    factors="Factors*",  # these two for each chunk id and head
    inverses="Box*",
    states="SavedState*",  # these two also for each slice. Null if the forward saves nothing.
    operand_scales="OperandScales*",  # null unless SCALED
    normalize="int",
    scale="float",
)
CHANNEL_PASS = Struct(
    "ChannelPass",
    v_new="Box*",  # E transposed, two boxes for each chunk id and head. Null if the forward saves nothing.
    parameters="const GateParameters*",  # for each head, or null if the formula is GIVEN
    state_pass=STATE_PASS,
    gate=CUDA_GATE,
)


def _tensors(names: str) -> dict[str, str]:
    return dict.fromkeys(names.split(), "Tensor")


_ARGUMENTS = {
    "head_prepare": Struct("Arguments", **_tensors("q k"), scores="Box*", state_pass=STATE_PASS),
    "head_forward": Struct(
        "Arguments",
        **_tensors("q k v out"),  # out may be absent
        scores="Box*",  # P, for each chunk id and head. Null unless PREPARED.
        state_pass=STATE_PASS,
    ),
    "head_backward": Struct(
        "Arguments",
        **_tensors("q k v d_out d_q d_k d_v"),  # d_q and d_k have a head for each CTA group
        token_sums="TokenGradients*",
        state_pass=STATE_PASS,
    ),
    "channel_forward": Struct("Arguments", **_tensors("q k gates v out"), common=CHANNEL_PASS),
    "channel_prepare": Struct("Arguments", **_tensors("q k gates v"), prepared="PreparedChunk*", common=CHANNEL_PASS),
    "channel_prepared": Struct("Arguments", **_tensors("v out"), prepared="const PreparedChunk*", common=CHANNEL_PASS),
    "channel_backward": Struct(
        "Arguments",
        **_tensors("q k gates d_out d_v d_v_operand"),  # the last is written only if SCALED
        d_states="SavedState*",
        d_operand_scales="OperandScales*",  # of D and dV
        common=CHANNEL_PASS,
    ),
    "channel_gradients": Struct(
        "Arguments",
        **_tensors("q k gates d_out d_v d_q d_k d_gates"),  # dV is the operand that `channel_backward` wrote
        d_states="const SavedState*",
        d_operand_scales="const OperandScales*",
        token_sums="float*",  # [entry, 3, CHUNK], of which the last is beta's gradient
        gate_sums="float*",  # [entry, 2, K]: the shares of the gradients of A_log and dt_bias. Null without a formula.
        common=CHANNEL_PASS,  # whose segment table has a record for each chunk id
        entries="int",
        blocks="int",
    ),
}


@functools.cache
def kernel(
    name: str, dtype: torch.dtype, form: scheduler.Form, formula: str | None = None, prepared: bool = False
) -> Kernel:
    """With `formula` it has no other's code, for a kernel that would outgrow the instruction cache.

    A forward is `prepared` if it runs after `head_prepare`.
    """
    macros = scheduler.macros(CHUNK, form) | {
        "FORMAT": FORMATS[dtype],
        "PREPARED": prepared,
        "PREPARES": name == "channel_prepare",
        "PREPARED_CHUNK_BYTES": PREPARED_CHUNK_BYTES,
        "OCCUPANCY": 3 if name == "head_prepare" else 1,
        "ISOLATED_GEMMS": name == "head_backward" and dtype == torch.float16,
        "KEY_SIZE": KEYS,
        "VALUE_SIZE": VALUES,
        "FACTORS_BYTES": 4 * FACTORS_PER_TOKEN * CHUNK,
        "OPERAND_SCALES_BYTES": 4 * prepare.OPERAND_SCALES.value,
        "GATE_PARAMETERS_BYTES": 4 * (KEYS + prepare.FORMULA_TAIL.value),
    }
    if formula is not None:
        macros["ONLY_FORMULA"] = CUDA_FORMULAS.index(formula)
    path = Path(__file__).parent / f"{name}.cu"
    return Kernel(f"seqmix_delta_{name}", path, _ARGUMENTS[name], macros, (scheduler.INCLUDE,))
