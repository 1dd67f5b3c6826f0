"""The delta rule and its decoding step as PyTorch operators."""

from seqmix.ops.delta.problem import Problem, Step
from seqmix.runtime.operator import Operator
from seqmix.runtime.step import StepOperator

OPERATOR = Operator(
    "delta_rule",
    Problem,
    "seqmix.ops.delta",
    ("hopper", "triton", "eager"),
    results=("out", "state"),
    keeps_results=False,
)
STEP = StepOperator("delta_rule_step", Step, "seqmix.ops.delta", mutates=("state",))
