"""`indexer_loss` as a PyTorch operator."""

from seqmix.ops.indexer.problem import Problem
from seqmix.runtime.backends import in_package
from seqmix.runtime.operator import Operator

_BACKENDS = in_package("seqmix.ops.indexer", "triton", "eager")
OPERATOR = Operator("indexer_loss", Problem, _BACKENDS, results=("out", "slopes"), keeps_results=True)
