"""Attention and its decoding step as PyTorch operators."""

from seqmix.ops.attention.problem import Problem, Step
from seqmix.runtime.backends import in_package
from seqmix.runtime.operator import Operator
from seqmix.runtime.step import StepOperator

_BACKENDS = in_package("seqmix.ops.attention", "hopper", "triton", "eager")
OPERATOR = Operator("attention", Problem, _BACKENDS, results=("out", "lse"), keeps_results=True)
STEP = StepOperator("attention_step", Step, _BACKENDS, mutates=("k_cache", "v_cache", "out"), results=("out", "lse"))
