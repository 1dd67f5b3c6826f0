"""Sparse attention and its decoding step as PyTorch operators."""

import torch
from torch import Tensor

from seqmix.ops.sparse.problem import Problem, Step
from seqmix.runtime import private
from seqmix.runtime.backends import in_package
from seqmix.runtime.operator import Operator
from seqmix.runtime.registration import LIBRARY
from seqmix.runtime.step import StepOperator

_BACKENDS = in_package("seqmix.ops.sparse", "hopper", "triton", "eager")
OPERATOR = Operator("sparse_attention", Problem, _BACKENDS, results=("out", "lse"), keeps_results=True)
STEP = StepOperator(
    "sparse_attention_step", Step, _BACKENDS, mutates=("k_cache", "v_cache", "out"), results=("out", "lse")
)


def _unless_in_keys(k: Tensor, v: Tensor) -> Tensor:
    return k.new_empty(0, dtype=torch.bool) if private.is_first_channels(v, k) else v.view_as(v)


# Dynamo does not look inside an op, and autograd looks through this one. So it decides on the graph's own views, and
# never on how two of its inputs happened to lie in memory.
LIBRARY.define("unless_in_keys(Tensor k, Tensor(a) v) -> Tensor(a)", tags=(torch.Tag.pt2_compliant_tag,))
LIBRARY.impl("unless_in_keys", _unless_in_keys, "CompositeImplicitAutograd")


def own_values(k: Tensor, v: Tensor) -> Tensor | None:
    """The field `v` of a problem."""
    if torch.compiler.is_compiling():
        return torch.ops.seqmix.unless_in_keys(k, v)
    return None if private.is_first_channels(v, k) else v
