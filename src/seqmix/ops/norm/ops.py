"""The gated RMS norm as a PyTorch operator."""

from seqmix.ops.norm.problem import Problem
from seqmix.runtime.backends import in_package
from seqmix.runtime.operator import Operator

_BACKENDS = in_package("seqmix.ops.norm", "triton", "eager")
OPERATOR = Operator("gated_rms_norm", Problem, _BACKENDS, results=("out",), keeps_results=False)
