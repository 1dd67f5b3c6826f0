"""`beta_sigmoid` as a PyTorch operator."""

from seqmix.ops.beta.problem import Problem
from seqmix.runtime.backends import in_package
from seqmix.runtime.operator import Operator

_BACKENDS = in_package("seqmix.ops.beta", "triton", "eager")
OPERATOR = Operator("beta_sigmoid", Problem, _BACKENDS, results=("out",), keeps_results=False)
