"""`beta_sigmoid` as a PyTorch operator."""

from seqmix.ops.beta.problem import Problem
from seqmix.runtime.operator import Operator

OPERATOR = Operator("beta_sigmoid", Problem, "seqmix.ops.beta", ("triton", "eager"), results=1, keeps_results=False)
