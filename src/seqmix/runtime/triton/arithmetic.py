"""Elementwise arithmetic that kernels share."""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def sigmoid(z: tl.tensor) -> tl.tensor:
    """In half the instructions of `tl.sigmoid`, whose exponential and division take care of subnormal numbers."""
    root = tl.rsqrt(1.0 + tl.exp2(z * -LOG2_E))
    return root * root


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    e = tl.exp(-tl.abs(x))
    series = e * (1.0 - e * (1 / 2 - e * (1 / 3 - e / 4)))  # 1 + e would round a small e away
    return tl.maximum(x, 0.0) + tl.where(e < 0.03, series, tl.log(1.0 + e))
