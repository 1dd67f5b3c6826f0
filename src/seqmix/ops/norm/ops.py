"""The gated RMS norm as a PyTorch operator."""

from seqmix.ops.norm.problem import Problem
from seqmix.runtime.operator import Operator

OPERATOR = Operator(
    "gated_rms_norm", Problem, "seqmix.ops.norm", ("triton", "eager"), results=("out",), keeps_results=False
)
