"""The fused steps around the recurrence in PyTorch, and their gradients, for a run of chunks."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from seqmix.chunked.eager.run import Run
from seqmix.chunked.geometry import NORM_EPSILON
from seqmix.chunked.problem import Problem, Step
from seqmix.runtime.precision import wide


class Inputs:
    """q, k, beta and g as [chunks, batch, value heads, chunk, dim], for the tokens that `where` indexes.

    Zeros pad the last chunk: such a token leaves the state as it is.
    """

    def __init__(self, p: Problem | Step, where: tuple[Any, Any], chunk: int) -> None:
        self.p, self.where, self.chunk, self.group = p, where, chunk, p.v.shape[2] // p.q.shape[2]
        self.length = p.v[..., 0][where].shape[1]
        self.padding = -self.length % chunk
        self.scaled_q, self.q_norm = self._normalized(p.q, p.query_scale)
        self.unit_k, self.k_norm = self._normalized(p.k, 1)
        self.q, self.k = self._repeated(self.scaled_q), self._repeated(self.unit_k)
        self.update, self.gate, self.mamba = p.rule.update, p.rule.gate, p.rule.discretization
        self.g: Tensor | None = None
        if self.mamba.A is not None and self.mamba.dt is not None:
            self.given_beta = self.read(self.mamba.dt)
            self.beta = self._without_padding(self.mamba.evaluate(self.given_beta, self._per_head))
            self.g = self._without_padding(self._per_head(self.mamba.A) * self.beta)
            return
        beta, log_decay = self.update.beta, self.gate.log_decay
        self.given_beta = self.read(p.v.new_ones(()).expand(p.v.shape[:3]) if beta is None else beta)
        self.beta = self.update.evaluate(self.given_beta)
        if log_decay is not None:
            self.given_g = self.read(log_decay.expand(p.v.shape[:3]) if log_decay.dim() == 1 else log_decay)
            self.g = self._without_padding(self.gate.evaluate(self.given_g, self._per_head))

    def run(self) -> Run:
        return Run(self.q, self.k, self.beta, self.g, self.p.rule.is_delta)

    def write_output(self, out: Tensor, mixed: Tensor) -> None:
        D = self.p.rule.D
        self.write(out, mixed if D is None else mixed.addcmul_(self._per_head(D), self.read(self.p.v)))

    def read(self, x: Tensor) -> Tensor:
        """Always a copy, which the caller may change."""
        x = x[self.where] if x.dim() == 4 else x[self.where][..., None]
        x = F.pad(x, (0, 0, 0, 0, 0, self.padding)) if self.padding else x
        x = x.unflatten(1, (-1, self.chunk)).permute(1, 0, 3, 2, 4)
        return x.to(wide(self.p.q), copy=True, memory_format=torch.contiguous_format)

    def write(self, x: Tensor, values: Tensor) -> None:
        values = values.permute(1, 0, 3, 2, 4).flatten(1, 2)[:, : self.length].to(x.dtype)
        x[self.where] = values if x.dim() == 4 else values[..., 0]

    def backward(
        self,
        found: dict[str, Tensor],
        d_out: Tensor,
        d_q: Tensor,
        d_k: Tensor,
        d_v: Tensor,
        d_beta: Tensor,
        d_g: Tensor,
    ) -> None:
        """Carry a run's gradients back to the arguments. Those that have no time axis add up over runs."""
        p, unit_q = self.p, self.scaled_q / (self.p.query_scale or 1)  # with a scale of zero, so is the gradient
        self.write(found["q"], self._normalized_backward(d_q.mul_(p.query_scale), unit_q, self.q_norm))
        self.write(found["k"], self._normalized_backward(d_k, self.unit_k, self.k_norm))
        if (D := p.rule.D) is not None:
            d_v.addcmul_(self._per_head(D), d_out)
            found["D"] += (d_out * self.read(p.v)).sum((0, 1, 3)).sum_to_size(len(D), D[0].numel()).view_as(D)
        self.write(found["v"], d_v)
        self._without_padding(d_g)
        if self.mamba.A is not None:
            found["A"] += torch.where(d_g == 0, 0, d_g * self.beta).sum((0, 1, 3, 4))
            slope = self._without_padding(self.mamba.slope(self.given_beta, self.beta, self._per_head))
            d_dt = (d_beta + torch.where(d_g == 0, 0, d_g * self._per_head(self.mamba.A))) * slope
            if self.mamba.dt_bias is not None:
                found["dt_bias"] += d_dt.sum((0, 1, 3, 4))
            return self.write(found["dt"], d_dt)
        if self.update.beta is not None:
            self.write(found["beta"], self.update.gradient(self.given_beta, self.beta, d_beta))
        if self.g is None:
            return
        d_given, d_rate = self.gate.gradients(self.given_g, self.g, d_g, self._per_head)
        if d_rate is not None:
            found["A_log"] += d_rate.sum((0, 1, 3, 4))
        if self.gate.dt_bias is not None:
            found["dt_bias"] += d_given.sum((0, 1, 3)).view(self.gate.dt_bias.shape)
        if found["log_decay"].dim() == 1:
            found["log_decay"] += d_given.sum((0, 1, 3, 4))
        else:
            self.write(found["log_decay"], d_given)

    def _per_head(self, x: Tensor) -> Tensor:
        return x.to(wide(self.p.q)).reshape(self.p.v.shape[2], 1, -1)

    def _without_padding(self, x: Tensor) -> Tensor:
        """Zeroes it in place."""
        x[-1, :, :, self.chunk - self.padding :] = 0
        return x

    def _repeated(self, x: Tensor) -> Tensor:
        return x if self.group == 1 else x.repeat_interleave(self.group, 2)

    def _normalized(self, x: Tensor, scale: float) -> tuple[Tensor, Tensor | None]:
        x = self.read(x)
        if not self.p.rule.normalize_qk:
            return x if scale == 1 else x.mul_(scale), None
        inverse_norm = (torch.linalg.vector_norm(x, dim=-1, keepdim=True).square() + NORM_EPSILON).rsqrt()
        return x.mul_(inverse_norm * scale), inverse_norm

    def _normalized_backward(self, d_unit: Tensor, unit: Tensor, inverse_norm: Tensor | None) -> Tensor:
        if self.group > 1:
            d_unit = d_unit.unflatten(2, (-1, self.group)).sum(3)
        return (
            d_unit
            if inverse_norm is None
            else d_unit.addcmul_(unit, torch.linalg.vecdot(unit, d_unit)[..., None], value=-1).mul_(inverse_norm)
        )
