"""The delta rule and its step as PyTorch operators."""

from seqmix.chunked.problem import PORTABLE
from seqmix.ops.delta.problem import Problem, Step
from seqmix.runtime.operator import Operator
from seqmix.runtime.step import StepOperator

_BACKENDS = {"hopper": "seqmix.ops.delta.hopper", **PORTABLE}
OPERATOR = Operator("delta_rule", Problem, _BACKENDS, results=("out", "state"), keeps_results=False)
STEP = StepOperator("delta_rule_step", Step, _BACKENDS, mutates=("state", "pending", "out"))
