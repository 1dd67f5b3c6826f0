"""The causal convolution and its decoding step as PyTorch operators."""

from seqmix.ops.conv.problem import Problem, Step
from seqmix.runtime.operator import InPlaceOperator, Operator

OPERATOR = Operator("causal_conv", Problem, "seqmix.ops.conv", ("triton", "eager"), results=2, keeps_results=False)
STEP = InPlaceOperator("causal_conv_step", Step, "seqmix.ops.conv", mutates=("state",))
