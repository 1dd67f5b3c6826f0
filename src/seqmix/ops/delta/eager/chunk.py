"""One chunk of the delta rule in PyTorch, on tensors [batch, heads, tokens, dim].

The equations are those of docs/delta-rule.md, with W = beta * K as the key that writes:

    L = strict_lower<K, W>      P = lower<Q, W>         E = (I + L)^-1 (V - (K e^G) S)
    O = (Q e^G) S + P E         S' = e^(G_C) S + (W e^(G_C - G))^T E

Every exponent is a direct sum of the gates between two tokens, never a difference of running sums.
"""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

# The exponential of anything lower is zero even in float64, and -inf would turn products with masks into NaN.
_GATE_FLOOR = -1000.0


@functools.lru_cache(maxsize=256)
def _levels(size: int, dtype: torch.dtype, device: torch.device) -> list[tuple[Tensor, Tensor]]:
    """Split the pairs i > j by the highest bit in which they differ. The pairs of a level straddle block middles.

    Returns for each level its pairs, and for each token the gates between it and the middle of its block.
    """
    i = torch.arange(size, device=device)[:, None]
    levels = []
    for level in range((size - 1).bit_length()):
        middle = (i >> level | 1) << level
        pairs = ((i ^ i.T) >> level == 1) & (i > i.T)
        between = torch.where(i >= middle, (middle <= i.T) & (i.T <= i), (i < i.T) & (i.T < middle))
        levels.append((pairs.to(dtype), between.to(dtype)))
    return levels


class Chunk:
    """The part of a chunk's work that does not depend on the state. `g` has a last size of 1 or K, or is None."""

    def __init__(self, q: Tensor, k: Tensor, beta: Tensor, g: Tensor | None) -> None:
        self.q, self.k, self.beta, self.w = q, k, beta, k * beta
        self.size = size = q.shape[-2]
        self.g = torch.zeros_like(beta) if g is None else g.clamp(min=_GATE_FLOOR)
        self.below = q.new_ones(size, size).tril(-1)
        running = self.g.cumsum(-2)
        self.since_start, self.until_end = running.exp(), (self.below.T @ self.g).exp()
        self.decay = self.since_start[..., -1, :, None]
        self.scores = torch.diag_embed((q * self.w).sum(-1))
        self.overlaps = torch.zeros_like(self.scores)
        for weight, factor in self._pair_decays():
            written = (self.w * factor).mT
            self.scores.addcmul_(weight, (q * factor) @ written)
            self.overlaps.addcmul_(weight, (k * factor) @ written)

    def _pair_decays(self) -> Iterator[tuple[Tensor, Tensor | float]]:
        """Terms (weight, factor) whose sum of weight[i, j] factor[i] factor[j] is the decay from j to i > j."""
        if self.g.shape[-1] == 1:
            yield (self.g * self.below).cumsum(-2).exp() * self.below, 1.0
        else:
            for pairs, between in _levels(self.size, self.g.dtype, self.g.device):
                yield pairs, (between @ self.g).exp()

    def errors(self, v: Tensor, state: Tensor) -> Tensor:
        """E: by how much the state misses each value, just before that value is written."""
        residual = v - (self.k * self.since_start) @ state
        return torch.linalg.solve_triangular(self.overlaps.mT, residual.mT, upper=True, left=False, unitriangular=True).mT

    def output(self, errors: Tensor, state: Tensor) -> Tensor:
        return ((self.q * self.since_start) @ state).add_(self.scores @ errors)

    def next_state(self, errors: Tensor, state: Tensor) -> Tensor:
        return ((self.w * self.until_end).mT @ errors).addcmul_(self.decay, state)

    def backward(self, v: Tensor, state: Tensor, d_out: Tensor, d_next: Tensor) -> tuple[Tensor, ...]:
        """The gradients of q, k, v, beta, g and the state, from those of the output and the next state."""
        q, k, w, errors = self.q, self.k, self.w, self.errors(v, state)
        d_errors = (self.scores.mT @ d_out).add_((w * self.until_end) @ d_next)
        d_v = torch.linalg.solve_triangular(self.overlaps, d_errors.mT, upper=False, left=False, unitriangular=True).mT
        d_state = ((q * self.since_start).mT @ d_out).sub_((k * self.since_start).mT @ d_v).addcmul_(self.decay, d_next)

        d_q, d_k = (d_out @ state.mT).mul_(self.since_start), (d_v @ state.mT).mul_(-self.since_start)
        d_w = (errors @ d_next.mT).mul_(self.until_end)
        d_scores, d_overlaps = d_out @ errors.mT, (d_v @ errors.mT).neg_()
        carried, d_w_inside = w * d_w, torch.zeros_like(d_w)
        for weight, factor in self._pair_decays():
            from_scores, from_overlaps, written = d_scores * weight, d_overlaps * weight, w * factor
            d_q += (from_scores @ written).mul_(factor)
            d_k += (from_overlaps @ written).mul_(factor)
            d_w_inside += (from_scores.mT @ (q * factor)).add_(from_overlaps.mT @ (k * factor)).mul_(factor)

        shape = self.g.shape
        d_running = (q * d_q).addcmul_(k, d_k).addcmul_(w, d_w_inside, value=-1).sum_to_size(shape)
        d_decay = (self.decay * (d_next * state).sum(-1, keepdim=True)).mT.sum_to_size(*shape[:2], 1, shape[3])
        d_g = d_running + self.below.T @ d_running + self.below @ carried.sum_to_size(shape) + d_decay
        # A token's score with itself has no decay in it, so it stays out of the gates' gradient.
        own = d_scores.diagonal(dim1=-2, dim2=-1)[..., None]
        d_w.add_(d_w_inside).addcmul_(own, q)
        d_beta = (k * d_w).sum(-1, keepdim=True)
        d_g = d_g.masked_fill_(self.g == _GATE_FLOOR, 0)
        return d_q.addcmul_(own, w), d_k.addcmul_(self.beta, d_w), d_v, d_beta, d_g, d_state
