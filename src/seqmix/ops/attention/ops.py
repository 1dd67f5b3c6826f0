"""Attention and its decoding step as PyTorch operators."""

from seqmix.ops.attention.problem import Problem, Step
from seqmix.runtime.backends import NAMES
from seqmix.runtime.operator import Operator
from seqmix.runtime.step import StepOperator

OPERATOR = Operator("attention", Problem, "seqmix.ops.attention", NAMES, results=("out", "lse"), keeps_results=True)
STEP = StepOperator(
    "attention_step", Step, "seqmix.ops.attention", mutates=("k_cache", "v_cache"), results=("out", "lse")
)
