"""What the benchmark knows of another library."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from seqmix.verify.cases import Case

# Takes a case's floating-point tensors by name, and returns the output. A step's takes nothing.
Function = Callable[..., Tensor]


class Peer(NamedTuple):
    operator: str
    name: str
    module: str  # by which it is found
    adapt: Callable[[Case], Function | None]  # which returns None if the peer lacks a feature
    device: str = "cuda"
    has_backward: bool = True
