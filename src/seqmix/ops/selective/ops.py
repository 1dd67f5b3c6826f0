"""The selective scan and its step as PyTorch operators."""

from seqmix.ops.selective.problem import Problem, Step
from seqmix.runtime.backends import in_package
from seqmix.runtime.operator import Operator
from seqmix.runtime.step import StepOperator

_BACKENDS = in_package("seqmix.ops.selective", "hopper", "triton", "eager")
OPERATOR = Operator("selective_scan", Problem, _BACKENDS, results=("out", "state"), keeps_results=False)
STEP = StepOperator("selective_scan_step", Step, _BACKENDS, mutates=("state", "out"))
