"""The delta rule and its decoding step as PyTorch operators."""

from seqmix.ops.delta.problem import Problem, Step
from seqmix.runtime.operator import InPlaceOperator, Operator

OPERATOR = Operator(
    "delta_rule", Problem, "seqmix.ops.delta", ("hopper", "triton", "eager"), results=2, keeps_results=False
)
STEP = InPlaceOperator("delta_rule_step", Step, "seqmix.ops.delta", mutates=("state",))
