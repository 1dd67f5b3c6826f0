"""The causal convolution and its decoding step as PyTorch operators."""

from seqmix.ops.conv.problem import Problem, Step
from seqmix.runtime.backends import in_package
from seqmix.runtime.operator import Operator
from seqmix.runtime.step import StepOperator

_BACKENDS = in_package("seqmix.ops.conv", "triton", "eager")
OPERATOR = Operator("causal_conv", Problem, _BACKENDS, results=("out", "state"), keeps_results=False)
STEP = StepOperator("causal_conv_step", Step, _BACKENDS, mutates=("state", "out"))
