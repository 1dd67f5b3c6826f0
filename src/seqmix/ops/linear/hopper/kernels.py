"""Linear attention's CUDA kernels, and their arguments."""

import functools
from pathlib import Path

from seqmix.chunked import course
from seqmix.ops.linear.hopper.config import CHUNK
from seqmix.runtime.hopper.launch import NUMBERS, Kernel
from seqmix.runtime.hopper.structs import Struct

_KEPT = Struct("Kept", states="SavedState*", first_strand="int", strands="int")
_WALK = Struct(
    "Arguments",
    **dict.fromkeys(("q", "k", "values", "out"), "Tensor"),  # v and the output, or their gradients. out may be absent.
    course=course.COURSE,
    kept=_KEPT,  # the state that opens each chunk, in the walk's direction. Its states are null if none is kept.
    gates="const Gates*",  # for each chunk id and head
    skip=NUMBERS,
    skip_by_channel="int",
    first_key_head="int",
    scale="float",
)
_GRADIENTS = Struct(
    "Arguments",
    **dict.fromkeys(("q", "k", "v", "d_out"), "Tensor"),
    course=course.COURSE,  # whose work has a piece for each chunk id
    states=_KEPT,  # of all strands
    d_states=_KEPT,
    gates="const Gates*",
    d_q="Vector*",  # these two are contiguous, with a head for each bundle
    d_k="Vector*",
    token_sums="TokenGradients*",  # for each chunk id and strand
    skip_sums="float*",  # [chunk id, head, V], or null
    first_bundle="int",
    bundles="int",
    members="int",  # the strands in a bundle
    blocks="int",
    scale="float",
)


def _kernel(job: str, arguments: Struct, macros: dict[str, int]) -> Kernel:
    return Kernel(f"seqmix_linear_{job}", Path(__file__).parent / f"{job}.cu", arguments, macros, (course.INCLUDE,))


@functools.cache
def walk(backwards: bool, form: course.Form) -> Kernel:
    return _kernel("walk", _WALK, course.macros(CHUNK, form) | {"BACKWARDS": backwards})


@functools.cache
def gradients() -> Kernel:
    return _kernel("gradients", _GRADIENTS, course.macros(CHUNK, "plain"))


def family() -> list[Kernel]:
    """The usual ones."""
    return [*(walk(backwards, form) for backwards in (False, True) for form in course.USUAL_FORMS), gradients()]
