"""KDA on Hopper: CUDA kernels for the work that is parallel over chunks, around the Triton sweeps."""

import functools
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from seqmix.ops.delta.hopper import edges
from seqmix.ops.delta.problem import Problem
from seqmix.ops.delta.triton.call import gate_kinds
from seqmix.ops.delta.triton.passes import Passes, Scratch
from seqmix.runtime.hopper.compiler import Source
from seqmix.runtime.hopper.launch import Kernel, copyable
from seqmix.runtime.triton import hardware


@functools.cache
def kernels(formula: str, wide_gates: bool) -> tuple[Kernel, ...]:
    macros = f"FORMULA={formula.upper()}", f"WIDE_GATES={int(wide_gates)}"
    names = "channel_prepare", "channel_gradients"
    return tuple(Kernel(name, Source(Path(__file__).parent / f"{name}.cu", macros)) for name in names)


def kernels_for(p: Problem) -> tuple[Kernel, ...]:
    return kernels(gate_kinds(p)[1], p.log_decay is not None and p.log_decay.dtype != torch.bfloat16)


def _floats(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.float().contiguous()


def _boxes(x: Any) -> Tensor:
    """Scratch memory [entries, ..., columns] as the copy engine takes it."""
    return x.flatten(1, -2)[:, :, None]


class ChannelPasses(Passes):
    def __init__(self, p: Problem) -> None:
        super().__init__(p)
        gates = self.gates[2] if self.gates[2].dtype == torch.bfloat16 else self.gates[2].float()
        self.gate_dtype, self.entries = gates.dtype, self.chunks * self.heads
        self.inputs = copyable(self.qk[0]), copyable(self.qk[2]), copyable(gates.view(torch.bfloat16))
        self.work = None if self.bounds is None else edges.listed(self, self.chunks, self.plan.sweep.chunk)

    def _call(self, scratch: Scratch) -> tuple[tuple[Any, ...], tuple[float, ...]]:
        """The pointers and the numbers of the kernels' `Call`."""
        p = self.p
        numbers = self.length, self.heads, self.group, p.normalize_qk, float(p.query_scale), p.lower_bound or 0.0
        return (self.work, scratch.columns, _floats(p.A_log), _floats(p.dt_bias)), numbers

    def prepare(self, scratch: Scratch) -> None:
        if self.length == 0:  # the copy engine cannot describe an empty tensor
            return super().prepare(scratch)
        p, (pointers, numbers) = self.p, self._call(scratch)
        kernels_for(p)[0].launch(
            self.entries, (*self.inputs, _boxes(scratch.operands), _boxes(scratch.squares)),
            (_floats(p.beta), scratch.states, scratch.errors, *pointers), *numbers,
            p.beta_scale is not None, p.beta_scale or 0.0,
        )  # fmt: skip

    def gradients(
        self, scratch: Scratch, d_out: Tensor, d_states: Tensor, found: dict[str, Tensor], gate_sums: Tensor | None
    ) -> Tensor:
        (pointers, numbers), d_v = self._call(scratch), found["v"]
        shares = [found[name] if self.group == 1 else torch.empty_like(d_v) for name in "qk"]
        d_gates = found["log_decay"] = found["log_decay"].to(self.gate_dtype)
        token_sums = self.new_floats(self.entries, 1, 3, self.plan.sweep.chunk)
        saved = map(_boxes, (scratch.errors, scratch.states, d_states))
        blocks = min(self.entries, hardware.describe(d_v.device).processors)
        kernels_for(self.p)[1].launch(
            blocks, (*self.inputs, copyable(d_out), d_v, *saved, *shares, d_gates.view(torch.bfloat16)),
            (token_sums, gate_sums, *pointers), *numbers, self.entries, blocks,
        )  # fmt: skip
        for name, x, share in zip("qk", self.inputs, shares) if self.group > 1 else ():
            self.finish_keys(x, share, found[name], False)
        return token_sums
