"""A run of chunks of the delta rule in PyTorch, on tensors [chunks, batch, heads, tokens, dim].

The equations are those of docs/delta-rule.md, with W = beta * K as the key that writes:

    L = strict_lower<K, W>      P = lower<Q, W>         E = (I + L)^-1 (V - (K e^G) S)
    O = (Q e^G) S + P E         S' = e^(G_C) S + (W e^(G_C - G))^T E

Every exponent is a direct sum of the gates between two tokens, never a difference of running sums. Only the
products that need the state are taken a chunk at a time.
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


def _add_product(x: Tensor, a: Tensor, b: Tensor, sign: int = 1) -> Tensor:
    """x += sign * a @ b in one pass. `x` is contiguous."""
    x.flatten(0, -3).baddbmm_(a.flatten(0, -3), b.flatten(0, -3), alpha=sign)
    return x


class Chunks:
    """Holds the work that does not depend on the state. `g` has a last size of 1 or K, or is None."""

    def __init__(self, q: Tensor, k: Tensor, beta: Tensor, g: Tensor | None) -> None:
        self.q, self.k, self.beta = q, k, beta
        self.size = size = q.shape[-2]
        self.g = torch.zeros_like(beta) if g is None else g.clamp(min=_GATE_FLOOR)
        self.per_channel = self.g.shape[-1] > 1
        self.below = q.new_ones(size, size).tril(-1)
        self.since_start, self.until_end = self.g.cumsum(-2).exp(), (self.below.T @ self.g).exp()
        self.decay = self.since_start[..., -1, :, None]
        self.k_in, self.w_out = k * self.since_start, k * (beta * self.until_end)
        if self.per_channel:
            self.scores = torch.diag_embed((q * self.w).sum(-1))
            overlaps = torch.zeros_like(self.scores)
            for pairs, q_level, k_level, w_level, _ in self._levels():
                self.scores.addcmul_(pairs, q_level @ w_level.mT)
                overlaps.addcmul_(pairs, k_level @ w_level.mT)
        else:
            self.pair_decay = (self.g * self.below).cumsum(-2).exp_().tril_()
            weights = self.pair_decay * beta.mT
            self.scores, overlaps = (q @ k.mT).mul_(weights), (k @ k.mT).mul_(weights)
        self.overlaps, identity = overlaps, torch.eye(size, dtype=q.dtype, device=q.device)
        self.inverse = torch.linalg.solve_triangular(overlaps, identity, upper=False, unitriangular=True)

    # A forward with one gate per head needs neither of these, and on a CPU each costs as much as a product.
    @functools.cached_property
    def w(self) -> Tensor:
        return self.k * self.beta

    @functools.cached_property
    def q_in(self) -> Tensor:
        return self.q * self.since_start

    def _levels(self) -> Iterator[tuple[Tensor, ...]]:
        """Per level, its pairs, Q, K and W times the factors, and the factors: pair (i, j) decays by f[i] * f[j]."""
        for pairs, between in _levels(self.size, self.g.dtype, self.g.device):
            factors = (between @ self.g).exp_()
            yield pairs, self.q * factors, self.k * factors, self.w * factors, factors

    def walk(self, v: Tensor, state: Tensor, states: Tensor, errors: Tensor) -> Tensor:
        """Fill in each chunk's entering state and E, and return the state that leaves the last. It uses up `v`."""
        states[0] = state
        for i, (residual, k_in, inverse, w_out, decay) in enumerate(
            zip(v, self.k_in, self.inverse, self.w_out.mT, self.decay)
        ):
            torch.matmul(inverse, _add_product(residual, k_in, states[i], -1), out=errors[i])
            state = torch.mul(states[i], decay, out=states[i + 1] if i + 1 < len(v) else None)
            _add_product(state, w_out, errors[i])
        return state

    def output(self, states: Tensor, errors: Tensor) -> Tensor:
        read = self.q_in @ states if self.per_channel else (self.q @ states).mul_(self.since_start)
        return _add_product(read, self.scores, errors)

    def backward(self, states: Tensor, errors: Tensor, d_out: Tensor, d_state: Tensor) -> tuple[Tensor, ...]:
        """The gradients of q, k, v, beta, g and the entering state, from those of the output and the leaving state."""
        d_errors, d_v, d_w, d_decay = self.scores.mT @ d_out, torch.empty_like(d_out), torch.empty_like(self.w), []
        for i in reversed(range(len(d_out))):
            torch.matmul(self.inverse[i].mT, _add_product(d_errors[i], self.w_out[i], d_state), out=d_v[i])
            torch.matmul(errors[i], d_state.mT, out=d_w[i])
            d_decay.append(torch.linalg.vecdot(d_state, states[i]))
            d_state = _add_product(d_state * self.decay[i], self.q_in[i].mT, d_out[i])
            _add_product(d_state, self.k_in[i].mT, d_v[i], -1)

        shape = self.g.shape
        d_q, d_k = (d_out @ states.mT).mul_(self.since_start), (d_v @ states.mT).mul_(-self.since_start)
        d_running = (self.q * d_q).addcmul_(self.k, d_k).sum_to_size(shape)
        d_g = self.below @ (self.w_out * d_w).sum_to_size(shape)
        d_g += (self.decay.mT * torch.stack(d_decay[::-1])[..., None, :]).sum_to_size(*shape[:3], 1, shape[4])
        d_running += self._add_pairs(d_out @ errors.mT, (d_v @ errors.mT).neg_(), d_q, d_k, d_w.mul_(self.until_end))
        d_g = (d_g + d_running + self.below.T @ d_running).masked_fill_(self.g == _GATE_FLOOR, 0)
        return d_q, d_k.addcmul_(self.beta, d_w), d_v, torch.linalg.vecdot(self.k, d_w)[..., None], d_g, d_state

    def _add_pairs(self, d_scores: Tensor, d_overlaps: Tensor, d_q: Tensor, d_k: Tensor, d_w: Tensor) -> Tensor:
        """Add the share of the pairs inside each chunk to dQ, dK and dW, and return their gradient of G.

        A token's score with itself has no decay in it, so it stays out of that gradient.
        """
        if not self.per_channel:
            by_pair = (d_scores * self.scores).addcmul_(d_overlaps, self.overlaps).tril_(-1)
            d_scores, d_overlaps = d_scores.mul_(self.pair_decay), d_overlaps.mul_(self.pair_decay).tril_(-1)
            _add_product(d_q, d_scores, self.w)
            _add_product(d_k, d_overlaps, self.w)
            _add_product(_add_product(d_w, d_scores.mT, self.q), d_overlaps.mT, self.k)
            return (by_pair.sum(-1) - by_pair.sum(-2))[..., None]
        own, d_running = d_scores.diagonal(dim1=-2, dim2=-1)[..., None], torch.zeros_like(d_q)
        d_q.addcmul_(own, self.w)
        d_w.addcmul_(own, self.q)
        for pairs, q, k, w, factors in self._levels():
            from_scores, from_overlaps = d_scores * pairs, d_overlaps * pairs
            by_q, by_k, by_w = from_scores @ w, from_overlaps @ w, _add_product(from_scores.mT @ q, from_overlaps.mT, k)
            for total, share in ((d_q, by_q), (d_k, by_k), (d_w, by_w)):
                total.addcmul_(share, factors)
            d_running.addcmul_(q, by_q).addcmul_(k, by_k).addcmul_(w, by_w, value=-1)
        return d_running
