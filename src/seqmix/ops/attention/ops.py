"""Attention and its decoding step as PyTorch operators."""

from seqmix.ops.attention.problem import Problem, Step
from seqmix.runtime.backends import NAMES
from seqmix.runtime.operator import InPlaceOperator, Operator

OPERATOR = Operator("attention", Problem, "seqmix.ops.attention", NAMES, results=2, keeps_results=True)
STEP = InPlaceOperator(
    "attention_step", Step, "seqmix.ops.attention", mutates=("k_cache", "v_cache"), returns="(Tensor, Tensor)"
)
