"""Keeping a backward in order with a forward that ran on the default stream of a green context.

Autograd runs the backward on the forward's stream, but in a thread of its own, which has the primary context. There the
default stream is another one, and nothing orders the two. A stream from `GreenContext.Stream()` has no such trouble.
"""

import torch

from seqmix.runtime import private
from seqmix.runtime.hopper import driver

_ON_NVIDIA = torch.version.hip is None


def is_unordered(index: int) -> bool:
    """For a tensor's `get_device()`: whether autograd's thread would not wait for what this thread launches now."""
    is_default = index >= 0 and _ON_NVIDIA and index == private.current_device() and private.raw_stream(index) == 0
    return is_default and driver.in_other_context(index)


def synchronize(index: int) -> None:
    """In the primary context, this also waits for its green contexts."""
    torch.cuda.synchronize(index)
