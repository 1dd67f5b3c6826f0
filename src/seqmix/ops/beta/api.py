"""`seqmix.beta_sigmoid`."""

from torch import Tensor

from seqmix.ops.beta.ops import OPERATOR
from seqmix.ops.beta.problem import Problem
from seqmix.runtime import backends, checks


def beta_sigmoid(x: Tensor, scale: float = 1.0, *, backend: str | None = None) -> Tensor:
    """`scale * sigmoid(x)`, computed and returned in float32 (float64 for float64 input).

    A sigmoid rounded to bfloat16 keeps under three digits, which shows in the delta rule's results.

    Args:
        x: logits of any shape.
        scale: 1 for beta in (0, 1), or 2 for beta in (0, 2).
        backend: "triton" or "eager", to force one.
    """
    checks.check_float("x", x)
    return OPERATOR(Problem(x=x, scale=checks.check_number("scale", scale, x), backend=backends.requested(backend)))[0]
