"""Compiling the Triton kernels for a chip that is not there.

Inside `compiling_for(chip)`, a back end called on meta tensors compiles what it would have launched.
"""

import contextlib
from typing import NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from seqmix.runtime import backends
from seqmix.runtime.operator import InPlaceOperator, Operator
from seqmix.runtime.triton import hardware
from seqmix.runtime.triton.hardware import Gpu
from seqmix.runtime.triton.launch import Kernel
from seqmix.verify.cases import Case

CHIPS = {
    "sm_80": (GPUTarget("cuda", 80, 32), Gpu("cuda", 80, 108, 166912)),
    "sm_89": (GPUTarget("cuda", 89, 32), Gpu("cuda", 89, 128, 101376)),
    "sm_90": (GPUTarget("cuda", 90, 32), hardware.H100),
    "sm_100": (GPUTarget("cuda", 100, 32), Gpu("cuda", 100, 148, 232448)),
    "gfx942": (GPUTarget("hip", "gfx942", 64), Gpu("hip", 0, 304, 65536)),
}


class _Driver(NamedTuple):
    chip: str

    def get_current_target(self):
        return CHIPS[self.chip][0]

    def get_current_device(self):
        return self.chip  # Triton keeps one cache of binaries per device

    def get_current_stream(self, device):
        return 0


@contextlib.contextmanager
def compiling_for(chip):
    """Yields the list that collects the binaries."""
    binaries = []
    triton.runtime.driver.set_active(_Driver(chip))
    with (
        mock.patch.object(Kernel, "launch", lambda self, programs, *args: binaries.append(self.compile(*args))),
        mock.patch.object(hardware, "_describe", lambda device: CHIPS[chip][1]),
        mock.patch.object(backends, "unavailable", lambda name, device: None),
    ):
        yield binaries


def forward_and_backward(case):
    """Call a case's operator on meta copies of its tensors. A decoding step has no backward."""
    moved = {name: x.to("meta") if hasattr(x, "to") else x for name, x in case.arguments.items()}
    if case.operator.endswith("_step"):
        with mock.patch.object(InPlaceOperator, "__call__", InPlaceOperator._run):
            Case(case.operator, moved)(backend="triton")
    else:
        with mock.patch.object(Operator, "__call__", _run_directly):
            Case(case.operator, moved)(backend="triton", **{name: moved[name].requires_grad_() for name in case.floats})


@torch.no_grad()
def _run_directly(operator, problem):
    outputs = operator._forward(*problem)
    grads = [x if i == 0 or getattr(problem, "return_state", False) else None for i, x in enumerate(outputs)]
    operator._backward(outputs[operator.first_kept :], grads[: operator.results], *problem)
    return outputs
