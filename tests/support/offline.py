"""Compiling the Triton kernels for a chip that is not there."""

import os
from contextlib import contextmanager
from typing import NamedTuple
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget

import seqmix
from seqmix.runtime import backends, hardware
from seqmix.runtime.explain import plans_of
from seqmix.runtime.hardware import Gpu
from seqmix.runtime.hopper import compiler
from seqmix.runtime.triton.launch import Kernel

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


@contextmanager
def planning_for(chip):
    """Calls on CPU tensors are routed and planned as on this chip."""
    with (
        mock.patch.object(hardware, "_describe", lambda device: CHIPS[chip][1]),
        mock.patch.object(backends, "unavailable", lambda name, device: None),
        mock.patch.object(compiler, "unavailable", lambda: None),
    ):
        yield


def lower_as(chip):
    """From now on, Triton's tiles and instructions are those for an older chip, which a newer one can run too."""
    target, gpu = CHIPS[chip]
    os.environ["TRITON_OVERRIDE_ARCH"] = f"sm{target.arch}"
    describe, unavailable = hardware._describe, backends.unavailable
    hardware._describe = lambda device: describe(device)._replace(arch=gpu.arch, shared_bytes=gpu.shared_bytes)
    backends.unavailable = lambda name, device: f"this is {chip}" if name == "hopper" else unavailable(name, device)


def binaries(chip, case):
    """Of the Triton kernels in a case's plans, on the triton back end unless the case names another."""
    triton.runtime.driver.set_active(_Driver(chip))
    leaves = {} if case.operator.endswith("_step") else {name: x.requires_grad_() for name, x in case.floats.items()}
    with planning_for(chip):
        planned = plans_of(getattr(seqmix, case.operator), **{"backend": "triton"} | case.arguments | leaves)
    nodes = [node for direction in planned.values() for node in direction.plan.nodes]
    return [node.kernel.compile(node)[0] for node in nodes if isinstance(getattr(node, "kernel", None), Kernel)]
