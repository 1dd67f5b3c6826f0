"""KDA on Hopper: one kernel for the forward. The backward is a walk, then a kernel that is parallel over chunks."""

from typing import Any

import torch
from torch import Tensor

from seqmix.ops.delta.hopper import edges
from seqmix.ops.delta.hopper.config import CHUNK
from seqmix.ops.delta.hopper.walks import Scratch, Walks, kernel
from seqmix.ops.delta.problem import Problem
from seqmix.runtime.hopper.launch import Kernel, copyable
from seqmix.runtime.triton import hardware
from seqmix.runtime.triton.sequences import clear_padding

_FORMULAS = "given", "softplus", "bounded"  # in the order of `Formula`


class ChannelWalks(Walks):
    FORWARD, BACKWARD = "channel_forward", "channel_backward"

    def __init__(self, p: Problem) -> None:
        super().__init__(p)
        gates = self.gates[2] if self.gates[2].dtype == torch.bfloat16 else self.gates[2].float()
        self.gate_dtype, self.inputs = gates.dtype, (*self.inputs, copyable(gates.view(torch.bfloat16)))
        self.formula = [None if x is None else x.float().contiguous() for x in (p.A_log, p.dt_bias)]

    @classmethod
    def kernels(cls, dtype: torch.dtype) -> list[Kernel]:
        return [*super().kernels(dtype), kernel("channel_gradients", dtype, False)]

    def shared_arguments(self, scratch: Scratch, work: Any, first: Any, last: Any) -> tuple[Any, ...]:
        """Those of a `Call`."""
        pointers, numbers = super().shared_arguments(scratch, work, first, last)
        formula, wide = _FORMULAS.index(self.plan.edges.formula), self.gate_dtype == torch.float32
        return (scratch.errors, *self.formula, *pointers), (*numbers, formula, wide, self.p.lower_bound or 0.0, 0)

    def gradients(self, scratch: Scratch, d_out: Tensor, ends: tuple[Any, Any]) -> dict[str, Tensor]:
        p, entries = self.p, self.chunks * self.heads
        found: dict[str, Tensor] = {name: p.new_gradient(name) for name in ("q", "k", "v", "beta")}
        d_v = found["v"]
        d_gates = found["log_decay"] = d_v.new_empty(d_v.shape, dtype=self.gate_dtype)
        # The other gradients are found from dV, so in float16 they need a copy that has a unit.
        operand = d_v if scratch.units is None else torch.empty_like(d_v)
        d_kept = tuple(None if x is None else torch.empty_like(x) for x in (scratch.states, scratch.units))
        self.walk(self.BACKWARD, scratch, ends, (d_out, d_v, operand), d_kept)

        shares = [found[name] if self.group == 1 else torch.empty_like(d_v) for name in "qk"]
        tokens, gate_sums = self.new_floats(entries, 1, 3, CHUNK), self.new_gate_sums()
        chunks = None if self.bounds is None else edges.listed(self, self.chunks, CHUNK)
        pointers, numbers = self.shared_arguments(scratch, chunks, None, None)
        blocks = min(entries, hardware.describe(d_v.device).processors)
        kernel("channel_gradients", p.v.dtype, False).launch(
            blocks, (*self.inputs, d_out, operand, *shares, d_gates.view(torch.bfloat16)),
            (*d_kept, tokens, gate_sums, *pointers), *numbers, entries, blocks,
        )  # fmt: skip
        for name, x, share in zip("qk", self.inputs, shares) if self.group > 1 else ():
            self.finish_keys(x, share, found[name], False)
        formula = self.finish_gates(tokens, found, gate_sums)
        clear_padding(self.bounds, *found.values())
        return found | formula
