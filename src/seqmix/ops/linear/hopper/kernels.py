"""Linear attention's CUDA kernels, and their arguments."""

import functools
from pathlib import Path

from seqmix.chunked.hopper import scheduler
from seqmix.ops.linear.hopper.config import CHUNK
from seqmix.runtime.hopper.launch import NUMBERS, Kernel
from seqmix.runtime.hopper.structs import Struct

_SAVED_STATES = Struct("SavedStates", states="SavedState*", first_v_slice="int", v_slices="int")
_STATE_PASS = Struct(
    "Arguments",
    **dict.fromkeys(("q", "k", "values", "out"), "Tensor"),  # v and the output, or their gradients. out may be absent.
    params=scheduler.SCHEDULER_PARAMS,
    kept=_SAVED_STATES,  # the state that enters each chunk. Its `states` are null if none is saved.
    gates="const Gates*",  # for each chunk id and head
    skip=NUMBERS,
    skip_by_channel="int",
    first_key_head="int",
    scale="float",
)
_GRADIENTS = Struct(
    "Arguments",
    **dict.fromkeys(("q", "k", "v", "d_out"), "Tensor"),
    params=scheduler.SCHEDULER_PARAMS,  # whose segment table has a record for each chunk id
    states=_SAVED_STATES,  # of all V slices
    d_states=_SAVED_STATES,
    gates="const Gates*",
    d_q="Vector*",  # these two are contiguous, with a head for each work group
    d_k="Vector*",
    token_sums="TokenGradients*",  # for each chunk id, V slice and key slice
    skip_sums="float*",  # [chunk id, head, V], or null
    key_slice="int",
    first_work_group="int",
    work_groups="int",
    members="int",  # the V slices in a work group
    blocks="int",
    scale="float",
)


def _kernel(name: str, arguments: Struct, form: scheduler.Form, **macros: int) -> Kernel:
    path, macros = Path(__file__).parent / f"{name}.cu", scheduler.macros(CHUNK, form) | macros
    return Kernel(f"seqmix_linear_{name}", path, arguments, macros, (scheduler.INCLUDE,))


@functools.cache
def state_pass(backwards: bool, form: scheduler.Form, key_slices: int = 1) -> Kernel:
    return _kernel("state_pass", _STATE_PASS, form, BACKWARDS=backwards, KEY_SLICES=key_slices)


@functools.cache
def gradients(key_slices: int = 1) -> Kernel:
    return _kernel("gradients", _GRADIENTS, "plain", KEY_SLICES=key_slices)
