"""Tensors [batch, time, ...] in the layouts from which Triton kernels load rows: themselves if possible, or copies."""

import triton
import triton.language as tl
from torch import Tensor

from seqmix.runtime.plans.buffers import Array
from seqmix.runtime.plans.plan import Plan
from seqmix.runtime.triton.launch import VECTOR

ROW_ALIGNMENT = tl.constexpr(8)  # elements, which in 16 bits are the widest load
# A tile's rows are addressed in 32 bits from a 64-bit base.
_MAX_ROW_STRIDE = 2**31 // 512


def readable(plan: Plan, x: Array) -> Array:
    """`x` [batch, time, ...] itself if kernels can read its rows in place, and otherwise a copy."""
    strides = x.stride()
    return x if strides[-1] == 1 and strides[1] < _MAX_ROW_STRIDE else plan.copy(x)


def aligned(plan: Plan, x: Array) -> Array:
    """As `readable`, but also a copy unless every row starts where Triton can tell that vector loads serve."""
    batch, token, head, _ = (x := readable(plan, x)).stride()
    return x if x.shape[3] % VECTOR or (x.data_ptr() | batch | token | head) % VECTOR == 0 else plan.copy(x)


def in_vectors(plan: Plan, x: Array) -> Array:
    """As `readable`, but with rows that start and end at multiples of ROW_ALIGNMENT. A copy pads them with zeros."""
    (batch, token, head, channel), size, factor = x.stride(), int(x.shape[3]), ROW_ALIGNMENT.value
    if (
        channel == 1
        and token < _MAX_ROW_STRIDE
        and x.data_ptr() % VECTOR == 0
        and (batch | token | head | size) % factor == 0
    ):
        return x
    plan.call(pad_into, padded := plan.new("padded", (*x.shape[:3], size + -size % factor), x.dtype), x)
    return padded


def pad_into(padded: Tensor, x: Tensor) -> None:
    padded[..., : x.shape[3]] = x
    if padded.shape[3] > x.shape[3]:
        padded[..., x.shape[3] :] = 0


@triton.jit
def in_multiples(strides: tl.tuple, factor: tl.constexpr) -> tl.tuple:
    """The same strides, in a form that shows what divides the first three. By itself, Triton notices only 16."""
    return strides[0] // factor * factor, strides[1] // factor * factor, strides[2] // factor * factor, strides[3]
