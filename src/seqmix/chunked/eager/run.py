"""A run of chunks in PyTorch, on tensors [chunks, batch, heads, tokens, dim].

The equations are those of docs/delta-rule.md, with W = beta * K as the key that writes:

    L = strict_lower<K, W>      P = lower<Q, W>         E = (I + L)^-1 (V - (K e^G) S)
    O = (Q e^G) S + P E         S' = e^(G_C) S + (W e^(G_C - G))^T E

Without the correction, E = V. Every exponent is a direct sum of the gates between two tokens, never a difference of
running sums. Only the products that need the state are taken a chunk at a time.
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


class Run:
    """Holds the work that does not depend on the state. `g` has a last size of 1 or K, or is None."""

    def __init__(self, q: Tensor, k: Tensor, beta: Tensor, g: Tensor | None, is_delta: bool) -> None:
        self.q, self.k, self.beta, self.is_delta = q, k, beta, is_delta
        self.size = size = q.shape[-2]
        self.g = torch.zeros_like(beta) if g is None else g.clamp(min=_GATE_FLOOR)
        self.per_channel = self.g.shape[-1] > 1
        self.below = q.new_ones(size, size).tril(-1)
        self.since_start, self.until_end = self.g.cumsum(-2).exp(), (self.below.T @ self.g).exp()
        self.decay = self.since_start[..., -1, :, None]
        self.w_out = k * (beta * self.until_end)
        # P, and with the correction L too.
        if self.per_channel:
            self.pairs = [torch.diag_embed((q * self.w).sum(-1))]
            self.pairs += [torch.zeros_like(self.pairs[0])] if is_delta else []
            for chosen, readers, w_level, _ in self._levels():
                for total, x in zip(self.pairs, readers):
                    total.addcmul_(chosen, x @ w_level.mT)
        else:
            self.pair_decay = (self.g * self.below).cumsum(-2).exp_().tril_()
            weights = self.pair_decay * beta.mT
            self.pairs = [(x @ k.mT).mul_(weights) for x in self.readers]
        if is_delta:
            self.k_in, identity = k * self.since_start, torch.eye(size, dtype=q.dtype, device=q.device)
            self.inverse = torch.linalg.solve_triangular(self.pairs[1], identity, upper=False, unitriangular=True)

    @property
    def readers(self) -> list[Tensor]:
        """What reads the state."""
        return [self.q, self.k] if self.is_delta else [self.q]

    # A forward with one gate per head needs neither of these, and on a CPU each costs as much as a product.
    @functools.cached_property
    def w(self) -> Tensor:
        return self.k * self.beta

    @functools.cached_property
    def q_in(self) -> Tensor:
        return self.q * self.since_start

    def _levels(self) -> Iterator[tuple[Tensor, list[Tensor], Tensor, Tensor]]:
        """Per level: its pairs, the readers and W times the factors, and those. Pair (i, j) decays by f[i] * f[j]."""
        for chosen, between in _levels(self.size, self.g.dtype, self.g.device):
            factors = (between @ self.g).exp_()
            yield chosen, [x * factors for x in self.readers], self.w * factors, factors

    def state_pass(self, v: Tensor, state: Tensor, states: Tensor, v_new: Tensor) -> Tensor:
        """Fill in each chunk's entering state and E, and return the state that leaves the last. It uses up `v`."""
        states[0] = state
        if not self.is_delta:
            v_new.copy_(v)
        for i, (w_out, decay) in enumerate(zip(self.w_out.mT, self.decay)):
            if self.is_delta:
                torch.matmul(self.inverse[i], _add_product(v[i], self.k_in[i], states[i], -1), out=v_new[i])
            state = torch.mul(states[i], decay, out=states[i + 1] if i + 1 < len(v) else None)
            _add_product(state, w_out, v_new[i])
        return state

    def output(self, states: Tensor, v_new: Tensor) -> Tensor:
        read = self.q_in @ states if self.per_channel else (self.q @ states).mul_(self.since_start)
        return _add_product(read, self.pairs[0], v_new)

    def backward(self, states: Tensor, v_new: Tensor, d_out: Tensor, d_state: Tensor) -> tuple[Tensor, ...]:
        """The gradients of q, k, v, beta, g and the entering state, from those of the output and the leaving state."""
        d_v_new, d_w, d_decay = self.pairs[0].mT @ d_out, torch.empty_like(self.w), []
        d_v = torch.empty_like(d_out) if self.is_delta else d_v_new
        for i in reversed(range(len(d_out))):
            _add_product(d_v_new[i], self.w_out[i], d_state)
            torch.matmul(v_new[i], d_state.mT, out=d_w[i])
            d_decay.append(torch.linalg.vecdot(d_state, states[i]))
            d_state = _add_product(d_state * self.decay[i], self.q_in[i].mT, d_out[i])
            if self.is_delta:
                torch.matmul(self.inverse[i].mT, d_v_new[i], out=d_v[i])
                _add_product(d_state, self.k_in[i].mT, d_v[i], -1)

        shape, d_read = self.g.shape, [d_out, -d_v] if self.is_delta else [d_out]
        d_readers = [(x @ states.mT).mul_(self.since_start) for x in d_read]
        d_running = sum((x * d_x).sum_to_size(shape) for x, d_x in zip(self.readers, d_readers))
        d_g = self.below @ (self.w_out * d_w).sum_to_size(shape)
        d_g += (self.decay.mT * torch.stack(d_decay[::-1])[..., None, :]).sum_to_size(*shape[:3], 1, shape[4])
        d_running += self._add_pairs([x @ v_new.mT for x in d_read], d_readers, d_w.mul_(self.until_end))
        d_g = (d_g + d_running + self.below.T @ d_running).masked_fill_(self.g == _GATE_FLOOR, 0)
        d_k = d_readers[1].addcmul_(self.beta, d_w) if self.is_delta else self.beta * d_w
        return d_readers[0], d_k, d_v, torch.linalg.vecdot(self.k, d_w)[..., None], d_g, d_state

    def _add_pairs(self, d_pairs: list[Tensor], d_readers: list[Tensor], d_w: Tensor) -> Tensor:
        """Add the share of the pairs inside each chunk to `d_readers` and dW, and return their gradient of G.

        A token's score with itself has no decay in it, so it stays out of that gradient.
        """
        if not self.per_channel:
            by_pair = functools.reduce(Tensor.add_, map(torch.mul, d_pairs, self.pairs)).tril_(-1)
            for strict, (d_pair, x, d_x) in enumerate(zip(d_pairs, self.readers, d_readers)):
                d_pair.mul_(self.pair_decay).tril_(-strict)
                _add_product(d_x, d_pair, self.w)
                _add_product(d_w, d_pair.mT, x)
            return (by_pair.sum(-1) - by_pair.sum(-2))[..., None]
        own, d_running = d_pairs[0].diagonal(dim1=-2, dim2=-1)[..., None], torch.zeros_like(d_w)
        d_readers[0].addcmul_(own, self.w)
        d_w.addcmul_(own, self.q)
        for chosen, readers, w, factors in self._levels():
            by_w = torch.zeros_like(d_w)
            for d_pair, x, d_x in zip(d_pairs, readers, d_readers):
                by_x = (d_level := d_pair * chosen) @ w
                _add_product(by_w, d_level.mT, x)
                d_x.addcmul_(by_x, factors)
                d_running.addcmul_(x, by_x)
            d_w.addcmul_(by_w, factors)
            d_running.addcmul_(w, by_w, value=-1)
        return d_running
