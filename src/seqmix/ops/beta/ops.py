"""`beta_sigmoid` as a PyTorch operator."""

from seqmix.ops.beta.problem import Problem
from seqmix.runtime.operator import Operator

OPERATOR = Operator(
    "beta_sigmoid", Problem, "seqmix.ops.beta", ("triton", "eager"), results=("out",), keeps_results=False
)
