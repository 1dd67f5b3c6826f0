"""`select_keys` as a PyTorch operator."""

from seqmix.ops.select.problem import Problem
from seqmix.runtime.backends import in_package
from seqmix.runtime.step import StepOperator

OPERATOR = StepOperator(
    "select_keys", Problem, in_package("seqmix.ops.select", "hopper", "triton", "eager"), mutates=()
)
