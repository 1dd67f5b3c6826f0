"""Sparse attention and its decoding step as PyTorch operators."""

from seqmix.ops.sparse.problem import Problem, Step
from seqmix.runtime.backends import in_package
from seqmix.runtime.operator import Operator
from seqmix.runtime.step import StepOperator

_BACKENDS = in_package("seqmix.ops.sparse", "hopper", "triton", "eager")
OPERATOR = Operator("sparse_attention", Problem, _BACKENDS, results=("out", "lse"), keeps_results=True)
STEP = StepOperator(
    "sparse_attention_step", Step, _BACKENDS, mutates=("k_cache", "v_cache", "out"), results=("out", "lse")
)
