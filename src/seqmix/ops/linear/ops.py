"""Linear attention and its step as PyTorch operators."""

from seqmix.chunked.problem import PORTABLE
from seqmix.ops.linear.problem import Problem, Step
from seqmix.runtime.operator import Operator
from seqmix.runtime.step import StepOperator

_BACKENDS = {"hopper": "seqmix.ops.linear.hopper", **PORTABLE}
OPERATOR = Operator("linear_attention", Problem, _BACKENDS, results=("out", "state"), keeps_results=False)
STEP = StepOperator("linear_attention_step", Step, _BACKENDS, mutates=("state", "pending", "out"))
