"""DeltaNet and Gated DeltaNet on Hopper: one CUDA kernel for each direction."""

from typing import Any

import torch
from torch import Tensor

from seqmix.ops.delta.hopper.config import CHUNK, SIZE
from seqmix.ops.delta.hopper.walks import Scratch, Walks
from seqmix.runtime.hopper.launch import copyable
from seqmix.runtime.triton.sequences import clear_padding


class HeadWalks(Walks):
    FORWARD, BACKWARD = "head_forward", "head_backward"

    def gradients(self, scratch: Scratch, d_out: Tensor, ends: tuple[Any, Any]) -> dict[str, Tensor]:
        p = self.p
        found: dict[str, Tensor] = {
            name: p.new_gradient(name) for name in ("v", "beta", "log_decay") if name in p.differentiable
        }
        # Two value heads add to one place in either order with the same result. More would not repeat bit for bit.
        # The copy engine, which adds them, takes every tensor for bfloat16.
        sharing = 2 if self.group % 2 == 0 and p.v.dtype == torch.bfloat16 else 1
        new = p.v.new_empty if sharing == 1 else p.v.new_zeros
        shares = [new((self.batch, self.length, self.heads // sharing, SIZE)) for _ in "qk"]
        tokens, gate_sums = self.new_floats(self.chunks * self.heads, 1, 3, CHUNK), self.new_gate_sums()
        self.walk(self.BACKWARD, scratch, ends, (copyable(p.v), d_out, *shares, found["v"]), (tokens,), (sharing,))
        formula = self.finish_gates(tokens, found, gate_sums)
        clear_padding(self.bounds, *found.values(), *(shares if sharing == 1 else ()))
        for name, x, share in zip("qk", self.inputs, shares):
            found[name] = share if self.group == sharing else p.new_gradient(name)
            if self.group != sharing:
                self.finish_keys(x, share, found[name], False)
        return found | formula
