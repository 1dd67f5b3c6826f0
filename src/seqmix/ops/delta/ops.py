"""The delta rule as a PyTorch operator."""

from seqmix.ops.delta.problem import Problem
from seqmix.runtime.operator import Operator

OPERATOR = Operator(
    "delta_rule", Problem, "seqmix.ops.delta", ("hopper", "triton", "eager"), results=2, keeps_results=False
)
