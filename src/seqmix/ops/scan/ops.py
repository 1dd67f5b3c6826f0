"""The scan as a PyTorch operator."""

from seqmix.ops.scan.problem import Problem
from seqmix.runtime.operator import Operator

OPERATOR = Operator(
    "scan", Problem, "seqmix.ops.scan", ("triton", "eager"), results=("out", "state"), keeps_results=True
)
