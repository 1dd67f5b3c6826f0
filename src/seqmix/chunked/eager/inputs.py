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
        self.logits = self.read(p.v.new_ones(()).expand(p.v.shape[:3]) if p.beta is None else p.beta)
        self.beta = self.logits if p.beta_scale is None else p.beta_scale * self.logits.sigmoid()
        self.g = None
        if p.log_decay is not None:
            self.g = self.read(p.log_decay.expand(p.v.shape[:3]) if p.log_decay.dim() == 1 else p.log_decay)
        if p.A is not None:
            self._find_dt(p.A)
        if p.A_log is not None and self.g is not None:
            self.rate = self._per_head(p.A_log).exp()
            self.raw = self.g if p.dt_bias is None else self.g + self._per_head(p.dt_bias)
            if p.lower_bound is None:
                self.g = -self.rate * F.softplus(self.raw, threshold=50)
            else:
                self.g = p.lower_bound * (self.rate * self.raw).sigmoid()
            self._clear_padding(self.g)

    def run(self) -> Run:
        return Run(self.q, self.k, self.beta, self.g, self.p.is_delta)

    def write_output(self, out: Tensor, mixed: Tensor) -> None:
        self.write(out, mixed if self.p.D is None else mixed.addcmul_(self._per_head(self.p.D), self.read(self.p.v)))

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
        if p.D is not None:
            d_v.addcmul_(self._per_head(p.D), d_out)
            found["D"] += (d_out * self.read(p.v)).sum((0, 1, 3)).sum_to_size(len(p.D), p.D[0].numel()).view_as(p.D)
        self.write(found["v"], d_v)
        self._clear_padding(d_g)
        if p.A is not None:
            found["A"] += torch.where(d_g == 0, 0, d_g * self.beta).sum((0, 1, 3, 4))
            d_beta = (d_beta + torch.where(d_g == 0, 0, d_g * self._per_head(p.A))) * self.dt_slope
            if p.dt_bias is not None:
                found["dt_bias"] += d_beta.sum((0, 1, 3, 4))
        if p.beta is not None:
            self.write(found["beta"], d_beta if p.beta_scale is None else d_beta * self.beta * (-self.logits).sigmoid())
        if p.A_log is not None and self.g is not None:
            d_log_g = torch.where(d_g == 0, 0, d_g * self.g)  # g may be -inf
            if p.lower_bound is None:
                d_rate, d_g = d_log_g, -self.rate * d_g * self.raw.sigmoid()
            else:
                d_g = d_log_g * self.rate * (-self.rate * self.raw).sigmoid()
                d_rate = torch.where(d_g == 0, 0, d_g * self.raw)
            found["A_log"] += d_rate.sum((0, 1, 3, 4))
            if p.dt_bias is not None:
                found["dt_bias"] += d_g.sum((0, 1, 3)).view(p.dt_bias.shape)
        if p.log_decay is not None and p.log_decay.dim() == 1:
            found["log_decay"] += d_g.sum((0, 1, 3, 4))
        elif p.log_decay is not None:
            self.write(found["log_decay"], d_g)

    def _find_dt(self, A: Tensor) -> None:
        p = self.p
        raw = self.logits if p.dt_bias is None else self.logits + self._per_head(p.dt_bias)
        dt = F.softplus(raw, threshold=50) if p.dt_softplus else raw
        self.dt_slope = raw.sigmoid() if p.dt_softplus else torch.ones_like(raw)
        self.beta = dt if p.least_dt is None else dt.clamp(p.least_dt, p.most_dt)
        self.dt_slope *= self.beta == dt
        self.g = self._per_head(A) * self.beta
        for x in (self.beta, self.g, self.dt_slope):
            self._clear_padding(x)

    def _per_head(self, x: Tensor) -> Tensor:
        return x.to(wide(self.p.q)).reshape(self.p.v.shape[2], 1, -1)

    def _clear_padding(self, x: Tensor) -> None:
        x[-1, :, :, self.chunk - self.padding :] = 0

    def _repeated(self, x: Tensor) -> Tensor:
        return x if self.group == 1 else x.repeat_interleave(self.group, 2)

    def _normalized(self, x: Tensor, scale: float) -> tuple[Tensor, Tensor | None]:
        x = self.read(x)
        if not self.p.normalize_qk:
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
