"""Elementwise arithmetic that kernels share."""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def sigmoid(z: tl.tensor) -> tl.tensor:
    """In half the instructions of `tl.sigmoid`, whose exponential and division take care of subnormal numbers."""
    root = tl.rsqrt(1.0 + tl.exp2(z * -LOG2_E))
    return root * root
