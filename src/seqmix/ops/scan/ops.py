"""The scan as a PyTorch operator."""

from seqmix.ops.scan.problem import Problem
from seqmix.runtime.backends import in_package
from seqmix.runtime.operator import Operator

_BACKENDS = in_package("seqmix.ops.scan", "triton", "eager")
OPERATOR = Operator("scan", Problem, _BACKENDS, results=("out", "state"), keeps_results=True)
