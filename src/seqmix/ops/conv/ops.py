"""The causal convolution and its decoding step as PyTorch operators."""

from seqmix.ops.conv.problem import Problem, Step
from seqmix.runtime.operator import Operator
from seqmix.runtime.step import StepOperator

OPERATOR = Operator(
    "causal_conv", Problem, "seqmix.ops.conv", ("triton", "eager"), results=("out", "state"), keeps_results=False
)
STEP = StepOperator("causal_conv_step", Step, "seqmix.ops.conv", mutates=("state",))
