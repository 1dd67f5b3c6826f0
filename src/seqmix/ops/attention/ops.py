"""Attention as a PyTorch operator."""

from seqmix.ops.attention.problem import Problem
from seqmix.runtime.operator import Operator

OPERATOR = Operator("attention", Problem, "seqmix.ops.attention", ("triton", "eager"), results=2, keeps_results=True)
