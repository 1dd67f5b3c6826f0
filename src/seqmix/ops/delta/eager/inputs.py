"""The delta rule's fused input steps in PyTorch, and their gradients, for a run of chunks."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from seqmix.chunked.geometry import NORM_EPSILON
from seqmix.ops.delta.problem import Problem, Step
from seqmix.runtime.precision import wide


class Inputs:
    """q, k, beta and g as [chunks, batch, value heads, chunk, dim], for the tokens that `where` indexes.

    Zeros pad the last chunk: such a token leaves the state as it is.
    """

    def __init__(self, p: Problem | Step, where: tuple[Any, Any], chunk: int) -> None:
        self.p, self.where, self.chunk, self.group = p, where, chunk, p.v.shape[2] // p.q.shape[2]
        self.length = p.beta[where].shape[1]
        self.padding = -self.length % chunk
        self.scaled_q, self.q_norm = self._normalized(p.q, p.query_scale)
        self.unit_k, self.k_norm = self._normalized(p.k, 1)
        self.q, self.k = self._repeated(self.scaled_q), self._repeated(self.unit_k)
        self.logits = self.read(p.beta)
        self.beta = self.logits if p.beta_scale is None else p.beta_scale * self.logits.sigmoid()
        self.g = None if p.log_decay is None else self.read(p.log_decay)
        if p.A_log is not None and self.g is not None:
            self.rate = p.A_log.to(self.g.dtype).exp()[:, None, None]
            self.raw = (
                self.g if p.dt_bias is None else self.g + p.dt_bias.to(self.g.dtype).reshape(len(self.rate), 1, -1)
            )
            if p.lower_bound is None:
                self.g = -self.rate * F.softplus(self.raw, threshold=50)
            else:
                self.g = p.lower_bound * (self.rate * self.raw).sigmoid()
            self.g[-1, :, :, chunk - self.padding :] = 0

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
        self, found: dict[str, Tensor], d_q: Tensor, d_k: Tensor, d_v: Tensor, d_beta: Tensor, d_g: Tensor
    ) -> None:
        """Carry a chunk's gradients back to the arguments. Those of A_log and dt_bias add up over chunks."""
        p, unit_q = self.p, self.scaled_q / (self.p.query_scale or 1)  # with a scale of zero, so is the gradient
        self.write(found["q"], self._normalized_backward(d_q.mul_(p.query_scale), unit_q, self.q_norm))
        self.write(found["k"], self._normalized_backward(d_k, self.unit_k, self.k_norm))
        self.write(found["v"], d_v)
        self.write(found["beta"], d_beta if p.beta_scale is None else d_beta * self.beta * (-self.logits).sigmoid())
        if p.A_log is not None and self.g is not None:
            d_g[-1, :, :, self.chunk - self.padding :] = 0
            d_log_g = torch.where(d_g == 0, 0, d_g * self.g)  # g may be -inf
            if p.lower_bound is None:
                d_rate, d_g = d_log_g, -self.rate * d_g * self.raw.sigmoid()
            else:
                d_g = d_log_g * self.rate * (-self.rate * self.raw).sigmoid()
                d_rate = torch.where(d_g == 0, 0, d_g * self.raw)
            found["A_log"] += d_rate.sum((0, 1, 3, 4))
            if p.dt_bias is not None:
                found["dt_bias"] += d_g.sum((0, 1, 3)).view(p.dt_bias.shape)
        if p.log_decay is not None:
            self.write(found["log_decay"], d_g)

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
